"""Grammars for tool calls: calls alone, or free text in which a call, once begun, is one that may be made."""

from collections.abc import Sequence

from tokenizers import Tokenizer

from twostroke.router.api.chat.argument_grammar import arguments_rule, custom_input_rule, json_arguments_rule
from twostroke.router.api.chat.call_format import NAME, Frame, ToolFormat
from twostroke.router.api.chat.grammar_rules import ANY, Rules, any_of, literally, text_without, with_rules
from twostroke.router.api.chat.json_arguments import dump
from twostroke.router.api.chat.tools import AnyTool
from twostroke.router.api.grammar import Constraint, quote

_BARE_NAMES = 1200  # characters; with many more to tell from other words, llguidance's lexer gives up


def calls_constraint(tools: Sequence[AnyTool], single: bool) -> Constraint:
    """One call as a plain JSON object, or a list of them: every model can write those, whatever its own format.

    A list has an end that a model knows. Calls on lines of their own would go on for ever.
    """
    calls, last_calls = [], []
    for tool in tools:
        # Piece by piece, as the JSON compiler cuts them: the lexer is greedy, and would never leave a longer literal.
        pieces = ("{", '"name"', ": ", dump(tool.function.name), ", ", '"arguments"', ": ")
        head = " ".join(map(quote, pieces))
        if text := custom_input_rule(tool):
            last_calls.append(f"{head} {text}")
        else:
            calls.append(f'{head} {json_arguments_rule(tool.function)} "}}"')
    rules = {"call": any_of(calls), "call_last": any_of(last_calls)}
    if single:
        body = " | ".join(name for name in rules if rules[name])
    else:
        endings = ['call "]"'] * bool(calls) + ["call_last"] * bool(last_calls)
        body = '"[" ' + '(call ", ")* ' * bool(calls) + any_of(endings)
    return Constraint("tools", with_rules(body, rules))


class FreeText:
    """Writes the grammar of a reply that is free but for its calls, which are in the model's own format."""

    def __init__(self, tool_format: ToolFormat, tokenizer: Tokenizer, reasoning_tags: Sequence[str]) -> None:
        self._format = tool_format
        self._rules = Rules(tokenizer, [*tool_format.marks(), *reasoning_tags])
        self._text_tokens = self._rules.text_tokens([*tool_format.openers, *reasoning_tags])

    def without_calls(self) -> Constraint:
        """A model that has begun to spell a call would write something like one, so the reply may not even start so."""
        usual = self._format.frames[0]
        spelled = not self._rules.has_token(usual.opener)
        lookalikes = [f"{ANY} {quote(self._format.opener[:-1])}"]
        lookalikes += [rf"/\s*/ {quote((usual.opener + usual.head)[0])}"] * spelled
        return Constraint("tool_choice", self._rules.after(f"{self._prose(lookalikes)} PROSE?"))

    def with_calls(self, tools: Sequence[AnyTool], single: bool) -> Constraint:
        names = [tool.function.name for tool in tools]
        any_name = sum(map(len, names)) > _BARE_NAMES
        prose = self._prose([_bare_call(None if any_name else names)] if self._format.bare else [])
        arguments: dict[str, str] = {}  # the rule for each tool
        inputs: dict[str, str] = {}
        for index, tool in enumerate(tools):
            text = custom_input_rule(tool)
            rule = text or arguments_rule(self._rules, self._format.notation, tool)
            (inputs if text else arguments)[tool.function.name] = self._rules.add(f"arguments_{index}", rule)
        blocks: list[str] = []
        endings = ["PROSE?"]
        whole_replies: list[str] = []
        for index, frame in enumerate(self._format.frames):
            start = f"{self._opener(frame.opener)} {self._rules.text(frame.start and ' ' + frame.start)}"
            if arguments:
                heads = self._heads(frame, arguments, any_name)
                call = self._rules.add(f"call_{index}", f"{heads} {self._rules.text(frame.tail)}")
                if frame.between is not None and not single:
                    start += f" ({call} {self._rules.text(frame.between)})*"
                block = f"{start} {call} {self._rules.text(frame.end)}"
                (whole_replies if not frame.opener else endings if single else blocks).append(block)
            if inputs:
                heads = self._heads(frame, inputs, any_name)
                (endings if frame.opener else whole_replies).append(f"{start} {heads}")
        repeated = f"({any_of(blocks)} {prose})*" if blocks else ""
        body = " | ".join([f"{prose} {repeated} {any_of(endings)}", *whole_replies])
        return Constraint("tools", self._rules.after(body))

    def _prose(self, starts: Sequence[str]) -> str:
        """Defines PROSE, with no opener and none of `starts`. Returns a rule for what may precede its last run."""
        others = "".join(f" & ~({each} {ANY})" for each in starts)
        self._rules.add("PROSE", text_without(self._format.openers) + others)
        if not self._text_tokens:
            return ""
        return self._rules.add("prose", f"(PROSE? <[{','.join(map(str, self._text_tokens))}]>)*")

    def _opener(self, mark: str) -> str:
        return mark and self._rules.up_to(mark, "PROSE", f"prose_{self._format.openers.index(mark)}")

    def _heads(self, frame: Frame, rules: dict[str, str], any_name: bool) -> str:
        head, shared = frame.head if frame.opener else "\n\n" + frame.head, ""
        if any_name and not frame.opener:  # free text ends before the name, so one lexeme will do until there
            shared, head = head[: head.index(NAME)], head[head.index(NAME) :]
        named = any_of(f"{self._rules.text(head, frame.spell(name))} {rule}" for name, rule in rules.items())
        return f"{self._rules.text(shared)} {named}"


def _bare_call(names: Sequence[str] | None) -> str:
    """The start of a text that a reader may take for a call without a mark, of one of these tools or of any."""
    name = "" if names is None else f"""({"|".join(map(literally, names))})["']"""
    others = r"""(["'](id|type|index)["'][^,]*,\s*)*"""
    return rf"""/[\s,;}}]*\{{\s*{others}["']((arguments|parameters)["']|name["']\s*:\s*["']{name})/"""
