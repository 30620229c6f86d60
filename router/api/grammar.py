"""Structured output: writes the llguidance grammar that a request asks for, and checks it before any worker sees it."""

import asyncio
import contextlib
import hashlib
import json
import re
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgpack
from pydantic_core import from_json
from tokenizers import Tokenizer

from twostroke.router.api import limits
from twostroke.router.api.body import is_too_deep
from twostroke.router.api.errors import invalid
from twostroke.router.api.protocol import GenerationRequest, StructuredOutputs
from twostroke.router.core.sequence import DispatchError
from twostroke.text.grammar import gbnf
from twostroke.text.grammar.launcher import COMPILE_SECONDS, TOO_DEAR, GrammarError, Launcher, Say
from twostroke.text.grammar.rules import json_rule as json_rule
from twostroke.text.grammar.rules import lark_rule

_REMEMBERED = 4096
_QUICK_COMPILES = 32  # at once, and beside them:
_SLOW_COMPILES = 4


class Constraint(NamedTuple):
    param: str  # the field that asked for it
    lark: str  # the body of a rule, or after `whole_grammar` all rules


def requested_constraint(body: GenerationRequest) -> Constraint | None:
    outputs, response_format = body.structured_outputs or StructuredOutputs(json=None), body.response_format
    schemas = {"guided_json": body.guided_json, "structured_outputs.json": outputs.json_}
    if outputs.json_object:
        schemas["structured_outputs.json_object"] = {"type": "object"}
    lenient = None
    if response_format and response_format.type != "text":
        named = response_format.json_schema
        if named is None and response_format.type == "json_schema" and response_format.schema_ is None:
            raise invalid("response_format.json_schema", "Field required", "missing_parameter")
        given = (named.schema_ if named else None, response_format.schema_, {"type": "object"})
        schemas["response_format"] = next(schema for schema in given if schema is not None)
        lenient = "response_format" if named and not named.strict else None  # the other fields have no such switch
    patterns = {"guided_regex": body.guided_regex, "structured_outputs.regex": outputs.regex}
    choices = {"guided_choice": body.guided_choice, "structured_outputs.choice": outputs.choice}
    grammars = {"guided_grammar": body.guided_grammar, "structured_outputs.grammar": outputs.grammar}
    found = [
        *(
            Constraint(name, json_rule(_parsed(name, schema), strict=name != lenient))
            for name, schema in schemas.items()
            if schema is not None
        ),
        *(Constraint(name, regex_rule(pattern)) for name, pattern in patterns.items() if pattern is not None),
        *(Constraint(name, _choice_rule(words)) for name, words in choices.items() if words is not None),
        *(Constraint(name, grammar_rule(name, text)) for name, text in grammars.items() if text),
    ]
    if len(found) > 1:
        raise invalid(found[0].param, f"can't be combined with {found[1].param}")
    return found[0] if found else None


def either(answer: Constraint, calls: Constraint) -> Constraint:
    return Constraint(answer.param, f"reply | {calls.lark}\nreply: {answer.lark}")


def whole_grammar(
    constraint: Constraint,
    tokenizer: Tokenizer,
    reasoning_tags: tuple[str, str, bool] | None = None,
    in_reasoning: bool = False,
) -> Constraint:
    """Put free reasoning, where the answer may have some, before the constrained part.

    `reasoning_tags` are the opening one, the closing one, and whether a reply may start with the closing one.
    """
    start = "start: answer"
    if reasoning_tags is not None:
        opening, closing, closes_unopened = reasoning_tags
        if token := added_token(closing, tokenizer):
            thought = f"THOUGHT? {token}\nTHOUGHT: /(?s:.+)/ & ~(/(?s:.*)/ {quote(closing)} /(?s:.*)/)"
        else:
            thought = f"text\ntext[lazy]: /(?s:.*)/ {quote(closing)}"
        reasoning = r"thought /\n{1,2}/?"
        if not in_reasoning:
            alone = f" | {token or quote(closing)}" * closes_unopened
            pieces = filter(None, re.split("(?<=>)", opening))  # Gemma's is a token and a word
            opens = " ".join(added_token(piece, tokenizer) or quote(piece) for piece in pieces)
            reasoning = rf'("\n"? {opens} {reasoning}{alone})?'
        start = f"start: {reasoning} answer\nthought: {thought}"
    lark = f"{start}\nanswer: {constraint.lark}\n"
    _check_length(constraint.param, lark)
    return Constraint(constraint.param, lark)


