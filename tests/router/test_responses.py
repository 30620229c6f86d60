"""The Responses API, through the real `openai` client."""

import json
import threading

import openai
import pydantic
import pytest

from tests.support.clients import wait_until_idle
from tests.support.clusters import wait_for
from tests.support.plain_http import send
from tests.support.scripted import KEEP_ALIVE, scripted_router
from twostroke.router.api import limits
from twostroke.router.core.sequence import DispatchError

PATH = "/v1/responses"
SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}}
NOTE = {"type": "function", "name": "note", "description": "Take a note.", "parameters": SCHEMA}
SHELL = {"type": "custom", "name": "shell"}
FILES = {"type": "namespace", "name": "files", "description": "The disk.", "tools": [NOTE, SHELL]}
TOOLS = [NOTE, SHELL, FILES]
LONG = "word " * 60


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def create(scripted, input="Hi", **fields):
    return scripted.openai.responses.create(model="scripted", input=input, **fields)


def refusal(scripted, **body):
    reply = send(scripted.url, PATH, {"input": "Hi"} | body)
    assert reply.status == 400, reply.text
    return reply.json["error"]


def text_of(item):
    return item.content[0].text if hasattr(item, "content") else getattr(item, "input", None) or item.arguments


def summary(response):
    """All but the random ids."""
    items = [
        (item.type, getattr(item, "namespace", None), getattr(item, "name", None), text_of(item), item.status)
        for item in response.output
    ]
    return response.status, items


def rebuilt(client, **fields):
    """The last response of the client's stream helper, which must be what the events before it add up to."""
    with client.responses.stream(**fields) as stream:
        events = list(stream)
        response = events[-1].response
        if response.status == "completed":
            assert summary(stream.get_final_response()) == summary(response)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [event.type for event in events[:2]] == ["response.created", "response.in_progress"]
    for index, item in enumerate(response.output):
        own = [event for event in events if getattr(event, "output_index", None) == index]
        assert (own[0].type, own[0].item.id) == ("response.output_item.added", item.id)
        assert "".join(event.delta for event in own if event.type.endswith(".delta")) == text_of(item)
        assert all(event.item_id == item.id for event in own if not hasattr(event, "item"))
        if item.status == "completed":
            assert own[-1].type == "response.output_item.done"
            assert (text_of(own[-1].item), own[-1].item.id) == (text_of(item), item.id)
    return response, events


def message(text, status="completed"):
    return "message", None, None, text, status


def thought(text):
    return "reasoning", None, None, text, "completed"


def noted(text, namespace=None):
    return "function_call", namespace, "note", json.dumps({"text": text}), "completed"


REPLIES = {
    "Hello, 世界\u2028!": [message("Hello, 世界\u2028!")],
    "": [],
    "<think>\nHm, so.\n</think>\n\nYes.": [thought("Hm, so."), message("Yes.")],
    f"<think>Hm.</think>Wait. {call('note', text='a')}{call('note', text=LONG)} Done.": [
        *(thought("Hm."), message("Wait."), noted("a"), noted(LONG), message("Done."))
    ],
    call("shell", input='ls "a"\n'): [("custom_tool_call", None, "shell", 'ls "a"\n', "completed")],
    call("files__note", text="b") + call("files__shell", input="x"): [
        *(noted("b", "files"), ("custom_tool_call", "files", "shell", "x", "completed"))
    ],
    call("un__known"): [("function_call", None, "un__known", "{}", "completed")],
}


