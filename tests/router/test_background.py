"""Background responses on routers that share a store, through the real `openai` client. Scripts play the workers."""

import contextlib
import dataclasses
import itertools
import json
import signal
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.router.test_responses import PATH, REPLIES, TOOLS, call, create, message, rebuilt, summary
from tests.support.clusters import wait_for
from tests.support.plain_http import send
from tests.support.scripted import scripted_router
from tests.support.tiers import redis_server
from twostroke.cluster.messages import Fingerprint
from twostroke.router.api.chat.reasoning import REASONING_FORMATS
from twostroke.router.api.chat.reply_parser import ReplyForm
from twostroke.router.api.chat.tool_formats import TOOL_FORMATS
from twostroke.router.api.openai.responses import following
from twostroke.router.api.openai.responses.plan import Plan
from twostroke.router.api.store import sqlite
from twostroke.router.core.sequence import DispatchError

EVERYTHING = f"<think>Hm, 世界.</think>Wait. {call('note', text='a' * 210)}{call('files__shell', input='ls')} Done."


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with redis_server(tmp_path_factory.mktemp("redis")) as running:
        yield running


@pytest.fixture(scope="module")
def router(byte_level, thinking_template):
    def start(store, **settings):
        usual = {"chat_template": str(thinking_template), "heartbeat_timeout": 0.25, "response_store": str(store)}
        return scripted_router(byte_level, **usual | settings)

    return start


@pytest.fixture(scope="module", params=["sqlite", "redis"])
def store(request, tmp_path_factory):
    return (
        tmp_path_factory.mktemp("store") / "file"
        if request.param == "sqlite"
        else request.getfixturevalue("server").url
    )


@pytest.fixture(scope="module")
def routers(router, store):
    with router(store) as first, router(store) as second:
        yield first, second


@pytest.fixture
def pair(routers):
    """The second takes nothing over unless a test makes it healthy, so a busy machine changes no outcome."""
    first, second = routers
    first.healthy = second.healthy = False
    return first, second


@pytest.fixture
def gate():
    yield (event := threading.Event())
    event.set()


@contextlib.contextmanager
def frozen(scripted):
    thaw = threading.Event()
    scripted.loop.call_soon_threadsafe(thaw.wait)
    try:
        yield
    finally:
        thaw.set()


def resumed(scripted, id, after=openai.omit):
    return scripted.openai.responses.retrieve(id, stream=True, starting_after=after)


def until_text(events, text):
    taken = []
    while "".join(event.delta for event in taken if event.type.endswith(".delta")) != text:
        taken.append(next(events))
    return taken


def ended(scripted, id):
    def poll():
        response = scripted.openai.responses.retrieve(id)
        return response.status not in ("queued", "in_progress") and response

    return wait_for(poll, interval=0.01)


def cuts(events):
    return [(event.sequence_number, event.type, getattr(event, "delta", None)) for event in events]


def steps(scripted, text, size):
    tokens = scripted.model.encode(text, "reply", False)
    return [tokens[at : at + size] for at in range(0, len(tokens), size)]


@pytest.mark.parametrize("reply", REPLIES, ids=range(len(REPLIES)))
def test_events_and_their_numbers_do_not_depend_on_the_steps(scripted, reply):
    streams = []
    for size in (5, 7, 1000):
        scripted.script = steps(scripted, reply, size)
        streams.append(list(create(scripted, tools=TOOLS, background=True, stream=True)))
    assert cuts(streams[0]) == cuts(streams[1]) == cuts(streams[2])
    assert [event.sequence_number for event in streams[0]] == list(range(len(streams[0])))
    response, plain = streams[0][-1].response, create(scripted, tools=TOOLS)
    assert (summary(response), response.usage, response.background) == (summary(plain), plain.usage, True)
    with scripted.openai.responses.stream(response_id=response.id) as again:
        assert summary(again.get_final_response()) == ("completed", REPLIES[reply])


@pytest.mark.parametrize(
    "fields", [{"max_output_tokens": 20}, {"extra_body": {"stop": "it. <"}}, {"max_output_tokens": 200}], ids=str
)
def test_an_answer_is_cut_as_one_in_the_foreground_is(scripted, fields):
    scripted.script = steps(scripted, EVERYTHING, 9)
    last = list(create(scripted, tools=TOOLS, background=True, stream=True, **fields))[-1]
    plain, events = rebuilt(scripted.openai, model="scripted", input="Hi", tools=TOOLS, **fields)
    assert (last.type, summary(last.response), last.response.usage) == (events[-1].type, summary(plain), plain.usage)
    assert last.response.incomplete_details == plain.incomplete_details


