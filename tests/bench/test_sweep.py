import contextlib
import dataclasses
import json
import random

import pytest

from tests.bench.mock_server import chunk, ending, mock_server
from tests.support.checkout import REPOSITORY
from tests.support.clusters import run_cli
from twostroke.bench.sweep import accuracy, pareto, run
from twostroke.bench.sweep.file import read_sweep
from twostroke.bench.sweep.run import plan
from twostroke.cluster.errors import UserError
from twostroke.golden.table import load_rows


def written(tmp_path, text):
    (tmp_path / "sweep.yaml").write_text(text)
    return tmp_path / "sweep.yaml"


def point(throughput, speed, synthetic=False):
    return pareto.Point("arm", 1, throughput, speed, 1 / speed, 1.0, None, synthetic, 0, "")


@pytest.mark.parametrize("path", sorted((REPOSITORY / "bench/sweeps").glob("*.yaml")), ids=lambda path: path.name)
def test_the_shipped_sweeps_are_valid(path):
    measurements = plan(read_sweep(path))
    assert len({each.file_name for each in measurements}) == len(measurements) >= 24


def test_every_bad_arm_is_reported_before_anything_starts(tmp_path):
    arms = [
        "{name: fine}",
        "{acceptance: golden, golden_model: glm-5.2-fp8, draft_length: 9}",
        "{prefil: 2}",
        "{concurrency: [0]}",
        "{bench: {workload: missing.jsonl}}",
        "{name: fine}",
        "{concurrency: 8, bench: {num_prompts: 4}}",
    ]
    path = written(tmp_path, f"model: m\nconcurrency: [1]\narms: [{', '.join(arms)}]")
    done = run_cli("sweep", path, "--out", tmp_path / "out")
    causes = ["K=1..8", "did you mean prefill", "at least 1", "missing.jsonl", "another arm", "cannot fill"]
    assert done.returncode == 2 and not (tmp_path / "out").exists()
    for number, (line, cause) in enumerate(zip(done.stderr.splitlines(), causes, strict=True), start=2):
        assert f"arm {number}" in line and cause in line


@pytest.fixture
def swept(tmp_path, monkeypatch):
    """Runs a sweep against a mock. Gives the results, and the requests that this run sent."""

    async def script(server, body, send):
        await send(chunk(content="a") + ending(2))

    def sweep(text):
        with mock_server(script) as server:
            monkeypatch.setattr(run, "temporary_cluster", lambda _: contextlib.nullcontext(server.url))
            done = run.run(plan(read_sweep(written(tmp_path, f"model: m\n{text}"))), tmp_path / "out")
        return [result for _, result in done], server.bodies

    return sweep


def test_all_points_get_the_same_prompts_and_no_cache_gains_by_it(swept, tmp_path):
    arms = f"{{a: {{prefix_cache_tokens: 0}}, b: , c: {{kv_store: {tmp_path}/store}}}}"
    results, bodies = swept(f"rounds: 2\nconcurrency: 1, 2\nbench: {{warmup: 0}}\narms: {arms}")
    points = [bodies[start : start + 8] for start in range(0, len(bodies), 8)]
    assert len(points) == 12 and len({frozenset(body["messages"][0]["content"] for body in p) for p in points}) == 1
    salts = [{body.get("cache_salt") for body in point} for point in points]
    assert [salt == {None} for salt in salts] == [result["arm"] == "a" for result in results]
    assert all(len(salt) == 1 for salt in salts) and len(set().union(*salts) - {None}) == 8
    assert results[-1]["settings"]["kv_store"] == "folder"


def test_a_folder_whose_points_had_their_own_prompts_is_finished_that_way(swept, tmp_path):
    text = "rounds: 2\nconcurrency: 1, 4\narms: {a: }"
    swept(text)
    first, *others = sorted((tmp_path / "out").iterdir())
    older = json.loads(first.read_text()) | {"twostroke_version": "0.0.1"}
    del older["same_prompts"]
    first.write_text(json.dumps(older))
    for path in others:
        path.unlink()
    results, _ = swept(text)
    assert [result["options"]["skip"] for result in results] == [0, 8, 24, 32]
    assert [origin.split()[0] for origin in run.origins(results)] == ["0.0.1", results[1]["twostroke_version"]]


def test_a_sweep_of_a_trace_is_scored_as_inferencex_does(swept, tmp_path, capsys):
    turns = [{"t": n, "in": 64 * n, "out": 64, "hash_ids": list(range(n))} for n in (1, 3)]
    (tmp_path / "traces").mkdir()
    (tmp_path / "traces/one.json").write_text(json.dumps({"requests": turns}))
    results, _ = swept("concurrency: 1, 2\nbench: {workload: traces, scale: 1/8, time_scale: 0}\narms: {a: }")
    points = pareto.gather(results)
    assert [result["completed"] for result in results] == [16, 16] and points[0].hit_rates == (0, 0.25)
    assert points[0].throughput == 16 * (7 + 2) / results[0]["duration"]
    assert points[0].user_speed == results[0]["p90_e2e_norm_intvty"]
    pareto.print_points(points)
    pareto.draw(points, "m", tmp_path / "plot.png")
    assert "25.0%" in capsys.readouterr().out and (tmp_path / "plot.png").stat().st_size


