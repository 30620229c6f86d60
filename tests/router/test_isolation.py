"""A heavy request holds up no other, costs no more than it must, and ends with its client."""

import asyncio
import contextlib
import json
import random
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.clusters import is_running, wait_for
from tests.support.plain_http import connect, finish, send
from tests.support.scripted import scripted_router
from twostroke.cluster.messages import Output
from twostroke.cluster.sampling import TokenLogprobs
from twostroke.cluster.settings import Settings
from twostroke.router.api import limits, response, served_model
from twostroke.router.api.chat.format import ChatFormat
from twostroke.router.api.chat.prompt import prepare_chat
from twostroke.router.api.chat.protocol import ChatRequest
from twostroke.router.api.connection import in_thread
from twostroke.router.api.errors import ApiError
from twostroke.router.api.openai.chat_completions import ChatWriter
from twostroke.router.api.response import GenerationResponse, dump_in_pieces
from twostroke.router.core.dispatcher import Stream
from twostroke.text import tokenizer_process

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HI = [{"role": "user", "content": "Hi"}]
SCORES = [TokenLogprobs(-1.5, tuple((token, -token / 7) for token in range(20)))]


@pytest.fixture
def endless(scripted, monkeypatch):
    """Tokenizing a text that starts with "!" never ends by itself. Yields those that began, and those that go on."""
    encode, begun, running = scripted.model.encode, [], set()

    def encode_or_spin(text, *arguments, **options):
        if text.startswith("!"):
            begun.append(text)
            try:
                running.add(text)
                while text in running:
                    time.sleep(0.001)
            finally:
                running.discard(text)
        return encode(text, *arguments, **options)

    monkeypatch.setattr(scripted.model, "encode", encode_or_spin)
    yield begun, running
    running.clear()


@pytest.mark.parametrize("path", [TEXT, "/tokenize"])
def test_work_for_a_client_that_has_left_is_dropped_whether_it_runs_or_waits(scripted, endless, caplog, path):
    caplog.set_level("INFO")
    begun, running = endless
    first = connect(scripted.url, path, {"prompt": "!first"})
    wait_for(lambda: running)
    for _ in range(9):
        connect(scripted.url, path, {"prompt": "!later"}).close()
    wait_for(lambda: caplog.text.count("abandoned") == 9)
    first.close()
    assert send(scripted.url, path, {"prompt": "a"}).status == 200
    assert begun == ["!first"] and not running


def test_a_template_is_interrupted(byte_level, tmp_path, caplog):
    caplog.set_level("INFO")
    loops = "{% for a in messages %}{% for b in messages %}{% for c in messages %}{% for d in messages %}"
    (tmp_path / "slow.jinja").write_text(
        loops + "{% endfor %}" * 4 + "{% for m in messages %}{{ m.content }}{% endfor %}"
    )
    with scripted_router(byte_level, chat_template=str(tmp_path / "slow.jinja")) as scripted:
        connection = connect(scripted.url, CHAT, {"messages": HI * 1000})
        wait_for(lambda: any(thread.name.startswith("bodies-65536") for thread in threading.enumerate()))
        connection.close()
        assert send(scripted.url, CHAT, {"messages": HI, "user": "a" * 35_000}).status == 200  # in the same lane


def test_an_interruption_that_is_dropped_comes_again():
    began, give_up = threading.Event(), time.monotonic() + 30

    def spin():
        began.set()
        while time.monotonic() < give_up:
            time.sleep(0.001)

    def work():
        with contextlib.suppress(BaseException):  # as a finalizer would
            spin()
        spin()

    async def interrupt():
        with ThreadPoolExecutor(1) as lane:
            job = asyncio.create_task(in_thread(lane, work))
            await asyncio.to_thread(began.wait)
            job.cancel()
            assert await in_thread(lane, time.monotonic) < give_up

    asyncio.run(interrupt())


