"""The dispatcher on its real socket, with the test in the place of a decode worker and a detokenizer."""

import asyncio
import contextlib
import tracemalloc

import pytest
import zmq
from prometheus_client.parser import text_string_to_metric_families

from twostroke.cluster import messages as m
from twostroke.cluster import wire
from twostroke.cluster.network import Network
from twostroke.cluster.sampling import SamplingParams, TokenLogprobs
from twostroke.cluster.settings import Settings
from twostroke.cluster.wire import send
from twostroke.router.core import dispatcher as dispatching
from twostroke.router.core.sequence import DispatchError, SequenceRequest


class Peer:
    def __init__(self, address, role, name=None, protocol=m.PROTOCOL, required=None, advisory=None, slots=0):
        self.network = Network(Settings())
        self.socket = self.network.socket(zmq.DEALER)
        self.socket.routing_id = (name or role).encode()
        self.network.connect(self.socket, address)
        self.unread = []
        fingerprint = m.Fingerprint(required or {}, advisory or {})
        self.say(m.Join(protocol, role, name or role, 1, "host", fingerprint, (name or role,), 4096, slots=slots))

    def say(self, *messages):
        send(self.socket, messages)

    async def hear(self, kind):
        def heard():
            self.unread += self.network.receive(self.socket)
            return next((message for message in self.unread if isinstance(message, kind)), None)

        self.unread.remove(message := await until(heard))
        return message


async def until(condition):
    async with asyncio.timeout(60):
        while not (value := condition()):
            await asyncio.sleep(0.002)
    return value


@pytest.fixture
def serving(tiny_model):
    @contextlib.asynccontextmanager
    async def start(slots=0, **settings):
        settings = Settings(model=str(tiny_model), router="tcp://127.0.0.1:0", heartbeat_timeout=120, **settings)
        dispatcher = dispatching.Dispatcher(settings, "tiny")
        await dispatcher.start()
        assert not dispatcher.healthy
        decode, detokenizer = (Peer(dispatcher.address, role, slots=slots) for role in ("decode", "detokenizer"))
        await until(lambda: dispatcher.healthy)
        yield dispatcher, decode, detokenizer
        await dispatcher.stop()

    return start


def in_loop(test):
    def run(serving, monkeypatch, caplog):
        available = {"serving": serving, "monkeypatch": monkeypatch, "caplog": caplog}
        asyncio.run(test(*(available[name] for name in test.__code__.co_varnames[: test.__code__.co_argcount])))

    return run


def ask(name, **options):
    return SequenceRequest(name, [5, 6, 7], SamplingParams(max_tokens=2000), m.TextOptions(**options))


def sample(dispatcher, name, **labels):
    families = text_string_to_metric_families(dispatcher.metrics().decode())
    (found,) = [s for f in families for s in f.samples if s.name == name and labels.items() <= s.labels.items()]
    assert found.labels["model_name"] == "tiny"
    return found.value


@in_loop
async def test_a_full_queue_refuses_until_a_request_starts(serving):
    async with serving(max_queue=3) as (dispatcher, _, detokenizer):
        first = dispatcher.submit([ask("a"), ask("b")])
        with pytest.raises(DispatchError) as refusal:
            dispatcher.submit([ask("c"), ask("d")])
        assert (refusal.value.status, refusal.value.retry_after) == (429, 1)
        assert sample(dispatcher, "vllm:num_requests_waiting") == dispatcher.cluster()["requests"] == 2
        detokenizer.say(m.Output("a", 0, 0, [9], text="x"))
        await first.read()
        dispatcher.submit([ask("c"), ask("d")])
        assert sample(dispatcher, "vllm:num_requests_running") == 1


@in_loop
async def test_a_client_that_stops_reading_gives_up_its_pages_and_loses_no_text(serving):
    async with serving() as (dispatcher, decode, detokenizer):
        stream = dispatcher.submit([ask("r")])
        await decode.hear(m.Admit)
        detokenizer.say(*(m.Output("r", 0, position, [position], text="x") for position in range(3000)))
        assert await decode.hear(m.Cancel) == m.Cancel("r", 0)
        kept = []
        while stream.backlog:
            kept += (text.tokens[0] for text in await stream.read())
        assert kept == list(range(len(kept))) and 1000 < len(kept) < 3000
        job = (await decode.hear(m.Admit)).job
        assert (job.attempt, job.output) == (1, kept)


