"""Other forms of a conversation, for a template that refuses it or loses some of it as it was sent."""

import hashlib
import itertools
import json
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from pydantic_core import from_json

from twostroke.router.api.chat.reasoning import ReasoningTags
from twostroke.router.api.chat.tool_formats import TOOL_FORMATS
from twostroke.text.chat_template import REASONING_FIELDS, ChatTemplate, Conversation, Turn

_HIDDEN_TAG = "\ue000tag\ue000"

# It doesn't name the tags around a result: a small model would then write its calls within them.
_PREAMBLE = """\
You are a helpful assistant with these tools:
{tools}

When a question needs a tool, reply with only a call, in this form:
{call}

The next message then holds the result. Answer the question from it in plain words, without calling the tool again. \
When a question needs no tool, just answer it."""


@dataclass(frozen=True)
class Form:
    """How to rewrite a conversation. No rewrite drops any text."""

    write_call: Callable[[str, dict[str, Any]], str] = TOOL_FORMATS[-1].write
    reasoning_tags: ReasoningTags | None = None
    part_roles: tuple[str, ...] = ()  # these roles' content is a list of one part; all other content is a string
    system: Literal["anywhere", "first", "in_user"] = "anywhere"
    reasoning: Literal["field", "part", "text"] = "field"
    tools_as_text: bool = False
    calls_as_text: bool = False
    results_as_text: bool = False
    null_content: bool = False  # of a turn that only calls
    short_ids: bool = False
    named_ids: bool = False  # the template shows a call's id in place of its name
    one_call_a_turn: bool = False
    text_before_calls: Literal["never", "once_answered", "always"] = "never"  # when it gets a turn of its own
    reasoning_before_text: bool = False  # in that turn, and not in the calls'
    user_joins_result: bool = False
    strict: bool = False  # the user starts, roles alternate, and optional fields are filled in

    def fallbacks(self) -> list["Form"]:
        """This form, and then ever plainer ones. The last has only text, from a user and an assistant in turn."""
        strict = replace(self, strict=True, system="first" if self.system == "anywhere" else self.system)
        spelled = replace(strict, calls_as_text=True, results_as_text=True)
        forms = [self]
        for form in (strict, spelled):
            forms += [form, replace(form, reasoning="text"), replace(form, tools_as_text=True)]
        forms.append(replace(spelled, reasoning="text", tools_as_text=True, system="in_user"))
        return list(dict.fromkeys(forms))

    def prompt(self, template: ChatTemplate, conversation: Conversation, deadline: float) -> str:
        prompt = template.prompt(self._rewrite(conversation), deadline)
        return prompt.replace(_HIDDEN_TAG, self.reasoning_tags.closing) if self.reasoning_tags else prompt

    def _rewrite(self, conversation: Conversation) -> Conversation:
        start = conversation.answer_start
        turns = [self._turn(turn, current=index >= start) for index, turn in enumerate(conversation.turns)]
        if self.named_ids:
            turns = [*_with_named_ids(turns)]
        tools = conversation.tools
        if tools and self.tools_as_text:
            turns, tools = self._with_preamble(turns, tools), []
        if self.system != "anywhere":
            turns = _one_system_turn(turns, in_user=self.system == "in_user")
        if self.user_joins_result:
            turns = [*_users_in_results(turns)]
        if self.strict or (self.results_as_text and any(turn["role"] == "tool" for turn in conversation.turns)):
            turns = _alternating(turns)
        if self.one_call_a_turn:
            turns = [*_single_calls(turns)]
        if self.text_before_calls != "never":
            turns = [*self._text_before_calls(turns)]
        if self.strict:
            turns, tools = _named_results(turns), [_complete_tool(tool) for tool in tools]
        turns = [turn | {"content": self._content(turn)} for turn in turns]
        return replace(conversation, turns=turns, tools=tools)

    def _turn(self, given: Turn, current: bool) -> Turn:
        """A copy, whose content is a string. `current`: it is part of the answer that is under way."""
        content = given.get("content", "")
        if isinstance(content, list):
            content = "\n".join(part["text"] for part in content)
        turn: Turn = given | {"role": "system" if given["role"] == "developer" else given["role"], "content": content}
        if current and self.reasoning != "field" and "reasoning" in turn:
            reasoning, *_ = [turn.pop(name) for name in REASONING_FIELDS]
            if self.reasoning == "part":
                turn["thinking_part"] = reasoning
            else:
                turn["content"] = _paragraphs([reasoning, content])
        if self.calls_as_text and "tool_calls" in turn:
            functions = [call["function"] for call in turn.pop("tool_calls")]
            calls = [self.write_call(each["name"], arguments_object(each["arguments"])) for each in functions]
            turn["content"] = "\n".join(filter(None, [turn["content"], *calls]))
        if self.results_as_text and turn["role"] == "tool":
            return {"role": "user", "content": f"<tool_response>\n{turn['content']}\n</tool_response>"}
        if self.short_ids and "tool_calls" in turn:
            turn["tool_calls"] = [call | {"id": _short_id(call["id"])} for call in turn["tool_calls"]]
        if self.short_ids and turn["role"] == "tool":
            turn["tool_call_id"] = _short_id(turn.get("tool_call_id", ""))
        if self.reasoning_tags and turn["role"] == "assistant":
            # Templates cut off all that precedes a closing tag. They may only see one that really ends reasoning.
            opening, closing = self.reasoning_tags.marks
            turn["content"] = turn["content"].replace(closing, _HIDDEN_TAG)
            if turn["content"].lstrip().startswith(opening) and (not current or self.reasoning == "field"):
                turn["content"] = turn["content"].replace(_HIDDEN_TAG, closing, 1)
        return turn

    def _text_before_calls(self, turns: list[Turn]) -> Iterator[Turn]:
        answers = (at for at, turn in enumerate(turns) if turn["role"] == "assistant" and "tool_calls" not in turn)
        end = len(turns) if self.text_before_calls == "always" else max(answers, default=0)
        moved = ("content", *REASONING_FIELDS) if self.reasoning_before_text else ("content",)
        for at, turn in enumerate(turns):
            if at < end and turn["content"] and "tool_calls" in turn:
                yield {name: turn[name] for name in ("role", *moved) if name in turn}
                yield {name: turn[name] for name in turn if name not in moved} | {"content": ""}
            else:
                yield turn

    def _content(self, turn: Turn) -> str | list[dict[str, str]] | None:
        parts = [{"type": "text", "text": turn["content"]}]
        if "thinking_part" in turn:
            return [{"type": "thinking", "thinking": turn["thinking_part"]}, *(parts if turn["content"] else ())]
        if self.null_content and "tool_calls" in turn and not turn["content"]:
            return None
        return parts if turn["role"] in self.part_roles else turn["content"]

    def _with_preamble(self, turns: list[Turn], tools: list[dict[str, Any]]) -> list[Turn]:
        preamble = _PREAMBLE.format(
            tools="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools),
            call=self.write_call("tool_name", {"argument_name": "value"}),
        )
        if turns[0]["role"] != "system":
            return [{"role": "system", "content": preamble}, *turns]
        return [turns[0] | {"content": _paragraphs([turns[0]["content"], preamble])}, *turns[1:]]


