"""All that another router needs to go on with a background response.

It is the prepared request, not the body: a template may write today's date, and a seed may have been drawn at random.
"""

from dataclasses import dataclass, fields
from typing import Any

from pydantic import TypeAdapter

from twostroke.cluster.messages import TextOptions
from twostroke.cluster.sampling import SamplingParams
from twostroke.router.api.chat.reasoning import ReasoningTags
from twostroke.router.api.chat.reply_parser import ReplyForm
from twostroke.router.api.chat.tool_formats import TOOL_FORMATS
from twostroke.router.api.openai.responses.conversion import ToolName
from twostroke.router.core.sequence import SequenceRequest

_FORMATS = {each.name: each for each in TOOL_FORMATS}


@dataclass(frozen=True)
class _Form:
    """A `ReplyForm`, with a name for its format. A change here needs a new version of the store."""

    reasoning: ReasoningTags | None
    starts_in_reasoning: bool
    tool_format: str | None
    bare_calls: bool
    only_calls: bool
    constrained: bool
    schemas: dict[str, dict[str, Any]] | None
    custom: frozenset[str]
    offered_only: bool
    single_call: bool
    channels: bool


@dataclass(frozen=True)
class _Record:
    prompt: list[int]
    params: SamplingParams
    options: TextOptions
    cache_salt: str
    head: str
    tool_names: dict[str, ToolName]
    form: _Form
    interval: int


_RECORD = TypeAdapter(_Record)


@dataclass(frozen=True)
class Plan:
    sequence: SequenceRequest  # its id is the response's
    head: str
    tool_names: dict[str, ToolName]
    form: ReplyForm
    interval: int  # the first router's --stream-interval, on which the events' numbers depend

    def dump(self) -> bytes:
        form = {each.name: getattr(self.form, each.name) for each in fields(_Form)}
        form["tool_format"] = self.form.tool_format and self.form.tool_format.name
        form["custom"] = frozenset(self.form.custom)
        sequence = self.sequence
        request = sequence.prompt, sequence.params, sequence.options, sequence.cache_salt
        return _RECORD.dump_json(_Record(*request, self.head, self.tool_names, _Form(**form), self.interval))

    @classmethod
    def load(cls, id: str, data: bytes) -> "Plan":
        """Raises ValueError or KeyError if it is damaged."""
        record = _RECORD.validate_json(data)
        form: dict[str, Any] = dict(vars(record.form))
        form["tool_format"] = form["tool_format"] and _FORMATS[form["tool_format"]]
        sequence = SequenceRequest(id, record.prompt, record.params, record.options, record.cache_salt)
        return cls(sequence, record.head, record.tool_names, ReplyForm(**form), record.interval)