@in_loop
async def test_unread_output_is_capped_in_bytes_for_a_client_however_many_its_sequences(serving):
    async with serving() as (dispatcher, decode, detokenizer):
        names = [str(index) for index in range(128)]
        stream = dispatcher.submit([ask(name) for name in names])
        scores = [TokenLogprobs(-1.5, tuple((1000 + token, -token / 7) for token in range(20)))]
        for position in range(60):
            detokenizer.say(*(m.Output(name, 0, position, [9], logprobs=scores) for name in names))
        assert {(await decode.hear(m.Cancel)).request for _ in names} == set(names)
        frame = wire.encode(stream.backlog)
        tracemalloc.start()
        copy, (size, _) = wire.decode(frame), tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert dispatching.MOST_UNREAD_BYTES / 2 < size < dispatching.MOST_UNREAD_BYTES
        assert len(await stream.read()) < len(copy) / 50


@in_loop
async def test_a_client_that_reads_nothing_is_cut_off_after_its_text(serving, monkeypatch):
    monkeypatch.setattr(dispatching, "MOST_PAUSED_SECONDS", 0)
    async with serving() as (dispatcher, _, detokenizer):
        stream = dispatcher.submit([ask("r")])
        detokenizer.say(m.Output("r", 0, 0, [9], text="x" * 2**20))
        await until(lambda: not dispatcher.cluster()["requests"])
        assert len(await stream.read()) == 1
        with pytest.raises(DispatchError, match="read nothing"):
            await stream.read()


async def admitted(dispatcher, decode):
    """The jobs that the decode worker has been sent since the last call."""
    dispatcher.send("decode", m.Dismissed())
    await decode.hear(m.Dismissed)
    jobs, decode.unread = [message.job for message in decode.unread if isinstance(message, m.Admit)], []
    return jobs


@in_loop
async def test_one_client_leaves_slots_for_the_others(serving):
    async with serving(slots=8) as (dispatcher, decode, detokenizer):
        stream = dispatcher.submit([ask(name) for name in "abcdefghij"])
        dispatcher.submit([ask("newcomer")])
        *own, newcomer = await admitted(dispatcher, decode)
        assert [job.request for job in own] == list("abcdef")
        assert dispatcher.cluster()["waiting"] == sample(dispatcher, "vllm:num_requests_waiting") == 11
        detokenizer.say(m.Output("c", 0, 0, [9], "stop"))
        await stream.read()
        [later] = await admitted(dispatcher, decode)
        assert later.request == "g" and later.arrival > newcomer.arrival
        stream.close()
        assert not await admitted(dispatcher, decode)
        assert dispatcher.cluster()["requests"] == dispatcher.cluster()["waiting"] == 1


@in_loop
async def test_long_prompts_open_in_turn_and_each_travels_once_with_all_its_choices(serving, monkeypatch):
    monkeypatch.setattr(dispatching, "MOST_OPEN_PROMPT_TOKENS", 2500)
    async with serving() as (dispatcher, decode, detokenizer):
        prompts = {"a": [5] * 3000, "b": [6] * 1000, "c": [7] * 1000, "d": [8] * 1000}
        stream = dispatcher.submit(
            [
                SequenceRequest(f"{name}{n}", prompts[name], SamplingParams(), parent=name)
                for name in prompts
                for n in "01"
            ]
        )
        for expected in (["a0", "a1"], ["b0", "b1", "c0", "c1"], ["d0", "d1"]):
            jobs = await admitted(dispatcher, decode)
            assert [(job.request, job.prompt) for job in jobs] == [(name, prompts[name[0]]) for name in expected]
            assert jobs[0].prompt is jobs[1].prompt
            detokenizer.say(*(m.Output(name, 0, 0, [9], "stop") for name in expected))
            assert len(await stream.read()) == len(expected)
        assert stream.done


@in_loop
async def test_only_a_prompt_that_cannot_fit_the_pool_is_refused(serving):
    async with serving() as (dispatcher, _, _):
        dispatcher.submit([SequenceRequest("fits", [5] * 4095, SamplingParams(max_tokens=32_000))])
        with pytest.raises(DispatchError, match="4096 tokens can never fit"):
            dispatcher.submit([SequenceRequest("long", [5] * 4096, SamplingParams(max_tokens=1))])


@in_loop
async def test_a_waiting_stream_is_woken_for_keep_alives(serving, monkeypatch):
    monkeypatch.setattr(dispatching, "KEEP_ALIVE_SECONDS", 0.5)
    async with serving() as (dispatcher, _, _):
        stream = dispatcher.submit([ask("r")])
        assert await asyncio.wait_for(stream.read(), 60) == [] and not stream.done