@pytest.mark.parametrize("reply", REPLIES, ids=range(len(REPLIES)))
def test_the_stream_helper_rebuilds_the_response_however_the_steps_fall(scripted, reply):
    tokens, usages = scripted.model.encode(reply, "reply", False), []
    for size in (3, 1000):
        scripted.script = [tokens[at : at + size] for at in range(0, len(tokens), size)]
        streamed, _ = rebuilt(scripted.openai, model="scripted", input="Hi", tools=TOOLS)
        whole = create(scripted, tools=TOOLS)
        assert summary(streamed) == summary(whole) == ("completed", REPLIES[reply])
        assert scripted.openai.responses.retrieve(whole.id) == whole
        assert summary(scripted.openai.responses.retrieve(streamed.id)) == summary(whole)
        usages += [streamed.usage, whole.usage]
    assert all(usage == usages[0] for usage in usages)
    thoughts = [scripted.model.encode(item[3], "text", False) for item in REPLIES[reply] if item[0] == "reasoning"]
    assert usages[0].output_tokens_details.reasoning_tokens == sum(map(len, thoughts))
    assert (usages[0].input_tokens, usages[0].output_tokens) == (len(scripted.requests[0].prompt), len(tokens) + 1)


def test_an_answer_at_the_length_limit_is_incomplete_and_can_be_continued(scripted):
    scripted.script = list("abcdef")
    response, events = rebuilt(scripted.openai, model="scripted", input="Hi", max_output_tokens=3)
    assert summary(response) == ("incomplete", [message("abc", "incomplete")])
    assert (events[-1].type, response.incomplete_details.reason) == ("response.incomplete", "max_output_tokens")
    create(scripted, [], previous_response_id=response.id)
    assert scripted.prompt.endswith("assistant\nabc")


@pytest.mark.parametrize("most", [None, 450])
def test_a_call_that_breaks_off_is_never_done(scripted, most):
    """Codex runs a call when it gets the item's `done`, and the Agents SDK when the response is completed."""
    scripted.script = [call("note", text="a"), call("note", text="z" * 500)[: 530 if most is None else None]]
    response, events = rebuilt(scripted.openai, model="scripted", input="Hi", tools=TOOLS, max_output_tokens=most)
    assert (response.status, [item.status for item in response.output]) == ("incomplete", ["completed", "incomplete"])
    assert [event.output_index for event in events if event.type.endswith(".done")] == [0, 0]


def test_a_failure_is_an_http_error_or_an_event_and_silence_is_filled_with_events(scripted):
    failure = DispatchError(503, "no_worker", "no decode worker")
    scripted.script = [failure]
    with pytest.raises(openai.InternalServerError, match="no decode worker"):
        create(scripted, stream=True)
    scripted.script = ["So", KEEP_ALIVE, " far", failure]
    response, events = rebuilt(scripted.openai, model="scripted", input="Hi")
    assert summary(response) == ("failed", [message("So far", "incomplete")])
    assert (response.error.code, response.error.message) == ("server_error", "no decode worker (no_worker)")
    assert [event.type for event in events].count("response.in_progress") == 2


def test_a_prompt_that_is_too_long_says_so_as_codex_needs_it(scripted):
    text = "x" * 2 * scripted.model.max_model_len
    error = refusal(scripted, input=text)
    assert (error["code"], error["param"]) == ("context_length_exceeded", "input")
    created, failed = map(json.loads, send(scripted.url, PATH, {"input": text, "stream": True}).events)
    assert (created["type"], failed["type"]) == ("response.created", "response.failed")
    assert failed["response"]["error"] == {"code": error["code"], "message": error["message"]}