def test_an_interruption_never_reaches_the_next_job():
    async def race(rng):
        with ThreadPoolExecutor(1) as lane:
            for _ in range(500):
                rounds = rng.randrange(3000)
                job = asyncio.create_task(in_thread(lane, lambda: [i for i in range(rounds)]))  # noqa: B023, C416
                for _ in range(rng.randrange(1, 6)):
                    await asyncio.sleep(0)
                job.cancel()
                assert await asyncio.wait_for(in_thread(lane, lambda: sum(i for i in range(100))), 60) == 4950

    asyncio.run(race(random.Random(0)))


@pytest.mark.parametrize(("heavy", "light"), [(1_400_000, 70_000), (200_000, 70_000), (60_000, 5000), (9000, 10)])
def test_a_queue_of_heavy_bodies_holds_up_no_lighter_one(scripted, endless, heavy, light):
    connections = [connect(scripted.url, TEXT, {"prompt": "!", "user": "a" * heavy}) for _ in range(10)]
    wait_for(lambda: endless[1])
    assert send(scripted.url, TEXT, {"prompt": "a", "user": "a" * light}).status == 200
    for connection in connections:
        connection.close()
    wait_for(lambda: send(scripted.url, TEXT, {"prompt": "a", "user": "a" * heavy}).status == 200)


def test_bodies_in_memory_are_capped_and_the_largest_are_refused_first(byte_level, monkeypatch):
    monkeypatch.setattr(limits, "BODIES_BYTES", 2**24)
    with scripted_router(byte_level, max_body_bytes=2**20) as scripted:

        def status(size):
            return send(scripted.url, TEXT, {"prompt": "a", "user": "a" * size}).status

        with contextlib.ExitStack() as stalled:
            for _ in range(20):
                if status(10**6) == 429:
                    break
                stalled.callback(connect(scripted.url, TEXT, b" " * 10**6, {"Content-Length": str(2**20)}).close)
            else:
                pytest.fail("20 MB of bodies were taken")
            assert status(100_000) == 200
        wait_for(lambda: status(10**6) == 200)


def test_a_huge_text_is_tokenized_in_a_process_that_ends_with_its_client(scripted, monkeypatch):
    def children():
        return [child for child in psutil.Process().children() if is_running(child) and stuck in child.cmdline()]

    stuck = "import sys, time; sys.stdin.buffer.read(); time.sleep(300)"
    monkeypatch.setattr(tokenizer_process, "_CHILD", stuck)
    with contextlib.closing(connect(scripted.url, "/tokenize", {"prompt": "<|endoftext|>" * 100_000})):
        [child] = wait_for(children)
    wait_for(lambda: not is_running(child))


@pytest.mark.parametrize("kind", ["byte_level", "sentencepiece"])
def test_that_process_gives_the_same_tokens(request, monkeypatch, kind):
    model = served_model.ServedModel(Settings(model=str(request.getfixturevalue(kind))))
    text = " It rains.\0 天気🦜 <|im_end|></s>\n\n" * 50
    expected = [model.tokenizer.encode(text, add_special_tokens=special).ids for special in (False, True)]
    monkeypatch.setattr(served_model, "_IN_THREAD_BYTES", 0)
    assert [model.encode(text, "prompt", special) for special in (False, True)] == expected


def test_a_token_that_the_model_lacks_is_refused_in_a_prompt(scripted, monkeypatch):
    monkeypatch.setattr(scripted.model, "vocab_size", scripted.model.tokenizer.token_to_id("OW!"))
    with pytest.raises(ApiError, match="outside the vocabulary"):
        scripted.model.encode("OW!", "prompt", False)
    assert send(scripted.url, "/tokenize", {"prompt": "OW!"}).json["count"] == 1


def chat_writer(model, **fields):
    body = ChatRequest.model_validate({"messages": HI} | fields)
    return ChatWriter(model, prepare_chat(ChatFormat(model), body, "id", None))


def steps(writer, count, **fields):
    for position in range(count):
        for sequence in writer.sequences:
            yield Output(sequence.id, 0, position, [9], "length" if position == count - 1 else None, **fields)


