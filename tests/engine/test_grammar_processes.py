"""A grammar's process may be slow, stopped or dead: no other request waits for it, and no text changes."""

import errno
import socket
import time
from dataclasses import replace

import psutil
import pytest

from tests.support.clusters import is_running, wait_for
from tests.support.engines import Pair, one, prompt, run
from tests.support.grammars import grammar_processes, multiples
from twostroke.cluster.messages import Failed, Job
from twostroke.cluster.sampling import SamplingParams
from twostroke.engine.sampling import grammar
from twostroke.text.grammar.launcher import Launcher
from twostroke.text.grammar.rules import json_rule

EOS = 2
PROMPT = prompt(20)
PLAIN = SamplingParams(30, temperature=1.0, seed=1)
FREE = replace(PLAIN, max_tokens=60, stop_token_ids=(EOS,), grammar="start: /[ -~]{200}/", logprobs=1)


@pytest.fixture(params=["off", "on"], ids=["in step", "overlapped"])
def engine(engines, request):
    made = engines("head", 3, overlap=request.param)
    yield made
    made.close()


@pytest.fixture(scope="module")
def expected(engines):
    return one(engines(), PROMPT, FREE)


@pytest.fixture
def new_processes():
    before = grammar_processes()
    return lambda: grammar_processes() - before


def step_until(pair, condition):
    while not condition():
        assert pair.busy
        pair.step()
        time.sleep(0.001)


def begun(engine):
    pair = Pair(engine)
    pair.open(Job("constrained", PROMPT, FREE))
    step_until(pair, lambda: pair.answers["constrained"].tokens)
    return pair


def test_choices_and_later_requests_share_one_compile(engine, new_processes):
    run(engine, [(PROMPT, replace(FREE, max_tokens=3, choice=choice)) for choice in range(8)])
    [process] = new_processes()
    one(engine, PROMPT, replace(FREE, max_tokens=3))
    assert new_processes() == {process}
    engine.close()
    wait_for(lambda: not is_running(process))


def test_a_compile_holds_up_no_other_grammar_and_ends_with_its_request(engine, expected, new_processes):
    pair = Pair(engine)
    for name in "ab":
        endless = f"start: {json_rule(multiples(4, ord(name) * 900))} /a{{1000000000}}/"
        pair.open(Job(name, PROMPT, replace(FREE, grammar=endless)))
    pair.step()
    heavy = wait_for(lambda: len(found := new_processes()) == 2 and found)
    for process in heavy:
        process.suspend()
    pair.open(Job("light", PROMPT, FREE))
    step_until(pair, lambda: pair.answers["light"].finish)
    assert pair.answers["light"].tokens == expected.tokens
    for name in "ab":
        pair.cancel(name)
    for process in heavy:
        process.resume()
    wait_for(lambda: not any(map(is_running, heavy)))


def test_a_request_sits_out_while_its_mask_is_late(engine, expected, new_processes):
    pair = begun(engine)
    [process] = new_processes()
    process.suspend()
    pair.open(Job("plain", PROMPT, PLAIN))
    step_until(pair, lambda: pair.answers["plain"].finish)
    assert not pair.answers["constrained"].finish
    process.resume()
    assert pair.finish()[0].tokens == expected.tokens


def test_drafts_whose_masks_are_late_change_nothing(engine, expected, monkeypatch):
    allowed, cut = grammar.Grammar.allowed, []

    def without_drafts(self):
        cut.append(len(masks := allowed(self)) - 1)
        return masks[:1]

    monkeypatch.setattr(grammar.Grammar, "allowed", without_drafts)
    answer = one(engine, PROMPT, FREE)
    assert (answer.tokens, answer.logprobs) == (expected.tokens, expected.logprobs)
    assert any(cut) and engine.counters.accepted_tokens and not any(output.accepted for output in answer.outputs)


def test_a_grammar_ends_no_overlap_and_decodes_in_every_step(engines, expected):
    engine = engines("head", 3, overlap="on")
    pair, step, log = begun(engine), engine.executor.step, []

    def logged(plan):
        log.append(number := len(log))
        entries, result = len(plan.entries), step(plan)
        return lambda: read.setdefault(number, (len(log) - number, entries)) and result()

    read, engine.executor.step = {}, logged
    pair.open(Job("plain", PROMPT, replace(PLAIN, max_tokens=400)))
    step_until(pair, lambda: pair.answers["constrained"].finish)
    engine.close()
    assert pair.answers["constrained"].tokens == expected.tokens
    # Each step is first read once the next has been launched, and holds both requests.
    assert len(read) > 10 and set(list(read.values())[:-2]) == {(2, 2)}


def test_a_stream_outlives_its_grammars_process_and_the_launcher(engine, expected, new_processes):
    pair = begun(engine)
    [process] = new_processes()
    launcher = process.parent()
    launcher.kill()
    wait_for(lambda: launcher.status() == psutil.STATUS_ZOMBIE)
    process.kill()
    assert pair.finish()[0].tokens == expected.tokens


def test_a_stream_outlives_a_launcher_that_dies_just_after_its_process(engines, expected, new_processes, monkeypatch):
    pair = begun(engine := engines())  # without drafts, since a death over theirs is not counted
    [process] = new_processes()
    launcher, launch = process.parent(), Launcher.launch

    def launch_and_die(self):
        monkeypatch.undo()
        connection = launch(self)
        launcher.kill()
        wait_for(lambda: launcher.status() == psutil.STATUS_ZOMBIE)
        return connection

    monkeypatch.setattr(Launcher, "launch", launch_and_die)
    launcher.suspend()
    process.kill()
    [answer] = pair.finish()
    engine.close()
    assert (answer.failure, answer.tokens) == (None, expected.tokens)


def failed_fork(launcher):
    ours, theirs = socket.socketpair()
    theirs.close()
    return ours


def no_descriptors(launcher):
    raise OSError(errno.EMFILE, "Too many open files")


@pytest.mark.parametrize(("launch", "cause"), [(failed_fork, ""), (no_descriptors, ": Too many open files")])
def test_a_process_that_cannot_start_is_no_fault_of_the_grammar(engine, monkeypatch, launch, cause):
    monkeypatch.setattr(Launcher, "launch", launch)
    engine.add(Job("r", PROMPT, FREE))
    [(_, event)] = wait_for(engine.step)
    assert event == Failed("r", 0, f"no process could be started for the grammar{cause}", "unavailable")


def test_a_grammar_whose_mask_is_too_dear_fails_alone(engine, expected):
    dear = replace(FREE, grammar="start: /[ab]/ /[cd]/ /e{1000000000}/")  # llguidance walks through forced text
    failed, other = run(engine, [(PROMPT, dear), (PROMPT, FREE)])
    assert "one token's mask takes over 1 s" in failed.failure and failed.tokens
    assert other.tokens == expected.tokens


def test_grammars_beyond_the_limit_wait_their_turn(engine, monkeypatch, new_processes):
    monkeypatch.setattr(grammar, "PROCESSES", 2)
    monkeypatch.setattr(grammar, "UNUSED_PROCESSES", 0)
    pair = Pair(engine)
    for index in range(5):
        pair.open(Job(str(index), PROMPT, replace(FREE, grammar=f"start: /[a-z]{{{20 + index}}}/")))
    step_until(pair, lambda: pair.answers["0"].tokens)
    assert len(new_processes()) == 2
    assert [answer.finish for answer in pair.finish()] == ["stop"] * 5
    wait_for(lambda: not new_processes())