@in_loop
async def test_one_failed_choice_ends_its_siblings_after_their_text(serving):
    async with serving() as (dispatcher, decode, detokenizer):
        stream = dispatcher.submit([ask("a"), ask("b")])
        detokenizer.say(m.Output("a", 0, 0, [9], text="x"))
        await until(lambda: stream.backlog)
        decode.say(m.Failed("b", 0, "bad grammar"))
        assert {(await decode.hear(m.Cancel)).request for _ in "ab"} == {"a", "b"}
        assert [text.text for text in await stream.read()] == ["x"]
        with pytest.raises(DispatchError, match="bad grammar"):
            await stream.read()


@in_loop
async def test_a_parameter_that_cannot_cross_the_wire_is_refused_alone(serving):
    async with serving() as (dispatcher, decode, _):
        dispatcher.submit([ask("good")])
        for bad in (ask("bad", stop=("\ud800",)), SequenceRequest("bad", [5], SamplingParams(top_k=2**70))):
            with pytest.raises(DispatchError) as refusal:
                dispatcher.submit([bad])
            assert refusal.value.status == 400
        assert (await decode.hear(m.Admit)).job.request == "good"


@in_loop
async def test_a_drain_refuses_new_requests_and_ends_those_that_outlast_it(serving):
    async with serving(drain_timeout=0.1) as (dispatcher, _, _):
        stream = dispatcher.submit([ask("old")])
        dispatcher.drain()
        assert not dispatcher.healthy
        with pytest.raises(DispatchError, match="shutting down"):
            dispatcher.submit([ask("new")])
        await dispatcher.drained()
        with pytest.raises(DispatchError, match="shut down"):
            await stream.read()


@in_loop
async def test_a_closed_connection_is_noticed_without_waiting_for_silence(serving):
    async with serving() as (dispatcher, decode, _):
        dispatcher.submit([ask("r")])
        await decode.hear(m.Admit)
        dispatcher._timer.cancel()  # no more pings
        spare = Peer(dispatcher.address, "decode", "spare")
        decode.socket.close()
        assert (await spare.hear(m.Admit)).job.attempt == 1


@in_loop
async def test_a_mismatch_is_refused_or_warned_of_by_name(serving, caplog):
    async with serving() as (dispatcher, _, _):
        first = Peer(dispatcher.address, "prefill", "first", required={"page size": "16"}, advisory={"isa": "avx2"})
        await first.hear(m.Ping)
        refusal = await Peer(dispatcher.address, "decode", "b", required={"page size": "32"}).hear(m.Refused)
        assert refusal.reason == "its page size is 32, but that of first is 16"
        refusal = await Peer(dispatcher.address, "decode", "c", protocol=0).hear(m.Refused)
        assert "protocol is 0" in refusal.reason
        await Peer(dispatcher.address, "decode", "d", advisory={"isa": "neon"}).hear(m.Ping)
        assert "its isa is neon, but that of first is avx2" in caplog.text


@in_loop
async def test_counters_outlive_their_workers(serving):
    async with serving() as (dispatcher, decode, _):
        for drafts in (4, 10, 10):
            decode.say(m.Stats({"drafts": drafts}, {"pages_used": 1, "pages_total": 4}, [drafts, 1]))
        await until(lambda: sample(dispatcher, "vllm:spec_decode_num_drafts_total") == 10)
        assert sample(dispatcher, "vllm:kv_cache_usage_perc") == 0.25
        decode.socket.close()
        successor = Peer(dispatcher.address, "decode", "successor")
        successor.say(m.Stats({"drafts": 3}, {}, [2]))
        await until(lambda: sample(dispatcher, "vllm:spec_decode_num_drafts_total") == 13)
        assert sample(dispatcher, "vllm:spec_decode_num_accepted_tokens_per_pos_total", position="0") == 12


@in_loop
async def test_a_reset_succeeds_only_if_every_worker_confirms_it(serving, monkeypatch):
    async with serving() as (dispatcher, decode, _):
        for success in (True, False):
            resetting = asyncio.create_task(dispatcher.reset_prefix_cache(external=success))
            order = await decode.hear(m.ResetCache)
            assert order.tiers == success and not resetting.done()
            decode.say(m.CacheReset(order.serial - 1, not success), m.CacheReset(order.serial, success))
            assert await resetting is success
        monkeypatch.setattr(dispatching, "RESET_SECONDS", 0.05)
        assert not await dispatcher.reset_prefix_cache()
        decode.socket.close()
        await until(lambda: not dispatcher.healthy)
        assert await dispatcher.reset_prefix_cache() and not await dispatcher.reset_prefix_cache(external=True)