def test_any_router_streams_from_any_cursor(pair):
    first, second = pair
    first.script = steps(first, EVERYTHING, 9)
    whole = send(first.url, PATH, {"input": "Hi", "tools": TOOLS, "background": True, "stream": True}).events
    id, kinds = json.loads(whole[0])["response"]["id"], [json.loads(event)["type"] for event in whole]
    assert kinds[:3] == ["response.created", "response.queued", "response.in_progress"]
    edges = [at for at in range(len(whole)) if at < 2 or len(set(kinds[at - 1 : at + 2])) > 1]
    for after in (-1, *edges, len(whole) + 5):
        assert send(second.url, f"{PATH}/{id}?stream=true&starting_after={after}").events == whole[after + 1 :]


def test_it_is_polled_and_continued_on_any_router(pair, gate):
    (first, second), begin = pair, threading.Event()
    first.script, second.script = [begin, "One", gate, " two"], ["Three"]
    id, responses = create(first, "Count", background=True).id, second.openai.responses
    assert responses.retrieve(id).status == "queued"
    begin.set()
    wait_for(lambda: responses.retrieve(id).status == "in_progress", interval=0.01)
    assert [item.content[0].text for item in responses.input_items.list(id)] == ["Count"]
    with pytest.raises(openai.BadRequestError, match="has not ended"):
        create(second, previous_response_id=id)
    with resumed(first, id) as events:  # hanging up cancels nothing
        until_text(events, "One")
    gate.set()
    assert summary(ended(second, id)) == ("completed", [message("One two")])
    create(second, "More", previous_response_id=id)
    assert "Count" in second.prompt and "One two" in second.prompt


@pytest.mark.parametrize("done", ["<think>Hm, 世", '"text": "aaa', "a" * 205], ids=["reasoning", "held", "streamed"])
def test_another_router_goes_on_inside_any_item(pair, gate, done):
    first, second = pair
    counts = [each.counts["taken_over"] for each in pair]
    first.script = steps(first, EVERYTHING, 1000)
    expected = list(create(first, tools=TOOLS, background=True, stream=True))
    (tokens,) = first.script
    split = next(at for at in range(len(tokens)) if first.model.decode(tokens[: at + 1]).endswith(done))
    first.script, second.script = [tokens[:split], gate, "never sent"], [tokens[split:]]
    id = create(first, tools=TOOLS, background=True).id
    wait_for(lambda: second.openai.responses.retrieve(id).status == "in_progress", interval=0.01)
    with frozen(first):
        second.healthy = True
        events = list(resumed(second, id))
    gate.set()
    assert cuts(events) == cuts(expected) and summary(events[-1].response) == summary(expected[-1].response)
    taken, begun = second.history[-1], first.history[-1]
    assert (taken.prompt, taken.params, taken.output) == (begun.prompt, begun.params, tokens[:split])
    assert list(resumed(first, id)) == events
    assert (first.counts["taken_over"], second.counts["taken_over"]) == (counts[0], counts[1] + 1)


def test_where_the_text_would_differ_what_was_sent_stays_and_a_woken_owner_adds_nothing(pair, gate):
    first, second = pair
    first.script, second.script = ["One", gate, " or another", threading.Event()], [" two"]
    with create(first, background=True, stream=True) as events:
        before = until_text(events, "One")
        id = before[0].response.id
        with frozen(first):
            gate.set()
            second.healthy = True
            after = list(resumed(second, id, before[-1].sequence_number))
        assert list(events) == after
    assert summary(after[-1].response) == ("completed", [message("One two")])
    assert "".join(event.delta for event in after if event.type.endswith(".delta")) == " two"
    wait_for(lambda: not first.stream.unfinished, "the woken router to cancel its job", interval=0.01)
    first.script[-1].set()


@pytest.mark.parametrize("where", ["here", "elsewhere", "owner frozen"])
def test_any_router_cancels_it(pair, gate, where):
    first, second = pair
    first.script, asked = ["One", gate, " two"], first if where == "here" else second
    with create(first, background=True, stream=True) as events:
        id = until_text(events, "One")[0].response.id
        with frozen(first) if where == "owner frozen" else contextlib.nullcontext():
            cancelled = asked.openai.responses.cancel(id)
        (last,) = events
    assert summary(cancelled) == ("cancelled", [message("One", "incomplete")])
    assert (last.type, last.response) == ("response.incomplete", cancelled)
    assert second.openai.responses.cancel(id) == second.openai.responses.retrieve(id) == cancelled
    wait_for(lambda: not first.stream.unfinished, interval=0.01)