def arguments_object(arguments: str | dict[str, Any]) -> dict[str, Any]:
    """A past call's arguments as an object. Text that isn't one, as from a call that was cut short, is put in one."""
    try:
        parsed = from_json(arguments, allow_inf_nan=False) if isinstance(arguments, str) else arguments
    except ValueError:
        parsed = arguments
    return parsed if isinstance(parsed, dict) else {} if parsed is None else {"arguments": parsed}


def _short_id(given: str) -> str:
    """Nine letters or digits, as Mistral's templates demand."""
    return given if len(given) == 9 and given.isalnum() else hashlib.sha256(given.encode()).hexdigest()[:9]


def _with_named_ids(turns: list[Turn]) -> Iterator[Turn]:
    """Kimi's ids are `functions.NAME:N`, counted through the conversation. It would imitate any others."""
    numbers = itertools.count()
    waiting: dict[str, deque[str]] = {}  # the new ids of the last turn's calls, by their given ones
    for turn in turns:
        if "tool_calls" in turn:
            waiting = defaultdict(deque)
            calls = [
                call | {"id": f"functions.{call['function']['name']}:{next(numbers)}"} for call in turn["tool_calls"]
            ]
            for given, call in zip(turn["tool_calls"], calls):
                waiting[given["id"]].append(call["id"])
            yield turn | {"tool_calls": calls}
        elif turn["role"] == "tool" and (ids := waiting.get(turn.get("tool_call_id", ""))):
            yield turn | {"tool_call_id": ids.popleft()}
        else:
            yield turn


