"""Properties of the state machines: no token twice, none missing, no page leaked."""

from dataclasses import replace

import pytest
from prometheus_client.parser import text_string_to_metric_families
from tokenizers import Tokenizer

from tests.support.fake_runner import MODELS
from tests.support.simulated_cluster import POISON, World, expected_output
from twostroke.cluster import messages as m
from twostroke.cluster.sampling import SamplingParams
from twostroke.router.core.coordinator import MOST_LOSSES
from twostroke.router.core.sequence import SequenceRequest
from twostroke.text.detokenizer import TokenBytes


@pytest.fixture(scope="module")
def vocabulary(tiny_model):
    return TokenBytes.load(tiny_model)


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return Tokenizer.from_file(str(tiny_model / "tokenizer.json"))


def request(name, prompt_length=40, max_tokens=60, first=5, stop=()):
    prompt = [first, *(3 + (len(name) + index * ord(name[-1])) % 250 for index in range(prompt_length - 1))]
    params = SamplingParams(max_tokens=max_tokens, seed=sum(name.encode()))
    return SequenceRequest(name, prompt, params, m.TextOptions(stop=stop, continues_prompt=False))


def assert_answered(world, requests):
    assert not world.errors
    for asked in requests:
        assert world.output(asked.id) == expected_output(asked.prompt, asked.params)


def assert_nothing_left(world):
    world.loss = world.delay = world.repeat = 0
    world.run(15)
    assert not world.coordinator.journal and not world.coordinator.queued
    assert all(not member.requests for member in world.coordinator.membership.members.values())
    for node in world.nodes.values():
        assert node.work.held() == [] and not any(pool.used for pool in node.engine.cache.pools), node.name
    assert not any(node.work._unclaimed or node.work._unclaimed_before for node in world.of_role("detokenizer"))


def random_mishap(world, abandoned, coordinator=None):
    coordinator = coordinator or world.coordinator
    rng, journal = world.rng, coordinator.journal
    entries = [entry for router in world.routers.values() for entry in router.coordinator.journal.values()]
    if not world.nodes:
        return
    node = rng.choice(list(world.nodes.values()))
    victim = rng.choice(list(journal)) if journal else None
    match rng.randrange(6):
        case 0 if all(entry.crashes == 0 for entry in entries):
            world.kill(node.name)
        case 1:
            node.frozen_until = world.now + rng.uniform(1, 9)
        case 2:
            node.leaving = True
        case 3 if victim:
            abandoned.add(victim)
            coordinator.close(victim)
        case 4 if victim:
            coordinator.pause(victim)
            world.later(rng.uniform(0, 3), lambda: coordinator.resume(victim, world.now))


@pytest.mark.parametrize("seed", range(60))
def test_lost_late_and_repeated_messages_change_no_text(vocabulary, tokenizer, seed):
    world = World(vocabulary, seed, prefill=seed % 3, detokenizer=1 + seed % 2, pages=(14, 1000)[seed % 4 > 1])
    rng, requests, abandoned = world.rng, [], set()
    world.loss, world.delay, world.repeat = (rng.choice([0, 0.01, 0.04]) for _ in range(3))
    for index in range(14):
        requests.append(
            request(
                f"r{index}", rng.choice([1, 16, 33, 120]), rng.choice([1, 2, 30, 70]), stop=("e", "zq")[index % 3 :]
            )
        )
        world.open(requests[-1])
        world.run(rng.uniform(0, 0.5))
        random_mishap(world, abandoned)
    world.run_until_done()

    assert not world.errors
    for asked in requests:
        expected, texts = expected_output(asked.prompt, asked.params), world.texts.get(asked.id, [])
        output = world.output(asked.id)
        assert output == expected[: len(output)]
        if asked.id not in abandoned:
            whole = tokenizer.decode(expected)
            cut = min((whole.find(stop) for stop in asked.options.stop if stop in whole), default=None)
            assert "".join(text.text for text in texts) == whole[:cut]
            assert [text.finish for text in texts] == [None] * (len(texts) - 1) + ["length" if cut is None else "stop"]
            assert cut is not None or output == expected
    assert_nothing_left(world)


