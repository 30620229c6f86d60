"""Compiles a grammar: adapts its schemas to llguidance, and if that fails, finds the part that is to blame."""

import json
import re
from collections.abc import Callable

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from twostroke.text.grammar.launcher import GrammarError
from twostroke.text.grammar.rules import LINES_BEFORE, MARKED, OWNER
from twostroke.text.grammar.schema import Budget, SchemaAdapter

# A grammar's matchers share one lexer, so its limits would fail them all, and by what the others had done before.
# Time and memory bound it instead.
_LIMITS = LLParserLimits(
    max_items_in_row=20_000,
    step_max_items=1_000_000,
    initial_lexer_fuel=20_000_000,
    step_lexer_fuel=2**62,
    max_lexer_states=2**30,
    precompute_large_lexemes=False,
    verbose_errors=False,
)


class Compiler:
    """For one grammar. It tells `turn_to` of each part that it starts on, since it may not live to say so later."""

    def __init__(self, tokenizer: LLTokenizer, turn_to: Callable[[str], None]) -> None:
        self._tokenizer, self._turn_to = tokenizer, turn_to
        self._budget = Budget()
        self._owners: list[str] = []

    def compile(self, source: str) -> LLMatcher:
        lark = MARKED.sub(self._checked_rule, source)
        self._turn_to(self._owners[0] if len(self._owners) == 1 else "")
        matcher = LLMatcher(self._tokenizer, lark, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()
        if matcher.is_error():
            raise GrammarError(_named(self._owners[0] if len(self._owners) == 1 else "", reason(matcher.get_error())))
        return matcher

    def _checked_rule(self, marked: re.Match[str]) -> str:
        try:
            schema = json.loads(marked["schema"] or "{}")
            owner = schema.pop(OWNER) if marked["schema"] else json.loads(marked["owner"])
        except (ValueError, KeyError, TypeError, AttributeError):  # a client's own rules hold what looks like a mark
            return marked[0]
        self._owners.append(owner)
        self._turn_to(owner)
        try:
            if marked["schema"]:
                return SchemaAdapter(schema, self._problem, self._budget).rule()
            if problem := self._problem(marked[0]):
                raise GrammarError(problem)
            return marked[0]
        except GrammarError as error:
            raise GrammarError(_named(owner, str(error))) from None

    def _problem(self, rule: str) -> str:
        """Why llguidance refuses a rule, if it does. This builds no lexer, so it is quick."""
        failed, messages = LLMatcher.validate_grammar_with_warnings(f"start: {rule}", self._tokenizer, limits=_LIMITS)
        return reason(messages[0]) if failed else ""


def reason(message: str) -> str:
    """llguidance's message on one line, without its excerpts of the grammar and its advice on options of its own."""
    message = message.partition("\n<non-verbose/>")[0].partition(". Enable '")[0]
    lines = [line for line in message.splitlines() if not re.match(r"\s|\d+ \||$", line)]
    text = re.sub(r"at \d+\(\d+\): |failed to compile JSON schema: |(?<!parse )error: ", "", " ".join(lines))
    text = re.sub(r"^\d+\(\d+\): (\d+)\(\d+\): ", lambda place: f"line {int(place[1]) - LINES_BEFORE}: ", text)
    if text.startswith("NoExtension"):
        return "nothing fits it"
    return text if len(text) <= 400 else f"{text[:200]}...{text[-200:]}"  # the cause follows a quoted regex


def _named(owner: str, problem: str) -> str:
    return f"{owner}: {problem}" if owner else problem