def test_another_router_finds_cancels_and_deletes_a_stream_in_the_foreground(pair, gate):
    first, second = pair
    first.script, responses = ["One", gate, " two"], second.openai.responses
    for end in (responses.cancel, responses.delete):
        with create(first, stream=True) as events:
            id = until_text(events, "One")[0].response.id
            assert responses.retrieve(id).status == "in_progress"
            with pytest.raises(openai.BadRequestError, match="background: true"):
                resumed(second, id)
            end(id)
            assert summary(list(events)[-1].response) == ("cancelled", [message("One", "incomplete")])
        assert send(second.url, f"{PATH}/{id}").status == (200 if end == responses.cancel else 404)


def test_a_stream_in_the_foreground_fails_with_its_router_but_not_with_its_lease(pair, gate):
    first, second = pair
    first.script = ["One", gate, " two"]
    with create(first, stream=True) as events:
        id = until_text(events, "One")[0].response.id
        with frozen(first):
            second.healthy = True
            assert "router_lost" in ended(second, id).error.message
        gate.set()
        assert list(events)[-1].response.output_text == second.openai.responses.retrieve(id).output_text == "One two"


def test_a_failure_of_the_workers_ends_it_for_every_router(pair):
    first, second = pair
    first.script = ["So far", DispatchError(500, "worker_crashed", "three crashes")]
    last = list(resumed(second, create(first, background=True).id))[-1]
    assert (last.type, summary(last.response)) == ("response.failed", ("failed", [message("So far", "incomplete")]))
    assert last.response.error.message == "three crashes (worker_crashed)"


def test_a_draining_router_hands_over_without_waiting_for_the_lease(router, tmp_path, gate):
    start = lambda: router(tmp_path / "store", heartbeat_timeout=1000)  # noqa: E731
    with start() as first, start() as second:
        first.script, second.script = ["One", gate, " too late"], [" two"]
        unread, events = create(first, background=True).id, create(first, background=True, stream=True)
        before = until_text(events, "One")
        wait_for(lambda: second.openai.responses.retrieve(unread).status == "in_progress", interval=0.01)
        first.loop.call_soon_threadsafe(first.stored.drain)
        assert ended(second, unread).output_text == "One two" and len(second.history) == 1
        first.loop.call_soon_threadsafe(first.loop.create_task, first.stored.stop())
        with pytest.raises(openai.APIError, match="resume on another"):
            next(events)
        assert list(resumed(second, before[0].response.id, before[-1].sequence_number))[-1].response.output_text == (
            "One two"
        )
        gate.set()


def test_the_first_routers_stream_interval_holds_everywhere(router, tmp_path):
    with router(tmp_path / "store", stream_interval=4) as first, router(tmp_path / "store") as second:
        first.script = [*steps(first, "0123456789", 3), DispatchError(500, "nan_logits", "NaN")]
        events = list(create(first, background=True, stream=True))
        assert [event.delta for event in events if hasattr(event, "delta")] == ["0", "1234", "5678", "9"]
        assert list(resumed(second, events[0].response.id)) == events


def test_responses_follow_the_key_outlive_routers_and_expire(router, store):
    with router(store, api_key="sesame") as first:
        ids = [ended(first, create(first, background=True).id).id, create(first).id]
    with router(store, api_key="other") as other, router(store, api_key="sesame", response_store_seconds=1) as same:
        for id in ids:
            assert same.openai.responses.retrieve(id).output_text == "Hello"
            with pytest.raises(openai.NotFoundError):
                other.openai.responses.retrieve(id)
        brief = f"{PATH}/{create(same, background=True).id}"
        wait_for(lambda: send(same.url, brief, headers={"x-api-key": "sesame"}).status == 404)


def test_responses_that_have_not_ended_are_never_dropped_to_make_room(router, tmp_path, gate):
    with router(tmp_path / "store", response_store_bytes=8000) as small:
        small.script = [gate, "Hello"]
        body = {"input": "x" * 100, "background": True}
        replies = [send(small.url, PATH, body) for _ in range(6)]
        assert (replies[0].status, replies[-1].status, replies[-1].json["error"]["code"]) == (200, 429, "store_full")
        assert not small.stream.unfinished
        assert send(small.url, PATH, body | {"input": "x" * 3000}).json["error"]["code"] == "store_too_small"
        small.script = ["Hello"]
        assert send(small.url, PATH, {"input": "x" * 3000}).json["store"] is False
        for reply in replies:
            assert reply.status == 429 or small.openai.responses.retrieve(reply.json["id"]).status == "queued"
        gate.set()