def test_only_an_edited_arm_is_measured_again(tmp_path):
    def names(arms):
        path = written(tmp_path, f"model: m\narms: {arms}")
        return {each.file_name for each in plan(read_sweep(path))}

    before = names("{a: {concurrency: [1, 4]}, ../b: {concurrency: 1, draft_length: 2}}")
    after = names("{a: {concurrency: [1, 2, 4]}, ../b: {concurrency: 1, draft_length: 3}}")
    assert len(before & after) == 2 and not any("/" in name for name in after)


@pytest.mark.parametrize("axis", pareto.AXES)
def test_the_front_is_what_nothing_dominates(axis):
    rng = random.Random(0)
    for _ in range(50):
        points = list({point(rng.randint(1, 9), rng.randint(1, 9)) for _ in range(15)})
        undominated = {
            p
            for p in points
            if not any(q != p and q.throughput >= p.throughput and q.user_speed >= p.user_speed for q in points)
        }
        assert set(pareto.front(points, axis)) == undominated


def test_short_fronts_warn_and_synthetic_points_have_their_own():
    real = [point(n, 6 - n) for n in range(1, 6)]
    assert pareto.warnings(real) == [] and len(pareto.warnings(real[1:])) == 2
    assert pareto.fronts([*real, point(9, 9, synthetic=True)], pareto.AXES[0])["real"] == real
    assert pareto.front([dataclasses.replace(point(8, 1), gpus=8), point(2, 1)], pareto.AXES[0]) == [point(2, 1)]


@pytest.mark.parametrize(
    ("text", "answer", "correct"),
    [
        ("3 boxes of 400 make 1,200.", "3*400=1200\n#### 1200", True),
        ("12, or rather 13", "12", False),
        ("pages 3-4", "4", True),
        ("It is PARIS.", "Paris", True),
        ("A comparison", "Paris", False),
    ],
)
def test_scoring(text, answer, correct):
    assert accuracy.is_correct(text, answer) == correct


def test_questions_need_answers(tmp_path):
    (tmp_path / "q.jsonl").write_text('{"question": "a", "answer": 0}\n{"question": "b"}')
    with pytest.raises(UserError, match="question 2 has no"):
        accuracy.read_questions(tmp_path / "q.jsonl")


def test_a_sweep_runs_labels_checks_accuracy_and_resumes(tmp_path, tiny_model, tiny_head, cluster):
    question = [{"role": "user", "content": "What is it?"}]
    reply = cluster.post(
        "/v1/chat/completions", {"model": "tiny", "messages": question, "temperature": 0, "max_tokens": 12}
    )
    real_text = reply["choices"][0]["message"]["content"]
    records = [{"messages": question, "max_tokens": 12, "answer": answer} for answer in (real_text, "something else")]
    (tmp_path / "questions.json").write_text(json.dumps(records))
    path = written(
        tmp_path,
        f"model: {tiny_model}\ndraft: {tiny_head}\nprefill: 0\nconcurrency: [1, 2]\napi_key: s3cret\n"
        "bench: {workload: random, input_len: 8, output_len: 40, num_prompts: 4}\n"
        "arms: [{name: $forced^$, draft_length: 3, acceptance: 3, accuracy: questions.json}]",
    )
    out = tmp_path / "out"
    done = run_cli("sweep", path, "--out", out, timeout=500)
    assert done.returncode == 0, done.stderr
    assert "SYNTHETIC" in done.stdout and "a curve needs 5" in done.stderr
    assert (out / "pareto.png").read_bytes().startswith(b"\x89PNG")

    saved = {file: file.read_text() for file in sorted(out.glob("*.json"))}
    checked, *points = map(json.loads, saved.values())
    assert (checked["acceptance"], checked["accuracy"]) == ("real", 0.5)
    assert [result["max_concurrency"] for result in points] == [1, 2] and "s3cret" not in "".join(saved.values())
    assert checked["twostroke_version"] and checked["hardware"] == points[0]["hardware"]
    for result in points:
        assert result["acceptance"] == "synthetic" and result["total_output_tokens"] == 160
        assert result["spec_decode_acceptance_length"] == pytest.approx(3, rel=0.06)
        assert result["draft"]["checkpoint"] == str(tiny_head)
        assert result["draft"]["stored_precision"] and result["draft"]["running_precision"]

    again = run_cli("sweep", path, "--out", out)
    assert "3 of 3 results" in again.stdout and {file: file.read_text() for file in saved} == saved


def test_collect_measures_what_a_cluster_at_that_length_accepts(tmp_path, tiny_model, tiny_head, cluster):
    (tmp_path / "config.yaml").write_text("prefill: 0\nacceptance: 2\ndraft_length: 1\n")
    load = ["--workload", "chat", "--num-prompts", 8, "--output-len", 32, "--max-concurrency", 4]
    flags = ["--draft", tiny_head, "--max-length", 4, "--config", tmp_path / "config.yaml"]
    done = run_cli("golden", "collect", tiny_model, *flags, *load, "--out", tmp_path / "golden.yaml", timeout=500)
    assert done.returncode == 0, done.stderr
    (row,) = load_rows(tmp_path / "golden.yaml")
    assert (row.model, row.draft, row.thinking, list(row.lengths)) == (
        tiny_model.name,
        tiny_head.name,
        False,
        [1, 2, 3, 4],
    )
    assert 1 < row.lengths[1] < row.lengths[4]

    assert run_cli("bench", cluster.url, *load, "--out", tmp_path / "result.json").returncode == 0
    result = json.loads((tmp_path / "result.json").read_text())
    assert result["acceptance"] == "real" and round(result["spec_decode_acceptance_length"], 2) == row.lengths[3]
