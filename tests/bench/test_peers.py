"""The arithmetic of the peers benchmark. The peers themselves stay out of CI."""

import pytest

from twostroke.bench.load import workloads
from twostroke.bench.load.stream import Outcome
from twostroke.bench.peers import report, rows


def test_ratios_are_of_medians_and_against_the_faster_peer_at_16_bits():
    speeds = {"twostroke": [300, 90, 310], "llama-f16": [100, 500, 90], "vllm": [120] * 3, "llama-q8": [200] * 3}
    results = [
        {"server": server, "row": "chat1", "output_throughput": speed, "median_ttft_ms": 6000 / speed}
        for server, rounds in speeds.items()
        for speed in rounds
    ]
    run = {"results": [*results, {"server": "llama-bf16", "row": "chat1", "error": "died"}]}
    assert report.faster_peer(run, "chat1") == "vllm"
    assert report.ratio_to_peer(run, "chat1", "output_throughput") == 2.5
    assert report.ratio_to_peer(run, "chat1", "median_ttft_ms") == 0.4
    assert report.ratio_to_peer(run, "long1", "output_throughput") is None


def test_at_4_bits_each_figure_is_against_the_peer_that_is_best_at_it():
    figures = {"twostroke-int4": (30, 4), "llama-q4_0": (10, 10), "llama-q4_k_m-draft": (12, 16), "llama-q8": (99, 1)}
    results = [
        {"server": server, "row": "long1", "output_throughput": speed, "median_ttft_ms": first}
        for server, (speed, first) in figures.items()
    ]
    assert report.ratio_to_peer({"results": results}, "long1", "output_throughput", "twostroke-int4") == 2.5
    assert report.ratio_to_peer({"results": results}, "long1", "median_ttft_ms", "twostroke-int4") == 0.4


@pytest.mark.parametrize("scale", [1, 2])
def test_no_server_sees_a_prompt_twice(scale):
    runs = [rows.options_for(row, round_index, scale) for round_index in range(5) for row in rows.LOADS]
    prompts = [each.messages[0]["content"] for options in runs for each in workloads.build(options)]
    assert len(set(prompts)) == len(prompts) > len(runs)


def test_llama_server_has_no_spare_slots_in_a_row_of_several_streams():
    chosen = ["chat1", "chat4", "chat16", "long1", "long4"]
    assert rows.by_streams(chosen, apart=True) == {4: ["chat1", "chat4", "long1", "long4"], 16: ["chat16"]}
    assert rows.by_streams(chosen, apart=False) == {16: chosen}
    assert rows.by_streams([], apart=False) == {1: []}


def test_a_stall_that_straddles_the_span_counts_and_a_pause_between_streams_does_not():
    streams = [Outcome(chunk_times=[0.0, 0.9, 1.4, 1.5]), Outcome(chunk_times=[2.8, 2.9, 3.1, 9.0])]
    figures = rows.gap_figures(streams, 1.0, 3.0)
    assert (figures["count"], figures["max"]) == (4, pytest.approx(500))


def test_the_report_relates_speeds_to_the_machines_limits(capsys):
    def result(server, row, speed, text="same"):
        figures = {"output_throughput": speed, "median_tpot_ms": 1000 / speed, "median_ttft_ms": 500}
        prompts = {"mean_ttft_ms": 500, "total_input_tokens": 2000, "completed": 2, "text_sha256": text}
        return {"server": server, "row": row, "round": 1, "spec_decode_acceptance_length": None} | figures | prompts

    run = {"model": "m", "cores": 2, "processor": "p", "weight_bytes": 2e8, "layer_parameters": 1e8}
    run |= {"limits": {"bytes_per_second": 4e10, "flops": 8e11}, "memory": {"pss_bytes": 2e9, "processes": 5}}
    run["int4_bytes"] = 6e7
    run["results"] = [
        result("twostroke-int4", "chat1", 560),
        result("twostroke-int4-no-draft", "chat1", 400),
        result("twostroke", "chat1", 200),
        result("twostroke-no-draft", "chat1", 150),
        result("twostroke-int8", "chat1", 300, text="other"),
        result("llama-q8", "chat1", 120),
        result("twostroke", "long1", 80),
        result("twostroke-prefill0", "long1", 80, text="other"),
        {"server": "vllm", "row": "start", "round": 0, "error": "did not start"},
    ]
    report.print_run(run)
    printed = capsys.readouterr().out
    expected = [
        "2.50 times",
        "75% of the bandwidth",
        "int4 at 60% of the bandwidth",
        "chat1: 1.40 times",
        "50% of the FLOP/s",
        "2.00 GB",
        "1 of 2 comparisons",
        "FAILED: vllm",
    ]
    assert [text for text in expected if text not in printed] == []
