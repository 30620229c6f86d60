"""Writes the llguidance grammar that a request's structured output or forced tool call needs."""

import json
from typing import Any, NamedTuple

from pydantic_core import from_json
from tokenizers import Tokenizer

from twostroke.router.api import limits
from twostroke.router.api.body import is_too_deep
from twostroke.router.api.chat.answer_parser import AnswerForm
from twostroke.router.api.errors import invalid
from twostroke.router.api.openai.schemas import Function, GenerationRequest, StructuredOutputs

# With free white space, a model can fill its whole answer with it.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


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
        *(Constraint(name, _json(_parsed(name, schema))) for name, schema in schemas.items() if schema is not None),
        *(Constraint(name, _regex(pattern)) for name, pattern in patterns.items() if pattern is not None),
        *(Constraint(name, " | ".join(map(_quote, words))) for name, words in choices.items() if words is not None),
    ]
    if len(found) > 1:
        raise invalid(found[0].param, f"can't be combined with {found[1].param}")
    return found[0] if found else None


def calls_constraint(functions: list[Function], single: bool) -> Constraint:
    """One call as a plain JSON object, or a list of them: every model can write those, whatever its own format.

    A list has an end that a model knows. Calls on lines of their own would go on for ever.
    """
    alternatives = []
    for function in functions:
        schema = {"type": "object"} | (function.parameters or {"additionalProperties": False})
        # Piece by piece, as the JSON compiler cuts them: the lexer is greedy, and would never leave a longer literal.
        pieces = ("{", '"name"', ": ", _quote(function.name), ", ", '"arguments"', ": ")
        opening = " ".join(map(_quote, pieces))
        alternatives.append(f'{opening} {_json(schema, lenient=not function.strict)} "}}"')
    calls = "call" if single else '"[" call (", " call)* "]"'
    return Constraint("tools", f"{calls}\ncall: {' | '.join(alternatives)}")


def either(answer: Constraint, calls: Constraint) -> Constraint:
    return Constraint(answer.param, f"reply | {calls.lark}\nreply: {answer.lark}")


def whole_grammar(constraint: Constraint, form: AnswerForm, tokenizer: Tokenizer) -> Constraint:
    """Put free reasoning, where the answer may have some, before the constrained part."""
    start = "start: answer"
    if form.reasoning is not None:
        opening, closing = form.reasoning
        if token := _added_token(closing, tokenizer):
            thought = f"THOUGHT? {token}\nTHOUGHT: /(?s:.+)/ & ~(/(?s:.*)/ {_quote(closing)} /(?s:.*)/)"
        else:
            thought = f"text\ntext[lazy]: /(?s:.*)/ {_quote(closing)}"
        reasoning = r"thought /\n{1,2}/?"
        if not form.starts_in_reasoning:
            reasoning = rf'("\n"? {_added_token(opening, tokenizer) or _quote(opening)} {reasoning})?'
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


def _json(schema: dict[str, Any], lenient: bool = False) -> str:
    options = _JSON_STYLE | {"lenient": lenient, "coerce_one_of": lenient}
    return "%json " + json.dumps(schema | {"x-guidance": options})


def _regex(pattern: str) -> str:
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern, use_ascii='d')}/" if pattern else '""'


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
