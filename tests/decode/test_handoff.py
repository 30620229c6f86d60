"""The receiving end of the hand-off takes only the chunk that a reservation expects next."""

from dataclasses import replace

import pytest

from tests.support.engines import Pair
from tests.support.fake_runner import FakeRunner
from twostroke.cluster import messages as m
from twostroke.cluster.kv_transfer.connector import Received
from twostroke.cluster.sampling import SamplingParams
from twostroke.engine.engine import Engine

KV, SNAPSHOTS = m.Segment(0, 0, 48), m.Segment(1, 0, 48)
WRONG = {
    "a gap": {"start": 16},
    "no progress": {"end": 0, "segments": ()},
    "part of a page": {"end": 40},
    "past the prompt": {"end": 96},
    "an early end": {"first_token": 3},
    "a token outside the vocabulary": {"end": 70, "segments": (m.Segment(0, 0, 80),), "first_token": 12},
    "missing pages": {"segments": (m.Segment(0, 0, 32), SNAPSHOTS)},
    "pages twice": {"segments": (KV, KV)},
    "an unknown group": {"segments": (KV, m.Segment(-1, 0, 48))},
    "a snapshot from beyond": {"segments": (KV, m.Segment(1, 48, 64))},
}


@pytest.mark.parametrize("fault", [None, *WRONG])
def test_a_wrong_chunk_writes_nothing_and_drops_the_attempt(fault):
    pair = Pair(Engine(FakeRunner()), Engine(FakeRunner()))
    pair.open(m.Job("r", [1] * 70, SamplingParams(8)))
    pair.route()
    pair.prefill.step()
    ((_, chunk, payload),) = pair.prefill.connector.saved
    assert chunk == m.KVChunk("r", 0, 0, 48, (KV, SNAPSHOTS))
    pair.decode.on_transfer(Received(replace(chunk, **WRONG.get(fault, {})), payload))
    written = any(any(page) for group in pair.decode.engine.executor.kv for page in group)
    assert (written, pair.messages) == ((False, [m.Dropped("r", 0, "link")]) if fault else (True, []))
    assert bool(pair.decode.held()) == written