@pytest.mark.parametrize(
    "kind", [m.Open, m.Admit, m.Reserved, m.Prefill, m.Started, m.Decoding, m.Output, "text", m.Cancel]
)
@pytest.mark.parametrize("max_tokens", [1, 20])
def test_the_loss_of_any_one_message_is_made_good(vocabulary, kind, max_tokens):
    world = World(vocabulary)
    post, lost = world.post, []

    def lossy(receiver, message, **options):
        is_text = isinstance(message, m.Output) and bool(message.text)
        if not lost and (is_text if kind == "text" else isinstance(message, kind)):
            lost.append(message)
        else:
            post(receiver, message, **options)

    world.post = lossy
    world.open(asked := request("r", max_tokens=max_tokens))
    world.run_until_done(most=6)
    assert lost or (kind is m.Decoding and max_tokens == 1)
    assert_answered(world, [asked])
    assert_nothing_left(world)


def choices(parent, count, prompt_length=130):
    first = request(parent, prompt_length)
    return [
        replace(first, id=f"{parent}-{index}", params=replace(first.params, seed=index), parent=parent)
        for index in range(count)
    ]


def test_the_choices_of_a_prompt_go_to_one_decode_worker_and_one_of_them_to_prefill(vocabulary):
    world, requests = World(vocabulary), choices("a", 6) + choices("b", 6)
    for asked in requests:
        world.open(asked)
    world.run_until_done()
    assert_answered(world, requests)
    homes = {(message.job.parent, member) for member, message in world.sent if isinstance(message, m.Admit)}
    assert len(homes) == len({member for _, member in homes}) == 2
    assert [message.job.request for _, message in world.sent if isinstance(message, m.Prefill)] == ["a-0", "b-0"]


@pytest.mark.parametrize("mishap", [None, "a prefill worker dies", "the first ends at once"])
def test_a_decode_worker_computes_only_the_last_page_of_each_choice(vocabulary, mishap):
    world, requests = World(vocabulary, decode=1), choices("a", 4, prompt_length=1000)
    if mishap == "the first ends at once":
        requests[0] = replace(requests[0], params=replace(requests[0].params, max_tokens=1))
    for asked in requests:
        world.open(asked)
    (decode,) = world.of_role("decode")
    world.run(0.3)
    if mishap == "a prefill worker dies":
        world.kill(world.coordinator.journal["a-0"].prefill.id)
    world.run_until_done()
    assert_answered(world, requests)
    assert decode.engine.counters.prompt_tokens_computed <= 4 * 16


def test_the_choices_of_a_short_prompt_use_every_decode_worker(vocabulary):
    world, requests = World(vocabulary, decode=4), choices("a", 8, prompt_length=10)
    for asked in requests:
        world.open(asked)
    assert [len(member.requests) for member in world.coordinator.membership.ready("decode")] == [2] * 4
    world.run_until_done()
    assert_answered(world, requests)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("seed", range(8))
def test_choices_outlive_any_mishap_with_every_kind_of_cache(vocabulary, model, seed):
    world, requests, abandoned = World(vocabulary, seed, pages=(20, 1000)[seed % 2], model=model), [], set()
    world.loss, world.delay, world.repeat = (world.rng.choice([0, 0.02]) for _ in range(3))
    for parent in "abcd":
        for asked in choices(parent, 4):
            requests.append(asked)
            world.open(asked)
        world.run(world.rng.uniform(0, 0.6))
        random_mishap(world, abandoned)
    world.run_until_done()
    assert_answered(world, [asked for asked in requests if asked.id not in abandoned])
    assert_nothing_left(world)
    assert not world.coordinator._placement._choices


def test_a_calm_cluster_admits_nothing_twice(vocabulary):
    world = World(vocabulary)
    requests = [request(f"r{index}", 50 + 200 * index, 300) for index in range(8)]
    for asked in requests:
        world.open(asked)
        world.run(0.35)
    world.run_until_done()
    assert_answered(world, requests)
    assert world.restarts() == 0