def test_truncation_drops_as_few_of_the_oldest_turns_as_it_can(scripted):
    scripted.script, limit = ["Yes"], scripted.model.max_model_len
    turns = [{"role": "developer", "content": "Mind"}]
    for index in range(12):
        turns += [
            {"role": "user", "content": f"[{index}]" + "x" * (limit // 5)},
            {"role": "assistant", "content": "So"},
        ]
    response = create(scripted, turns[:-1], truncation="auto")
    assert "Mind" in scripted.prompt and [i for i in range(12) if f"[{i}]" in scripted.prompt] == [9, 10, 11]
    count = scripted.openai.responses.input_tokens.count(input=turns[:-1], truncation="auto")
    assert count.input_tokens == response.usage.input_tokens
    create(scripted, turns[:-1], truncation="auto", max_output_tokens=5)
    assert "[8]" in scripted.prompt and "[7]" not in scripted.prompt
    assert refusal(scripted, input="x" * 2 * limit, truncation="auto")["code"] == "context_length_exceeded"


def test_every_way_to_give_the_history_makes_the_prompt_of_a_chat(scripted):
    scripted.script = [f"<think>Hm.</think>Wait.{call('note', text='a')}{call('shell', input='ls')}"]
    first = create(scripted, "Go", instructions="Old", tools=[NOTE, SHELL])
    *_, note, shell = first.output
    results = [
        {"type": "function_call_output", "call_id": note.call_id, "output": "noted"},
        {"type": "custom_tool_call_output", "call_id": shell.call_id, "output": [{"type": "input_text", "text": "b"}]},
    ]
    question, prompts = {"role": "user", "content": "Go"}, set()
    for fields in (
        {"previous_response_id": first.id, "input": results},
        {"input": [question, *first.output, *results]},
        {"input": [question, *({"type": "item_reference", "id": item.id} for item in first.output), *results]},
    ):
        create(scripted, instructions="New", tools=[NOTE, SHELL], **fields)
        prompts.add(scripted.prompt)
    create(
        scripted,
        [{"type": "additional_tools", "role": "developer", "tools": [NOTE, SHELL]}, question],
        instructions="New",
    )
    assert next(iter(prompts)).startswith(scripted.prompt)

    function = {name: value for name, value in NOTE.items() if name != "type"}
    tools = [{"type": "function", "function": function}, {"type": "custom", "custom": {"name": "shell"}}]
    answer = scripted.chat(tools=tools).choices[0].message
    returned = [{"role": "tool", "tool_call_id": "a", "content": text} for text in ("noted", "b")]
    scripted.chat([{"role": "system", "content": "New"}, question, answer, *returned], tools=tools)
    assert prompts == {scripted.prompt}


def test_a_response_outlives_those_that_it_continues(scripted):
    responses, scripted.script = scripted.openai.responses, ["Answer"]
    first = create(scripted, "One")
    second = create(scripted, "Two", previous_response_id=first.id)
    responses.delete(first.id)
    for gone in (responses.retrieve, responses.delete, responses.cancel, responses.input_items.list):
        with pytest.raises(openai.NotFoundError, match=first.id):
            gone(first.id)
    assert refusal(scripted, previous_response_id=first.id)["code"] == "previous_response_not_found"
    create(scripted, "Three", previous_response_id=second.id)
    assert scripted.prompt.count("Answer") == 2 and all(word in scripted.prompt for word in ("One", "Two", "Three"))
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(create(scripted, store=False).id)


def test_input_items_come_in_pages(scripted):
    image = {"type": "input_image", "image_url": "data:,"}
    given = [
        {"type": "additional_tools", "role": "developer", "tools": [FILES, {"type": "web_search"}]},
        *({"id": "twice", "role": role, "content": role} for role in ("developer", "user", "assistant")),
        {"type": "reasoning", "summary": [], "encrypted_content": "abc"},
        {"type": "function_call", "call_id": "c", "name": "note", "namespace": "files", "arguments": "{}"},
        {"type": "custom_tool_call", "call_id": "d", "name": "shell", "input": "ls"},
        {"type": "function_call_output", "call_id": "c", "output": [image]},
        {"type": "custom_tool_call_output", "call_id": "d", "output": "a"},
    ]
    id, listing = create(scripted, given).id, scripted.openai.responses.input_items.list
    prompt = scripted.prompt
    assert "files__note" in prompt and prompt.count("The disk.") == 1 and "can't see" in prompt
    items = list(listing(id, order="asc", limit=2))
    assert [item.type for item in items] == [item.get("type", "message") for item in given]
    assert len({item.id for item in items}) == len(given) and list(listing(id)) == items[::-1]
    create(scripted, items)
    assert scripted.prompt == prompt
    for query in ("limit=0", "limit=many", "order=up", "after=nothing"):
        assert send(scripted.url, f"{PATH}/{id}/input_items?{query}").json["error"]["param"] == query.partition("=")[0]
    assert send(scripted.url, f"{PATH}/{id}?stream=true").json["error"]["param"] == "stream"


@pytest.fixture
def under_way(scripted):
    """The id and the later events of a stream that has said "One", and waits."""
    scripted.script = ["One", go_on := threading.Event(), " two"]
    with create(scripted, stream=True) as events:
        yield next(events).response.id, events
    go_on.set()


def test_cancelling_ends_a_stream_and_keeps_its_text(scripted, under_way):
    responses, (id, events) = scripted.openai.responses, under_way
    assert responses.retrieve(id).status == "in_progress"
    assert "has not ended" in refusal(scripted, previous_response_id=id)["message"]
    cancelled = responses.cancel(id)
    assert summary(cancelled) == ("cancelled", [message("One", "incomplete")])
    assert list(events)[-1].response == responses.cancel(id) == responses.retrieve(id) == cancelled
    assert not scripted.stream.unfinished
    scripted.script = ["Whole"]
    assert summary(responses.cancel(create(scripted).id)) == ("completed", [message("Whole")])


def test_hanging_up_cancels(scripted, under_way):
    id, events = under_way
    events.close()
    wait_for(lambda: scripted.openai.responses.retrieve(id).status == "cancelled", interval=0.01)


def test_deleting_ends_a_stream_and_keeps_nothing(scripted, under_way):
    id, events = under_way
    scripted.openai.responses.delete(id)
    assert list(events)[-1].response.status == "cancelled"
    assert send(scripted.url, f"{PATH}/{id}").status == 404


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"input": None}, "input"),
        ({"input": []}, "input"),
        ({"input": [{"role": "user"}]}, "input[0].content"),
        ({"input": [{"role": "user", "content": "a"}] * (limits.MESSAGES + 1)}, "input"),
        ({"input": [{"type": "reasoning"}] * (limits.ITEMS + 1)}, "input"),
        ({"input": [{"type": ["message"]}]}, "input[0]"),
        ({"input": ["Hi"]}, "input[0]"),
        ({"input": [{"id": "msg_0_0"}]}, "input[0].id"),
        ({"tools": [NOTE] * (limits.TOOLS + 1)}, "tools"),
        ({"tools": [FILES | {"name": f"n{index}"} for index in range(limits.TOOLS)]}, "tools"),
        ({"tools": [FILES | {"name": "n" * limits.NAME_LENGTH}]}, "tools"),
        ({"tools": [FILES, NOTE | {"name": "files__note"}]}, "tools"),
        ({"tools": [NOTE, SHELL | {"name": "note"}]}, "tools"),
        ({"tools": [{"type": "function", "function": {"name": "note"}}]}, "tools[0].function"),
        ({"text": {"format": {"type": "json_schema", "json_schema": {"schema": {}}}}}, "text.format.json_schema"),
        ({"tools": [NOTE], "tool_choice": {"type": "function", "name": "other"}}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "colour"}}}}, "text.format"),
        ({"include": ["message.output_text.logprobs"]}, "include"),
        ({"background": True, "store": False}, "background"),
        ({"max_output_token": 5}, "max_output_token"),
        *(({name: value}, name) for name, value in (("max_tokens", 5), ("n", 2), ("response_format", {"type": "a"}))),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_field(scripted, body, param):
    assert refusal(scripted, **body)["param"] == param


