"""The grammar of a reply in Harmony: free messages, and then the answer or one call."""

from collections.abc import Sequence

from tokenizers import Tokenizer

from twostroke.router.api.chat.argument_grammar import arguments_rule, custom_input_rule, json_arguments_rule
from twostroke.router.api.chat.grammar_rules import Rules, any_of, text_without
from twostroke.router.api.chat.harmony import CHANNEL, CONSTRAIN, END, FUNCTIONS, MARKS, MESSAGE, RECIPIENT, START
from twostroke.router.api.chat.tools import AnyTool
from twostroke.router.api.grammar import Constraint

_CALL_HEADERS = (f"{CHANNEL}commentary {RECIPIENT}{FUNCTIONS}NAME", f" {RECIPIENT}{FUNCTIONS}NAME{CHANNEL}commentary")
_JSON_BODIES = (MESSAGE, f" json{MESSAGE}", f" {CONSTRAIN}json{MESSAGE}")


def harmony_constraint(
    tokenizer: Tokenizer,
    tools: Sequence[AnyTool],
    answer: Constraint | None,
    *,
    only_calls: bool,
    reasons: bool,
    in_answer: bool,
) -> Constraint:
    """`answer` holds the final message. `in_answer`: the prompt ends inside that message."""
    rules = Rules(tokenizer, MARKS)
    free = answer is None and not only_calls
    rules.add("TEXT", text_without(MARKS))
    next_message = f"{rules.up_to(END, 'TEXT', 'body')} {rules.literal(START + 'assistant')}"
    json_body = rules.add("json_body", any_of(map(rules.text, _JSON_BODIES)))

    calls = []
    for index, tool in enumerate(tools):
        checked = arguments_rule(rules, None, tool) if free else json_arguments_rule(tool.function)
        headers = any_of(rules.text(header, tool.function.name) for header in _CALL_HEADERS)
        calls.append(f"{headers} {json_body} {rules.add(f'arguments_{index}', custom_input_rule(tool) or checked)}")
    endings = [rules.add("call", any_of(calls))] if calls else []
    reply = "" if only_calls else rules.add("reply", answer.lark if answer else "TEXT?")

    if in_answer:
        before_call = next_message if free else rules.literal(f"{END}{START}assistant")
        body = any_of(filter(None, [reply, *(f"{before_call} {call}" for call in endings)]))
    else:
        if reply:
            endings.append(f"{rules.literal(CHANNEL + 'final')} {json_body} {reply}")
        channels = ["analysis"] * (reasons or free) + ["commentary"] * free  # commentary comes back as content
        headers = any_of(rules.literal(CHANNEL + channel + MESSAGE) for channel in channels)
        body = (headers and f"({headers} {next_message}){'*' if free else '?'} ") + any_of(endings)
    param = answer.param if answer and not only_calls else "tools" if tools else "tool_choice"
    return Constraint(param, rules.after(body))