@pytest.mark.parametrize("role", ["prefill", "decode", "detokenizer"])
def test_a_worker_in_a_long_step_is_not_taken_for_dead(vocabulary, role):
    world = World(vocabulary, prefill=1, decode=1)
    world.open(asked := request("r", 300))
    world.run(0.2)
    (busy,) = world.of_role(role)
    busy.turn, turn = lambda: None, busy.turn  # its heartbeat goes on
    world.run(60)
    busy.turn = turn
    world.run_until_done()
    assert_answered(world, [asked])
    assert world.restarts() == 0


@pytest.mark.parametrize("prefill", [0, 1])
def test_a_request_that_crashes_workers_fails_alone(vocabulary, prefill):
    world = World(vocabulary, prefill=prefill, decode=1)
    bystanders = [request(f"r{index}", 200) for index in range(6)]
    for asked in [*bystanders[:3], request("poison", first=POISON), *bystanders[3:]]:
        world.open(asked)
    world.run_until_done()
    assert world.errors.pop("poison").code == "worker_crashed"
    assert_answered(world, bystanders)
    assert_nothing_left(world)


@pytest.mark.parametrize("role", ["prefill", "decode", "detokenizer"])
def test_a_request_that_crashes_whoever_takes_it_ends(vocabulary, role):
    world, killed = World(vocabulary, prefill=1, decode=1), []
    send = world.send

    def deadly(member, message, router):
        if isinstance(message, m.Admit | m.Prefill | m.Open) and member.startswith(role) and member in world.nodes:
            killed.append(member)
            world.kill(member)
        send(member, message, router)

    world.send = deadly
    world.open(asked := request("r"))
    world.run_until_done()
    if role == "prefill":
        assert_answered(world, [asked])
    else:
        assert world.errors["r"].status == 500 and len(killed) <= MOST_LOSSES + 1


@pytest.mark.parametrize("prefill", [0, 1, 4])
@pytest.mark.parametrize("workers", [3, 4, 8])
@pytest.mark.parametrize("seed", range(10))
def test_the_death_of_a_whole_host_counts_as_one_crash_at_most(vocabulary, seed, workers, prefill):
    world = World(vocabulary, seed, prefill=prefill, decode=workers, detokenizer=3)
    world.open(asked := request("r", max_tokens=200))
    world.run(0.6)
    host = list(world.nodes)
    world.rng.shuffle(host)
    world.nodes.clear()
    world.run(0.3)
    (entry,) = world.coordinator.journal.values()
    for name in host:
        world.coordinator.lose(name, world.now, crashed=True)
    assert entry.crashes <= 1 and not entry.losses and not world.errors
    for role in ("decode", "detokenizer"):
        world.start(role)
    world.run_until_done()
    assert_answered(world, [asked])


@pytest.mark.parametrize("role", ["prefill", "detokenizer"])
def test_dead_members_beside_a_live_decode_worker_count_for_nothing(vocabulary, role):
    world = World(vocabulary, prefill=5, decode=1, detokenizer=5)
    dead = [world.nodes.pop(node.name) for node in world.of_role(role)]
    world.run(0.1)
    world.open(asked := request("r"))
    (entry,) = world.coordinator.journal.values()
    for _ in dead:
        world.run(0.2)
        world.coordinator.lose(getattr(entry, role).id, world.now, crashed=True)
    assert entry.crashes == 0 and not world.errors
    world.start(role)
    world.run_until_done()
    assert_answered(world, [asked])