def test_a_refusal_to_compact_tells_the_way_round(scripted):
    error = refusal(scripted, input=[{"role": "user", "content": "Hi"}, {"type": "compaction_trigger"}])
    assert error["param"] == "input[1]" and "`model_provider` of its own" in error["message"]


def test_a_websocket_is_refused_as_codex_needs_it(scripted):
    offer = {"Connection": "Upgrade", "Upgrade": "websocket", "Sec-WebSocket-Key": "a" * 22 + "=="}
    assert (send(scripted.url, PATH, headers=offer).status, send(scripted.url, PATH).status) == (426, 405)


def test_skipped_tools_are_listed(scripted):
    reply = send(
        scripted.url, PATH, {"input": "Hi", "tools": [NOTE, {"type": "web_search"}], "context_management": [1]}
    )
    assert reply.headers["x-twostroke-ignored"] == "context_management, tools.web_search"
    assert reply.json["tools"] == [NOTE]


def test_the_key_cors_and_the_settings_limits_cover_stored_responses(byte_level):
    settings = {"api_key": "sesame", "cors_origins": ("http://chat.test",), "max_body_bytes": 4000}
    with scripted_router(byte_level, response_store_bytes=8000, **settings) as small:
        responses = small.openai.responses
        ids = [create(small, "x" * 1000).id for _ in range(4)]
        assert responses.retrieve(ids[-1]).output_text == "Hello"
        with pytest.raises(openai.NotFoundError):
            responses.retrieve(ids[0])
        for method, tail in (("GET", ""), ("DELETE", ""), ("POST", "/cancel"), ("GET", "/input_items")):
            for headers in ({}, {"Authorization": "Bearer other"}):
                assert send(small.url, f"{PATH}/{ids[-1]}{tail}", headers=headers, method=method).status == 401
        assert send(small.url, PATH, {"input": "Hi"}).status == 401
        asked = {"Origin": "http://chat.test", "Access-Control-Request-Method": "DELETE"}
        assert send(small.url, f"{PATH}/{ids[-1]}", headers=asked, method="OPTIONS").status == 200

        long = create(small, "x" * 3000, previous_response_id=ids[-1])
        with pytest.raises(openai.BadRequestError, match="larger than the limit of 4,000 bytes"):
            create(small, previous_response_id=long.id)