def _paragraphs(texts: list[str]) -> str:
    return "\n\n".join(filter(None, texts))


def _one_system_turn(turns: list[Turn], in_user: bool) -> list[Turn]:
    others = [turn for turn in turns if turn["role"] != "system"]
    if len(others) == len(turns):
        return turns
    text = _paragraphs([turn["content"] for turn in turns if turn["role"] == "system"])
    if in_user and others and others[0]["role"] == "user":
        return [others[0] | {"content": _paragraphs([text, others[0]["content"]])}, *others[1:]]
    return [{"role": "user" if in_user else "system", "content": text}, *others]


def _users_in_results(turns: list[Turn]) -> Iterator[Turn]:
    """What the user says right after a tool's result joins that result."""
    for lead, users in _runs(turns, lambda lead, turn: (lead["role"], turn["role"]) == ("tool", "user")):
        yield _joined([lead, *users])


def _runs(turns: list[Turn], belongs: Callable[[Turn, Turn], bool]) -> list[tuple[Turn, list[Turn]]]:
    """Each leading turn, with the turns right behind it that belong to it."""
    runs: list[tuple[Turn, list[Turn]]] = []
    for turn in turns:
        if runs and belongs(runs[-1][0], turn):
            runs[-1][1].append(turn)
        else:
            runs.append((turn, []))
    return runs


def _joined(turns: list[Turn]) -> Turn:
    joined = dict(turns[0])
    for name in ("content", "thinking_part", *REASONING_FIELDS):
        if texts := [turn[name] for turn in turns if name in turn]:
            joined[name] = _paragraphs(texts)
    if calls := [call for turn in turns for call in turn.get("tool_calls", ())]:
        joined["tool_calls"] = calls
    return joined


def _alternating(turns: list[Turn]) -> list[Turn]:
    """The user starts, no role but a tool speaks twice running, and the assistant never says nothing."""
    said = ("content", "tool_calls", "thinking_part", "reasoning")
    turns = [turn for turn in turns[:-1] if turn["role"] != "assistant" or any(map(turn.get, said))] + turns[-1:]
    runs = _runs(turns, lambda lead, turn: lead["role"] == turn["role"] != "tool")
    turns = [_joined([lead, *rest]) for lead, rest in runs]
    start = int(turns[0]["role"] == "system")
    if start == len(turns) or turns[start]["role"] != "user":
        turns.insert(start, {"role": "user", "content": ""})
    return turns


def _single_calls(turns: list[Turn]) -> Iterator[Turn]:
    """Each call gets a turn of its own, with its result right behind it."""
    for lead, results in _runs(turns, lambda _, turn: turn["role"] == "tool"):
        waiting: dict[str, deque[Turn]] = defaultdict(deque)
        for result in results:
            waiting[result.get("tool_call_id", "")].append(result)
        if "tool_calls" not in lead:
            yield lead
        for index, call in enumerate(lead.get("tool_calls", ())):
            yield (lead if index == 0 else {"role": lead["role"], "content": ""}) | {"tool_calls": [call]}
            if waiting[call["id"]]:
                yield waiting[call["id"]].popleft()
        yield from (result for rest in waiting.values() for result in rest)


def _named_results(turns: list[Turn]) -> list[Turn]:
    names = {call["id"]: call["function"]["name"] for turn in turns for call in turn.get("tool_calls", ())}
    return [{"name": names[id_]} | turn if (id_ := turn.get("tool_call_id")) in names else turn for turn in turns]


def _complete_tool(tool: dict[str, Any]) -> dict[str, Any]:
    usual = {"name": "", "description": "", "parameters": {"type": "object", "properties": {}}}
    return tool | {"function": usual | tool["function"]}