def _check_length(param: str, grammar: str) -> None:
    if len(grammar) > limits.GRAMMAR_LENGTH:
        raise invalid(param, f"its grammar is longer than the limit of {limits.GRAMMAR_LENGTH:,} characters")


def added_token(text: str, tokenizer: Tokenizer) -> str | None:
    token = tokenizer.token_to_id(text)
    return f"<[{token}]>" if token in tokenizer.get_added_tokens_decoder() else None


def _parsed(param: str, schema: dict[str, Any] | str) -> dict[str, Any]:
    try:
        parsed = from_json(schema) if isinstance(schema, str) else schema
    except ValueError as error:
        raise invalid(param, f"not valid JSON: {error}") from None
    if not isinstance(parsed, dict) or is_too_deep(parsed):
        raise invalid(param, f"must be a JSON schema, as an object nested at most {limits.NESTING} deep")
    return parsed


def _choice_rule(words: list[str]) -> str:
    """One terminal: each alternative of a rule would cost the parser an item at every token."""
    if not any(words):
        return '""'
    return f"CHOICE{'?' * ('' in words)}\nCHOICE: {' | '.join(map(quote, filter(None, words)))}"


def grammar_rule(param: str, definition: str, syntax: str | None = None, where: str = "") -> str:
    """A client's own grammar. vLLM's fields name no syntax, and take both."""
    _check_length(param, definition)
    definition = definition.removeprefix("\ufeff")
    try:
        lark = gbnf.as_lark(definition) if syntax != "lark" and (syntax or gbnf.is_gbnf(definition)) else definition
    except GrammarError as error:
        raise invalid(param, f"{where}: {error}" if where else str(error), "invalid_grammar") from None
    return lark_rule(lark, where=where)


def regex_rule(pattern: str) -> str:
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern, use_ascii='d')}/" if pattern else '""'


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


@dataclass
class _Compile:
    task: asyncio.Task[str]
    waiters: int = 0


class GrammarCheck:
    """Compiles each grammar once, just as a worker will, so that a bad one is refused before its response starts."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._problems: OrderedDict[bytes, str] = OrderedDict()  # by the grammar's hash; empty for a good one
        self._compiles: dict[bytes, _Compile] = {}
        self._quick = asyncio.Semaphore(_QUICK_COMPILES)
        self._slow = asyncio.Semaphore(_SLOW_COMPILES)

    async def check(self, grammar: Constraint) -> None:
        """The compile is stopped once all who wait for it have been cancelled."""
        key = hashlib.sha256(grammar.lark.encode()).digest()
        problem = self._problems.pop(key) if key in self._problems else await self._shared(key, grammar.lark)
        self._problems[key] = problem
        if len(self._problems) > _REMEMBERED:
            self._problems.popitem(last=False)
        if problem:
            raise invalid(grammar.param, problem, "invalid_grammar")

    async def _shared(self, key: bytes, source: str) -> str:
        if key not in self._compiles:
            self._compiles[key] = _Compile(asyncio.create_task(self._compile(source)))
        shared = self._compiles[key]
        shared.waiters += 1
        try:
            return await asyncio.shield(shared.task)
        finally:
            shared.waiters -= 1
            if not shared.waiters:
                self._compiles.pop(key).task.cancel()

    async def _compile(self, source: str) -> str:
        """A compile that proves slow starts anew in a lane of its own, so that the quick ones never wait for it."""
        async with self._quick:
            problem = await self._run(source, until=(Say.COMPILED, Say.REFUSED, Say.SLOW))
        if problem is None:
            async with self._slow:
                problem = await self._run(source, until=(Say.COMPILED, Say.REFUSED))
        return problem or ""

    async def _run(self, source: str, until: tuple[Say, ...]) -> str | None:
        """What is wrong with the grammar, which may be nothing. None if the quick lane can't tell."""
        part, messages, loop = None, msgpack.Unpacker(), asyncio.get_running_loop()
        with contextlib.suppress(OSError), self._launcher.launch() as connection:
            connection.setblocking(False)
            await loop.sock_sendall(connection, msgpack.packb([source, COMPILE_SECONDS]))
            while data := await loop.sock_recv(connection, 2**16):
                messages.feed(data)
                for kind, value in messages:
                    if kind == Say.AT:
                        part = value
                    elif kind in until:
                        return None if kind == Say.SLOW else value or ""
        if part is None:
            raise DispatchError(503, "unavailable", "no process could be started for the grammar", retry_after=1)
        if Say.SLOW in until:  # no limit ends a process this early, so something else killed it
            return None
        return f"{part}: {TOO_DEAR}" if part else TOO_DEAR