def test_a_server_may_store_nothing(byte_level):
    with scripted_router(byte_level, response_store_bytes=0) as forgetful:
        reply = send(forgetful.url, PATH, {"input": "Hi"}).json
        assert reply["store"] is False and send(forgetful.url, f"{PATH}/{reply['id']}").status == 404
        assert "--response-store-bytes 0" in refusal(forgetful, background=True)["message"]


def test_a_real_cluster_gives_the_text_of_a_chat(client):
    fields = {"model": "tiny", "temperature": 0.9, "extra_body": {"seed": 3, "ignore_eos": True}}
    chat = client.chat.completions.create(messages=[{"role": "user", "content": "Hi"}], max_tokens=40, **fields)
    fields |= {"input": "Hi", "max_output_tokens": 40}
    for response in (client.responses.create(**fields), rebuilt(client, **fields)[0]):
        assert (response.output_text, response.usage.total_tokens) == (
            chat.choices[0].message.content,
            chat.usage.total_tokens,
        )


def test_a_real_cluster_holds_answers_and_calls_to_their_grammars(client):
    class Verdict(pydantic.BaseModel):
        sure: bool

    fields = {"model": "tiny", "input": "Hi", "max_output_tokens": 200}
    assert isinstance(client.responses.parse(text_format=Verdict, **fields).output_parsed, Verdict)
    patch = SHELL | {"format": {"type": "grammar", "syntax": "lark", "definition": 'start: "ls " /[a-c]/'}}
    response, _ = rebuilt(client, tools=[NOTE, patch], tool_choice={"type": "custom", "name": "shell"}, **fields)
    assert response.status == "completed" and response.output[0].input in ("ls a", "ls b", "ls c")


def test_prewarming_fills_the_cache(client):
    fields = {"model": "tiny", "input": "A long prompt to be prewarmed. " * 4}
    assert summary(client.responses.create(prompt_cache_options={"prewarm": True}, **fields)) == ("completed", [])
    assert client.responses.create(max_output_tokens=1, **fields).usage.input_tokens_details.cached_tokens > 0


def test_cancelling_frees_the_workers(cluster, client):
    with client.responses.create(model="tiny", input="Hi", stream=True, extra_body={"ignore_eos": True}) as events:
        assert client.responses.cancel(next(events).response.id).status == "cancelled"
        wait_until_idle(cluster)
