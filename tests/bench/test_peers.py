"""The arithmetic of the peers benchmark. The peers themselves stay out of CI."""

import pytest

from twostroke.bench import peers_report, peers_rows, workloads
from twostroke.bench.stream import Outcome


def test_ratios_are_of_medians_and_against_the_faster_peer_at_16_bits():
    speeds = {"twostroke": [300, 90, 310], "llama-f16": [100, 500, 90], "vllm": [120] * 3, "llama-q8": [200] * 3}
    results = [
        {"server": server, "row": "chat1", "output_throughput": speed, "median_ttft_ms": 6000 / speed}
        for server, rounds in speeds.items()
        for speed in rounds
    ]
    run = {"results": [*results, {"server": "llama-bf16", "row": "chat1", "error": "died"}]}
    assert peers_report.faster_peer(run, "chat1") == "vllm"
    assert peers_report.ratio_to_peer(run, "chat1", "output_throughput") == 2.5
    assert peers_report.ratio_to_peer(run, "chat1", "median_ttft_ms") == 0.4
    assert peers_report.ratio_to_peer(run, "long1", "output_throughput") is None


@pytest.mark.parametrize("scale", [1, 2])
def test_no_server_sees_a_prompt_twice(scale):
    runs = [peers_rows.options_for(row, round_index, scale) for round_index in range(5) for row in peers_rows.LOADS]
    prompts = [each.messages[0]["content"] for options in runs for each in workloads.build(options)]
    assert len(set(prompts)) == len(prompts)


def test_a_stall_that_straddles_the_span_counts_and_a_pause_between_streams_does_not():
    streams = [Outcome(chunk_times=[0.0, 0.9, 1.4, 1.5]), Outcome(chunk_times=[2.8, 2.9, 3.1, 9.0])]
    figures = peers_rows.gap_figures(streams, 1.0, 3.0)
    assert (figures["count"], figures["max"]) == (4, pytest.approx(500))
