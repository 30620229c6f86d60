import numpy as np
import pytest

from tests.bench.mock_server import DONE, chunk, ending, event
from twostroke.bench.load import sse
from twostroke.bench.load.stream import CompletionParser, Outcome
from twostroke.bench.load.summary import summarize

STREAM = (
    b": keep-alive\n\n"
    + chunk(role="assistant", content="")
    + chunk(content="data: one")
    + chunk(content=" 天気🦜\u2028")
    + b'id: 4\ndata:{"choices":\ndata: [{"delta": {"content": " two\\n"}}]}\n\n'
    + ending(9)
)


def read(*pieces):
    parser = CompletionParser(Outcome())
    for time, piece in enumerate(pieces, start=1):
        parser.feed(piece, time)
    parser.close(len(pieces) + 1)
    return parser.outcome


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize("mark", [b"", b"\xef\xbb\xbf"])
def test_any_split_of_the_bytes_reads_the_same(line_end, mark):
    stream = mark + (chunk(content=">") + STREAM).replace(b"\n", line_end)
    splits = [(stream[:cut], stream[cut:]) for cut in range(len(stream) + 1)]
    for pieces in [*splits, [bytes([byte]) for byte in stream]]:
        outcome = read(*pieces)
        assert (outcome.error, outcome.text) == (None, ">data: one 天気🦜\u2028 two\n")
        assert (outcome.prompt_tokens, outcome.output_tokens, len(outcome.chunk_times)) == (7, 9, 4)


@pytest.mark.parametrize(
    ("tail", "reason"),
    [
        (event({"error": {"message": "out of\nmemory\x1b"}}) + DONE, "error event: out of memory"),
        (b"event: error\ndata: overloaded\n\n", "error event: overloaded"),
        (b'error: {"message": "no slot"}\n\n', "error event: no slot"),
        (ending(3, reason="abort"), "finish reason abort"),
        (b"", "ended before the answer did"),
        (DONE, "ended before the answer did"),
        (event({"choices": [], "usage": {"completion_tokens": 1}}), "ended before the answer did"),
        (chunk("stop") + DONE, "no usage"),
        (b'data: {"choices": [{"del', "malformed"),
        (b"data: [1]\n\n", "malformed"),
        (b'data: {"usage": {"completion_tokens": Infinity}}\n\n', "malformed"),
    ],
)
def test_a_stream_that_goes_wrong_is_a_failure(tail, reason):
    assert reason in read(chunk(content="a"), tail).error


def test_an_endless_event_is_cut_off(monkeypatch):
    monkeypatch.setattr(sse, "MAX_EVENT_BYTES", 1000)
    assert "larger than" in read(b"data: ", *[b"x" * 100] * 11).error
    assert read(*[chunk(content="a")] * 100, ending(100)).error is None


@pytest.mark.parametrize(
    "first", [chunk(reasoning_content="hm"), chunk(tool_calls=[{"index": 0}]), event({"choices": [{"text": "a"}]})]
)
def test_any_kind_of_output_stops_the_first_token_clock(first):
    assert read(chunk(role="assistant"), first, chunk(content="b"), ending(2)).ttft == 2


def test_an_empty_answer_has_a_first_token_time_and_no_rate():
    outcome = read(chunk(role="assistant"), ending(1, "stop"))
    assert (outcome.error, outcome.ttft, outcome.latency, outcome.tpot) == (None, 2, 2, None)


def test_figures_agree_with_numpy():
    rng = np.random.default_rng(0)
    first, rest = rng.uniform(0.1, 1, 50), rng.uniform(1, 2, 50)
    outcomes = [Outcome(chunk_times=[a, a + b], ended=a + b, output_tokens=11) for a, b in zip(first, rest)]
    result = summarize(outcomes, {"ttft": 500, "tpot": 150})
    for metric, seconds in {"ttft": first, "tpot": rest / 10, "itl": rest, "e2el": first + rest}.items():
        expected = [seconds.mean(), seconds.std(), *np.percentile(seconds, [50, 90, 99, 99.9])]
        found = [result[f"{name}_{metric}_ms"] for name in ("mean", "std", "median", "p90", "p99", "p99.9")]
        assert found == pytest.approx([1000 * value for value in expected])
    duration = (first + rest).max()
    assert result["output_throughput"] == pytest.approx(550 / duration)
    assert result["request_goodput"] == pytest.approx(((first <= 0.5) & (rest <= 1.5)).sum() / duration)
