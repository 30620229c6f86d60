"""Conversations as agents send them, and what a chat template makes of them here and in transformers.

Each text that a prompt must hold has a word in capitals with a number, such as ASK1.
"""

import copy
import json
import re

from twostroke.router.api.body import validate
from twostroke.router.api.chat.format import ChatFormat
from twostroke.router.api.chat.protocol import ChatRequest

SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}


def tool(name, description):
    schema = {
        "type": "object",
        "properties": {"city": {"type": "string", "description": "A city"}},
        "required": ["city"],
    }
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def calls(content, *numbers, **more):
    functions = {n: {"name": f"TOOL{2 - n % 2}", "arguments": f'{{"city": "CITY{n} 東京"}}'} for n in numbers}
    made = [{"id": f"call_{n}", "type": "function", "function": function} for n, function in functions.items()]
    return say("assistant", content, tool_calls=made, **more)


def result(number, content=None):
    return say("tool", content or f'RESULT{number} is "mild"\n', tool_call_id=f"call_{number}")


TOOLS = [tool("TOOL1", "USE1 for weather"), tool("TOOL2", "USE2 for time")]
SYSTEM, ASK, ASK_AGAIN = say("system", "RULE1 holds."), say("user", " ASK1 <b>{{ 7 }}</b>? "), say("user", "ASK2?")
ANSWER = say("assistant", "ANSWER1.")
BARE_TOOL = {"type": "function", "function": {"name": "TOOL1"}}
OPEN = {"continue_final_message": True}


def request(*messages, **fields):
    return {"messages": list(messages), **fields}


def agent(*messages, **fields):
    return request(*messages, tools=TOOLS, **fields)


CONVERSATIONS = {
    "question": request(ASK),
    "chat": request(SYSTEM, ASK, ANSWER, ASK_AGAIN),
    "no generation prompt": request(ASK, ANSWER, add_generation_prompt=False),
    "thinking on": request(ASK, chat_template_kwargs={"enable_thinking": True, "thinking": True}),
    "thinking off": request(ASK, chat_template_kwargs={"enable_thinking": False, "thinking": False}),
    "only a system turn": request(SYSTEM),
    "two system turns": request(SYSTEM, say("system", "RULE2."), ASK),
    "a late system turn": request(SYSTEM, ASK, ANSWER, say("system", "RULE2."), ASK_AGAIN),
    "a last system turn": request(ASK, say("system", "RULE2.")),
    "developer": request(say("developer", "RULE2."), ASK),
    "system and developer": request(SYSTEM, say("developer", "RULE2."), ASK),
    "a greeting first": request(SYSTEM, ANSWER, ASK),
    "each speaks twice": request(ASK, ASK_AGAIN, ANSWER, say("assistant", "ANSWER2."), say("user", "ASK3")),
    "an empty answer": request(ASK, say("assistant", ""), ASK_AGAIN),
    "user parts": request(say("user", parts("ASK1", "ASK2"))),
    "all parts": agent(
        say("system", parts("RULE1", "RULE2")),
        say("user", parts("ASK1", "ASK2")),
        calls(parts("SAY1", "SAY2"), 1),
        result(1, parts("RESULT1", "RESULT2")),
    ),
    "blank parts": agent(
        *(say("system", parts("")), say("user", parts(" ")), say("assistant", parts(""))),
        *(ASK, calls(parts(""), 1), result(1, parts(""))),
    ),
    "a blank part": request(ASK, say("assistant", parts("")), ASK_AGAIN),
    "earlier reasoning in a part": request(ASK, say("assistant", parts("<think>Hm.</think>ANSWER1")), ASK_AGAIN),
    "a continued blank part": request(ASK, say("assistant", parts("")), **OPEN),
    "tools on offer": agent(SYSTEM, ASK),
    "a tool with only a name": request(ASK, tools=[BARE_TOOL]),
    "a call with empty content": agent(ASK, calls("", 1), result(1)),
    "a call with null content": agent(SYSTEM, ASK, calls(None, 1), result(1)),
    "text and a call": agent(ASK, calls("SAY1 first.", 1), result(1)),
    "parallel calls": agent(ASK, calls(None, 1, 2, 3), result(2), result(1), result(3)),
    "text beside a result": agent(ASK, calls("", 1), result(1), ASK_AGAIN),
    "a call without a result": agent(ASK, calls("", 1), ASK_AGAIN),
    "a result without a call": agent(ASK, ANSWER, result(1)),
    "calls without tools": request(ASK, calls("", 1), result(1)),
    "two rounds": agent(
        *(SYSTEM, ASK, calls("SAY1", 1, 2), result(1), result(2), ANSWER),
        *(ASK_AGAIN, calls(None, 3), result(3), say("system", "RULE2."), calls("SAY2", 4), result(4)),
    ),
    "reasoning before a call": agent(ASK, calls("", 1, reasoning_content="THOUGHT1"), result(1)),
    "reasoning, text and a call": agent(ASK, calls("SAY1", 1, reasoning_content="THOUGHT1"), result(1)),
    "reasoning in the content": agent(ASK, calls("<think>THOUGHT1</think>SAY1", 1), result(1)),
    "earlier reasoning": request(ASK, ANSWER | {"reasoning_content": "Hm."}, ASK_AGAIN),
    "earlier reasoning in the content": request(ASK, say("assistant", "<think>Hm.</think>ANSWER1"), ASK_AGAIN),
    "an answer about tags": request(ASK, say("assistant", "SAY1 </think> SAY2 </think> SAY3"), ASK_AGAIN),
    "continued": request(SYSTEM, ASK, say("assistant", "ANSWER1 is "), **OPEN),
    "continued parts": request(ASK, say("assistant", parts("SAY1", "ANSWER1 is")), **OPEN),
    "continued behind reasoning": request(ASK, say("assistant", "ANSWER1 is", reasoning_content="THOUGHT1"), **OPEN),
    "continued behind tags": request(ASK, say("assistant", "<think>THOUGHT1</think>ANSWER1 is"), **OPEN),
    "continued behind a result": agent(ASK, calls("", 1), result(1), say("assistant", "ANSWER1 is"), **OPEN),
    "a continued call": agent(ASK, calls("SAY1", 1), **OPEN),
}


