"""Structured output: writes the llguidance grammar that a request asks for, and checks it before any worker sees it."""

import asyncio
import hashlib
import json
import sys
from collections import OrderedDict
from typing import Any, NamedTuple

from pydantic_core import from_json
from tokenizers import Tokenizer

from twostroke.router.api import limits
from twostroke.router.api.body import is_too_deep
from twostroke.router.api.errors import invalid
from twostroke.router.api.protocol import GenerationRequest, StructuredOutputs

# With free white space, a model can fill its whole answer with it.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_CHILD = f"""
import resource, sys
from llguidance import LLMatcher
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_CPU, ({limits.GRAMMAR_SECONDS}, {limits.GRAMMAR_SECONDS}))
resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
failed, messages = LLMatcher.validate_grammar_with_warnings(sys.stdin.buffer.read().decode())
sys.stdout.buffer.write(messages[0].encode() if failed else b"")
"""
_REMEMBERED = 4096
_CHILDREN = 4


class Constraint(NamedTuple):
    param: str  # the field that asked for it
    lark: str  # the body of a rule, or after `whole_grammar` all rules


def requested_constraint(body: GenerationRequest) -> Constraint | None:
    outputs, response_format = body.structured_outputs or StructuredOutputs(json=None), body.response_format
    schemas = {"guided_json": body.guided_json, "structured_outputs.json": outputs.json_}
    if outputs.json_object:
        schemas["structured_outputs.json_object"] = {"type": "object"}
    if response_format and response_format.type == "json_object":
        schemas["response_format"] = {"type": "object"}
    elif response_format and response_format.type == "json_schema":
        if response_format.json_schema is None:
            raise invalid("response_format.json_schema", "Field required", "missing_parameter")
        schemas["response_format"] = response_format.json_schema.schema_
    patterns = {"guided_regex": body.guided_regex, "structured_outputs.regex": outputs.regex}
    choices = {"guided_choice": body.guided_choice, "structured_outputs.choice": outputs.choice}
    found = [
        *(Constraint(name, json_rule(_parsed(name, schema))) for name, schema in schemas.items() if schema is not None),
        *(Constraint(name, _regex(pattern)) for name, pattern in patterns.items() if pattern is not None),
        *(Constraint(name, " | ".join(map(quote, words))) for name, words in choices.items() if words is not None),
    ]
    if len(found) > 1:
        raise invalid(found[0].param, f"can't be combined with {found[1].param}")
    return found[0] if found else None


def either(answer: Constraint, calls: Constraint) -> Constraint:
    return Constraint(answer.param, f"reply | {calls.lark}\nreply: {answer.lark}")


def whole_grammar(
    constraint: Constraint,
    tokenizer: Tokenizer,
    reasoning_tags: tuple[str, str] | None = None,
    in_reasoning: bool = False,
) -> Constraint:
    """Put free reasoning, where the answer may have some, before the constrained part."""
    start = "start: answer"
    if reasoning_tags is not None:
        opening, closing = reasoning_tags
        if token := _added_token(closing, tokenizer):
            thought = f"THOUGHT? {token}\nTHOUGHT: /(?s:.+)/ & ~(/(?s:.*)/ {quote(closing)} /(?s:.*)/)"
        else:
            thought = f"text\ntext[lazy]: /(?s:.*)/ {quote(closing)}"
        reasoning = r"thought /\n{1,2}/?"
        if not in_reasoning:
            reasoning = rf'("\n"? {_added_token(opening, tokenizer) or quote(opening)} {reasoning})?'
        start = f"start: {reasoning} answer\nthought: {thought}"
    lark = f"{start}\nanswer: {constraint.lark}\n"
    if len(lark) > limits.GRAMMAR_LENGTH:
        raise invalid(constraint.param, f"its grammar is longer than the limit of {limits.GRAMMAR_LENGTH:,} characters")
    return Constraint(constraint.param, lark)


def _added_token(text: str, tokenizer: Tokenizer) -> str | None:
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


def json_rule(schema: dict[str, Any], *, strict: bool = True, where: str = "") -> str:
    """A keyword that can't be enforced is skipped, or if `strict` refused. A refusal starts with `where`."""
    options = _JSON_STYLE | {"lenient": not strict}
    return "%json " + json.dumps(schema | {"x-guidance": options})


def _regex(pattern: str) -> str:
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern, use_ascii='d')}/" if pattern else '""'


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


class GrammarCheck:
    """Compiles each grammar once in a child process.

    The compiler is native code, which a hostile grammar can keep busy or run out of stack. The child takes that harm.
    """

    def __init__(self) -> None:
        self._problems: OrderedDict[bytes, str] = OrderedDict()  # by the grammar's hash; empty for a good one
        self._children = asyncio.Semaphore(_CHILDREN)

    async def check(self, grammar: Constraint) -> None:
        source = grammar.lark.encode()
        key = hashlib.sha256(source).digest()
        if key not in self._problems:
            async with self._children:
                if key not in self._problems:
                    self._problems[key] = await _compile(source)
        self._problems.move_to_end(key)
        problem = self._problems[key]
        if len(self._problems) > _REMEMBERED:
            self._problems.popitem(last=False)
        if problem:
            raise invalid(grammar.param, problem, "invalid_grammar")


async def _compile(source: bytes) -> str:
    pipe = asyncio.subprocess.PIPE
    child = await asyncio.create_subprocess_exec(
        sys.executable, "-P", "-c", _CHILD, stdin=pipe, stdout=pipe, stderr=asyncio.subprocess.DEVNULL
    )
    output, _ = await child.communicate(source)
    if child.returncode:
        return f"the grammar compiler failed on it, or needed more than {limits.GRAMMAR_SECONDS} s and 1 GiB"
    return output.decode().strip().partition("\n")[0][:500]