def test_a_cluster_with_other_weights_leaves_it_alone(router, tmp_path, gate):
    with router(tmp_path / "store") as first, router(tmp_path / "store") as second:
        first.script, first.healthy, second.healthy = [gate], False, False
        other = create(first, background=True).id
        first.fingerprint = second.fingerprint = Fingerprint({"weights": "scripted", "precision": "int4"})
        same = create(first, background=True).id
        with frozen(first):
            second.healthy = True
            assert ended(second, same).output_text == "Hello"
            assert second.openai.responses.cancel(other).status == "cancelled" and len(second.history) == 1
        gate.set()


def test_those_who_follow_one_response_share_its_plan(scripted, gate, monkeypatch):
    loads, load = [], Plan.load
    monkeypatch.setattr(Plan, "load", lambda *given: loads.append(given) or load(*given))
    scripted.script = [gate, "Hello"]
    id = create(scripted, background=True).id
    with ThreadPoolExecutor(8) as pool:
        streams = list(pool.map(lambda _: resumed(scripted, id), range(8)))
    gate.set()
    assert {list(events)[-1].response.output_text for events in streams} == {"Hello"} and len(loads) == 1


def test_a_file_that_can_only_be_read_stays_down(router, tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite, "BUSY_SECONDS", 0.05)
    with router(tmp_path / "store") as scripted, contextlib.closing(sqlite3.connect(tmp_path / "store")) as holder:
        wait_for(lambda: is_back(scripted), interval=0.01)
        holder.execute("BEGIN IMMEDIATE")
        assert_only_resumable_requests_are_refused(scripted)
        time.sleep(0.3)  # for several probes
        assert not is_back(scripted)
        holder.rollback()
        wait_for(lambda: is_back(scripted), interval=0.01)


def test_a_damaged_plan_fails_its_response_alone(router, tmp_path, gate):
    with router(tmp_path / "store") as first, router(tmp_path / "store") as second:
        first.script, first.healthy, second.healthy = [gate], False, False
        damaged, whole = (create(first, background=True).id for _ in range(2))
        with frozen(first), contextlib.closing(sqlite3.connect(tmp_path / "store")) as connection:
            with connection:
                connection.execute("UPDATE sections SET data = x'7b' WHERE id = ? AND name = 'plan'", [damaged])
            second.healthy = True
            assert "store_damaged" in ended(second, damaged).error.message
            assert ended(second, whole).output_text == "Hello"
        gate.set()


PLAN_OF_VERSION_1 = {
    "prompt": [5, 6],
    "params": {
        **{"max_tokens": 9, "temperature": 0.7, "top_k": 3, "top_p": 0.9, "min_p": 0.1, "seed": 2**63 - 1, "choice": 0},
        **{"stop_token_ids": [2], "min_tokens": 1, "logit_bias": [[7, -1.5]], "grammar": "start: /a/", "priority": -1},
        **{"presence_penalty": 0.1, "frequency_penalty": 0.2, "repetition_penalty": 1.1, "thinking": True},
        **{"logprobs": None, "prompt_logprobs": None, "draft_length": 2},
    },
    "options": {"stop": ["世"], "include_stop": True, "skip_special_tokens": False, "continues_prompt": False},
    "cache_salt": "salt",
    "head": "{}",
    "tool_names": {"files__note": ["files", "note"]},
    "form": {
        **{"reasoning": ["<think>", "</think>", False], "tool_format": "glm45", "custom": ["shell"]},
        **dict.fromkeys(("starts_in_reasoning", "bare_calls", "only_calls", "constrained"), True),
        **dict.fromkeys(("offered_only", "single_call", "channels"), True),
        "schemas": {"files__note": {"properties": {"count": {"type": "integer", "maximum": 2**70}}}},
    },
    "interval": 3,
}


def test_a_plan_keeps_its_format_and_all_of_a_form():
    """If the first fails, the store needs a new version."""
    plan = Plan.load("resp_0", json.dumps(PLAN_OF_VERSION_1).encode())
    assert json.loads(plan.dump()) == PLAN_OF_VERSION_1
    assert {each.name for each in dataclasses.fields(ReplyForm) if each.init} == PLAN_OF_VERSION_1["form"].keys()
    for tool_format, tags in zip(TOOL_FORMATS, itertools.cycle(REASONING_FORMATS.values())):
        form = Plan.load("resp_0", dataclasses.replace(plan, form=ReplyForm(tags, False, tool_format)).dump()).form
        assert form == ReplyForm(tags, False, tool_format) and form.tool_format is tool_format


