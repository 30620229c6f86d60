"""Harmony, the format of gpt-oss. A reply is a row of messages, whose headers say what each is.

    <|channel|>analysis<|message|>reasoning<|end|>
    <|start|>assistant<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>{...}<|call|>
    <|start|>assistant<|channel|>final<|message|>content<|return|>

The prompt ends with the first `<|start|>assistant`. The recipient may also stand before the channel.
"""

import re
from typing import NamedTuple

from twostroke.router.api import limits
from twostroke.router.api.chat.call_format import CallSink, Frame, ToolFormat, read_call
from twostroke.router.api.chat.json_arguments import Malformed
from twostroke.router.api.chat.scanner import Scanner, Scanning

START, CHANNEL, CONSTRAIN, MESSAGE, END = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"
RECIPIENT, FUNCTIONS = "to=", "functions."
STARTS, ENDS = (START, CHANNEL), (END, "<|call|>", "<|return|>")
MARKS = (*STARTS, CONSTRAIN, MESSAGE, *ENDS)

_LONGEST_HEADER = limits.NAME_LENGTH + 200
_CHANNEL = re.compile(r"<\|channel\|>\s*(\w*)")
_RECIPIENT = re.compile(r"to=(?!assistant\b)([^<]*)")
_OTHER_SPEAKER = re.compile(r"<\|start\|>(system|developer|user)\b")
_ONLY_MARKUP = re.compile(r"(<\|(start|channel|constrain)\|>\w* ?)+")


class Header(NamedTuple):
    text: str

    @property
    def is_whole(self) -> bool:
        """Another speaker's header is one that the model quotes."""
        return self.text.endswith(MESSAGE) and not _OTHER_SPEAKER.match(self.text)

    @property
    def is_only_markup(self) -> bool:
        return _ONLY_MARKUP.fullmatch(self.text) is not None

    @property
    def is_analysis(self) -> bool:
        return _CHANNEL.findall(self.text)[:1] == ["analysis"]

    @property
    def recipient(self) -> str | None:
        """With the content's type behind it, if no mark comes between them. None for a message that is no call."""
        found = _RECIPIENT.search(self.text)
        return found[1].strip().removeprefix(FUNCTIONS) if found else None


def read_header(scanner: Scanner) -> Scanning[Header]:
    """Read up to a message's body, or else as far as it takes to see that this is no header."""
    text = ""
    while len(text) < _LONGEST_HEADER and not text.endswith(MESSAGE) and (yield from scanner.has(1)):
        if text and (yield from scanner.sees(START, *ENDS)):
            break
        yield from scanner.sees(*MARKS)
        text += scanner.take(next((len(mark) for mark in MARKS if scanner.text.startswith(mark)), 1))
    return Header(text)


def _read_call(scanner: Scanner, calls: CallSink) -> Scanning[None]:
    header = yield from read_header(scanner)
    if not header.is_whole or (recipient := header.recipient) is None:
        raise Malformed
    offered = (name for name in (recipient, recipient.rpartition(" ")[0]) if name in calls.tools)
    yield from read_call(scanner, calls, next(offered, recipient.partition(" ")[0]), (*STARTS, *ENDS))


# It has no tail: `<|call|>` is a stop token.
HARMONY = ToolFormat(
    "openai", (Frame(CHANNEL, f"commentary {RECIPIENT}{FUNCTIONS}NAME {CONSTRAIN}json{MESSAGE}"),), _read_call
)