def words(value):
    return set(re.findall(r"[A-Z]{3,}\d", json.dumps(value)))


def chat_format(model, **templates):
    model = copy.copy(model)
    model.chat_templates, model.special_tokens = templates, SPECIAL_TOKENS
    return ChatFormat(model)


def our_prompt(chat, body):
    parsed = validate(ChatRequest, body)
    return chat.render(parsed.messages, parsed)


def their_prompt(tokenizer, template, body, arguments=json.loads):
    """What transformers renders, or None if it fails. It takes a call's arguments as an object."""
    body = copy.deepcopy(body)
    for call in (call for message in body["messages"] for call in message.get("tool_calls", ())):
        call["function"]["arguments"] = arguments(call["function"]["arguments"])
    options = {"add_generation_prompt": "continue_final_message" not in body} | body.pop("chat_template_kwargs", {})
    try:
        return tokenizer.apply_chat_template(
            body.pop("messages"), chat_template=template, tokenize=False, **SPECIAL_TOKENS | options | body
        )
    except Exception:
        return None


def is_whole(prompt, body):
    """It holds every text, a call's before its result, and prints no parts or arguments as Python would."""
    if re.search(r"(?s)RESULT1.*SAY1|RESULT4.*SAY2", prompt or ""):
        return False
    dumped = re.search(r"""['"]type['"]: ['"]text['"]|ANSWER1'}]|'city': 'CITY""", prompt or "")
    return prompt is not None and words(body) <= words(prompt) and not dumped


def expected_prompt(tokenizer, template, body):
    """That of transformers, if it is whole. A developer is the system, unless the template knows that role."""

    def prompt(role, arguments):
        renamed = json.loads(json.dumps(body).replace('"developer"', f'"{role}"'))
        return their_prompt(tokenizer, template, renamed, arguments)

    for arguments in (json.loads, str):
        rendered = prompt("developer", arguments)
        if "developer" in json.dumps(body) and "developer" not in template:
            rendered = prompt("system", arguments)
        if is_whole(rendered, body) and '\\"city\\"' not in rendered:
            return rendered
    return None


def check_template(model, tokenizer, template):
    chat = chat_format(model, default=template)
    for name, body in CONVERSATIONS.items():
        prompt = our_prompt(chat, body)
        assert is_whole(prompt, body), f"{name}: {words(body) - words(prompt)} in {prompt}"
        assert expected_prompt(tokenizer, template, body) in (prompt, None), name
        assert not re.search("\ue000|zq|CONTINUE", prompt), name
        if name.startswith("continued"):
            assert prompt.rstrip().endswith("ANSWER1 is"), name