@pytest.mark.parametrize(
    ("query", "status", "param"),
    [
        ("resp_0?stream=true", 404, "response_id"),
        ("%00*?stream=true", 404, "response_id"),
        ("resp_0?starting_after=3", 400, "starting_after"),
        *((f"resp_0?stream=true&starting_after={bad}", 400, "starting_after") for bad in ("-2", "x", "1.5", "9" * 30)),
    ],
)
def test_a_bad_query_is_refused(scripted, query, status, param):
    reply = send(scripted.url, f"{PATH}/{query}")
    assert (reply.status, reply.json["error"]["param"]) == (status, param)


def assert_only_resumable_requests_are_refused(scripted):
    scripted.script = ["Hello"]
    assert scripted.chat().choices[0].message.content == "Hello"
    plain = send(scripted.url, PATH, {"input": "Hi"}).json
    assert (plain["status"], plain["store"]) == ("completed", False)
    assert list(create(scripted, stream=True))[-1].response.output_text == "Hello"
    assert send(scripted.url, "/health").status == 200
    for path, body in (
        *((PATH, {"input": "Hi", "background": True, "stream": stream}) for stream in (False, True)),
        (PATH, {"input": "Hi", "previous_response_id": "resp_0"}),
        *((f"{PATH}/resp_0{tail}", None) for tail in ("", "?stream=true", "/input_items")),
        (f"{PATH}/resp_0/cancel", {}),
    ):
        reply = send(scripted.url, path, body)
        assert (reply.status, reply.json["error"]["code"]) == (503, "store_unavailable")
        assert "--response-store" in reply.json["error"]["message"] and reply.headers["retry-after"]
    assert not scripted.stream.unfinished and scripted.counts["store_errors"]


def is_back(scripted):
    return send(scripted.url, f"{PATH}/resp_0").status == 404


def test_with_a_file_that_cannot_be_made_ordinary_requests_are_served(router, tmp_path, caplog):
    (tmp_path / "folder").touch()
    with router(tmp_path / "folder" / "store") as scripted:
        assert_only_resumable_requests_are_refused(scripted)
        assert caplog.text.count(f"{tmp_path}/folder/store is unavailable") == 1
        (tmp_path / "folder").unlink()
        wait_for(lambda: is_back(scripted))


def test_with_the_kv_tiers_server_dead_ordinary_requests_are_served(router, tmp_path, caplog, gate):
    with contextlib.ExitStack() as stack:
        with redis_server(tmp_path) as dying:
            scripted = stack.enter_context(router("", response_store=None, kv_store=dying.url))
            scripted.script = ["One", gate]
            until_text(events := create(scripted, background=True, stream=True), "One")
            dying.process.kill()
        assert_only_resumable_requests_are_refused(scripted)
        assert f"127.0.0.1:{dying.port} is unavailable" in caplog.text and dying.password not in caplog.text
        with redis_server(tmp_path, port=dying.port):
            with pytest.raises(openai.APIError, match="not found"):  # the new server is empty
                next(events)
            wait_for(lambda: is_back(scripted))
            assert ended(scripted, create(scripted, background=True).id).output_text == "Hello"
        gate.set()


def test_a_frozen_server_holds_up_no_other_request_and_loses_nothing(router, tmp_path, gate, monkeypatch):
    monkeypatch.setattr(following, "KEEP_ALIVE_SECONDS", 0.2)
    with (
        redis_server(tmp_path) as server,
        router(server.url, heartbeat_timeout=1000) as scripted,
        ThreadPoolExecutor(1) as pool,
    ):
        scripted.script = ["One", gate, " two"]
        before = until_text(events := create(scripted, background=True, stream=True), "One")
        server.process.send_signal(signal.SIGSTOP)
        scripted.script = ["Hello"]
        refused = pool.submit(send, scripted.url, PATH, {"input": "Hi", "background": True})
        wait_for(lambda: len(scripted.history) == 2, interval=0.001)
        gate.set()
        assert scripted.chat().choices[0].message.content == "Hello"
        assert refused.result().status == 503
        with pytest.raises(openai.APIError, match=r"store .* is unavailable"):
            next(events)  # and not the text, which the store doesn't have
        assert_only_resumable_requests_are_refused(scripted)
        server.process.send_signal(signal.SIGCONT)
        wait_for(lambda: is_back(scripted))
        after = list(resumed(scripted, before[0].response.id, before[-1].sequence_number))
        assert "".join(event.delta for event in after if hasattr(event, "delta")) == " two"
        late = f"{PATH}/{scripted.history[1].id}"  # the server may get it on waking, and nobody is to generate it
        wait_for(lambda: send(scripted.url, late).json.get("status") in ("failed", None), timeout=30)