@pytest.mark.parametrize("prefill", [0, 1])
def test_a_request_waits_until_it_has_pages_and_no_longer(vocabulary, prefill):
    world = World(vocabulary, prefill=prefill, decode=1, pages=60)
    world.open(request("first", 700, max_tokens=40))
    world.open(request("second", 700, max_tokens=2, first=6))
    first, second = world.coordinator.journal.values()
    world.run(0.2)
    assert not world.texts and world.coordinator.queued == {second}
    world.run_until_done()
    assert first.scheduled_at - first.arrived_at < 0.2
    assert second.scheduled_at == pytest.approx(first.last_token_at, abs=0.15)
    families = text_string_to_metric_families(world.metrics.render({}, 0, 0).decode())
    samples = {sample.name: sample.value for family in families for sample in family.samples}
    assert samples["vllm:request_queue_time_seconds_sum"] == pytest.approx(
        first.last_token_at - first.arrived_at, abs=0.3
    )


def test_requests_that_wait_for_a_worker_are_placed_by_priority(vocabulary):
    world = World(vocabulary, decode=0)
    for name, priority in (("a", 1), ("b", -1), ("c", 0)):
        world.open(replace(asked := request(name), params=replace(asked.params, priority=priority)))
    world.start("decode")
    world.run_until_done()
    assert [message.job.request for _, message in world.sent if isinstance(message, m.Admit)] == ["b", "c", "a"]


@pytest.mark.parametrize("role", ["decode", "detokenizer"])
def test_requests_wait_for_a_missing_role_and_then_get_a_503(vocabulary, role):
    world = World(vocabulary, decode=1, worker_wait=20)
    world.replace = False
    world.open(request("early", max_tokens=500))
    world.run(1)
    world.kill(world.of_role(role)[0].name)
    world.run(15)
    world.open(late := request("late"))
    assert world.coordinator.missing_role == role and not world.errors
    world.run(7)
    error = world.errors.pop("early")
    assert error.status == 503 and role in error.message
    world.start(role)
    world.run_until_done()
    assert_answered(world, [late])


def test_the_last_decode_worker_leaves_only_when_its_requests_have_a_new_place(vocabulary):
    world = World(vocabulary, decode=1)
    world.replace = False
    world.open(asked := request("r", max_tokens=600))
    (old,) = world.of_role("decode")
    old.leaving = True
    world.run(3)
    assert old.name in world.nodes and len(world.output("r")) > 50
    world.start("decode")
    world.run(0.5)
    assert old.name not in world.nodes and world.coordinator.journal
    world.run_until_done()
    assert_answered(world, [asked])


def test_after_a_broken_link_the_decode_worker_computes_the_prompt(vocabulary):
    world = World(vocabulary, prefill=1, decode=1)
    (prefill,) = world.of_role("prefill")
    prefill.save, save = lambda peer, *sent: save(("nowhere",), *sent), prefill.save
    world.open(first := request("first"))
    world.run_until_done()
    assert world.restarts() == 1
    prefill.save = save
    world.run(11)
    world.sent.clear()
    world.open(second := request("second", first=6))
    world.run_until_done()
    assert any(isinstance(message, m.Prefill) for _, message in world.sent)
    assert_answered(world, [first, second])


def test_a_router_that_was_held_up_takes_nobody_for_dead(vocabulary):
    world = World(vocabulary)
    world.run(2)
    world.coordinator.tick(world.now + 60)
    assert len(world.coordinator.membership.members) == 5


def test_a_worker_that_cannot_start_a_grammars_process_gives_a_503(vocabulary):
    world = World(vocabulary, prefill=0, decode=1)
    world.open(request("r"))
    world.run(0.1)
    world.of_role("decode")[0].to_router(m.Failed("r", 0, "no process", "unavailable"))
    world.run_until_done()
    assert (world.errors["r"].status, world.errors["r"].code) == (503, "unavailable")


def test_nan_logits_are_the_servers_fault_and_are_counted(vocabulary):
    world = World(vocabulary, prefill=0, decode=1)
    world.open(request("r"))
    world.run(0.1)
    world.of_role("decode")[0].to_router(m.Failed("r", 0, "the logits are NaN", "nan_logits"))
    world.run_until_done()
    error = world.errors["r"]
    assert (error.status, error.code, error.message) == (500, "nan_logits", "the logits are NaN")
    assert b'code="nan_logits",engine="0",model_name="toy"} 1.0' in world.metrics.render({}, 0, 0)