def respond(writer, outputs):
    """The bodies sent for outputs that have all piled up, each with the turn of the event loop that sent it."""
    stream, sent, turns = Stream([sequence.id for sequence in writer.sequences], id, id), [], [0]
    for output in outputs:
        stream.put(output)

    def count_turns():
        turns[0] += 1
        asyncio.get_running_loop().call_soon(count_turns)

    async def take(message):
        sent.extend([(turns[0], message["body"])] if "body" in message else [])

    async def run():
        if writer.streamed:
            count_turns()
        await GenerationResponse(writer, stream, {})({"path": CHAT}, asyncio.Event().wait, take)

    asyncio.run(run())
    return sent


def test_events_that_have_piled_up_are_formatted_in_slices(scripted):
    writer = chat_writer(scripted.model, n=128, logprobs=True, top_logprobs=20, stream=True)
    sent = respond(writer, steps(writer, 10, logprobs=SCORES))
    assert len({turn for turn, _ in sent}) == len(sent) and max(len(body) for _, body in sent) < 70_000
    assert b"".join(body for _, body in sent).count(b"top_logprobs") == 1280


def test_a_stream_whose_outputs_make_no_events_gets_keep_alives(scripted, monkeypatch):
    monkeypatch.setattr(response, "KEEP_ALIVE_SECONDS", 0)
    writer = chat_writer(scripted.model, stream=True)
    assert b": keep-alive\n\n" in [body for _, body in respond(writer, steps(writer, 2000))]


@pytest.mark.parametrize(("n", "length"), [(128, 30), (1, 4000)])
def test_a_large_body_is_made_and_sent_in_slices(scripted, n, length):
    writer = chat_writer(scripted.model, n=n, logprobs=True, top_logprobs=20)
    slices = [body for _, body in respond(writer, steps(writer, length, logprobs=SCORES, text="a"))]
    assert len(slices) > 3 and max(map(len, slices)) < 1_500_000
    choices = json.loads(b"".join(slices))["choices"]
    assert [(c["message"]["content"], len(c["logprobs"]["content"])) for c in choices] == [("a" * length, length)] * n


def test_an_unstreamed_answer_takes_little_memory_for_each_token(scripted):
    writer = chat_writer(scripted.model, n=8)
    tracemalloc.start()
    for output in steps(writer, 2000, text="a"):
        writer.advance(output)
    size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert size < 32 * 8 * 2000


def test_a_large_body_reaches_a_real_client(scripted):
    connection = connect(scripted.url, TEXT, {"prompt": [0] * 4000, "n": 64, "echo": True, "max_tokens": 1})
    texts = [choice["text"] for choice in finish(connection).json["choices"]]
    assert len(texts) == 64 and all(text.startswith("<|endoftext|>" * 4000) for text in texts)


@pytest.mark.parametrize("value", [{}, [], "天", {"a": {}, '"': [[], {"b": None}], "c": {"d": list(range(513))}}])
def test_pieces_join_to_the_json(value):
    assert "".join(dump_in_pieces(value)) == json.dumps(value, separators=(",", ":"))


def test_cached_tokens_count_once_and_are_at_most_the_prompt(scripted):
    writer = chat_writer(scripted.model, n=2)
    first, second = (sequence.id for sequence in writer.sequences)
    for name, attempt, position in ((second, 0, 0), (first, 0, 0), (first, 1, 1)):
        writer.advance(Output(name, attempt, position, [9], cached_tokens=16))
    assert writer.cached_tokens == 16 < writer.prompt_tokens
    writer = chat_writer(scripted.model)
    writer.advance(Output("id", 0, 0, [9], cached_tokens=4096))
    assert writer.cached_tokens == writer.prompt_tokens


def test_no_piece_of_a_body_holds_several_large_choices():
    body = {"choices": [{"index": index, "token_ids": list(range(5000))} for index in range(20)], "usage": {}}
    pieces = list(dump_in_pieces(body))
    assert json.loads("".join(pieces)) == body and max(map(len, pieces)) < 2000
