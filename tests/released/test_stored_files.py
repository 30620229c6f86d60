"""Files that the release wrote, opened by today's commands."""

import base64
import re

import pytest
import torch
from ruamel.yaml import YAML
from safetensors.torch import load_file

from tests.released.http_probes import CHAT, metric_facts, probe
from tests.released.stored_files import BENCH, TRAIN, TRAIN_HEAD, copy_stored, read_json, twostroke
from tests.released.surface import assert_still_offered, missing, shape
from tests.support.clusters import RunningCluster, wait_for
from twostroke.cluster.settings import Settings
from twostroke.deploy.launch import make_cluster

KEY = "from-the-environment"
OF_THE_TEXT = ("version", "backend", "num_prompts", "request_rate", "max_concurrency", "acceptance", "precision")
OF_THE_TEXT += ("completed", "failed", "total_input_tokens", "total_output_tokens", "itl_unit", "text_sha256")
OF_THE_DRAFTS = ("spec_decode_num_drafts", "spec_decode_draft_tokens", "spec_decode_accepted_tokens")
OF_THE_DRAFTS += ("spec_decode_acceptance_length", "spec_decode_acceptance_rate")


@pytest.fixture
def stored(tmp_path):
    return copy_stored(tmp_path)


def assert_same_result(result, released, keys):
    fields = shape([released]) | {"median_intvty": ()}  # null when an answer's tokens arrive together
    assert not missing({"result": fields}, {"result": shape([result])})
    assert {key: result[key] for key in keys} == {key: released[key] for key in keys}
    assert released["options"].items() <= result["options"].items()


def assert_benchmarks_as_released(url, folder, name, flags=""):
    twostroke(folder, f"bench {url} {BENCH} --save-detailed --out now.json {flags}")
    keys = (*OF_THE_TEXT, *OF_THE_DRAFTS, "input_lens", "output_lens", "generated_texts", "errors")
    assert_same_result(read_json(folder / "now.json"), read_json(folder / name), keys)


def test_a_head_of_version_2_drafts_as_it_did_in_a_cluster_made_from_python(stored):
    paths = {"model": str(stored / "model"), "draft": str(stored / "head-v2")}
    settings = Settings(**paths, draft_length="3", activations="float32", prefill=0, threads=1, port=0)
    with make_cluster(settings) as cluster:
        assert_benchmarks_as_released(cluster.url, stored, "bench-v2.json")


@pytest.fixture(scope="module")
def configured(tmp_path_factory):
    """It serves the head of version 1, with the stored golden table."""
    folder = copy_stored(tmp_path_factory.mktemp("configured"))
    cluster = RunningCluster("model", folder, {"TWOSTROKE_API_KEY": KEY}, config="serve.yaml")
    try:
        cluster.wait_until_serving().model_name = "007"
        yield cluster
    finally:
        cluster.stop()


def test_a_head_of_version_1_drafts_as_it_did(configured):
    assert_benchmarks_as_released(configured.url, configured.folder, "bench-v1.json", f"--api-key {KEY}")


def test_a_config_takes_effect(configured):
    (card,) = configured.get("/v1/models")["data"]
    assert (card["id"], card["max_model_len"]) == ("007", 1024)
    assert not configured.workers("prefill")
    assert wait_for(lambda: configured.workers("decode")[0]["kv_pages_total"]) == 2048 // 16
    assert configured.get("/cluster")["draft"]["checkpoint"].endswith("head-v1")

    configured.complete(max_tokens=200)
    assert wait_for(lambda: configured.get("/cluster")["golden_acceptance_length"]) == pytest.approx(2.54, abs=0.1)


def test_replies_that_need_a_key_origins_thinking_or_a_golden_row(configured):
    def ask(path, body=None, headers=None, **options):
        return probe(configured.url, path, body, {"authorization": f"Bearer {KEY}"} | (headers or {}), **options)

    keys = {
        "the file's key, which the environment's replaces": {"authorization": "Bearer from-the-file"},
        "x-api-key": {"x-api-key": KEY},
        "a browser's password": {"authorization": "Basic " + base64.b64encode(f"me:{KEY}".encode()).decode()},
    }
    sections = {name: probe(configured.url, "/v1/models", headers=headers) for name, headers in keys.items()}
    sections |= {f"{path} without a key": probe(configured.url, path) for path in ("/", "/health", "/v1/messages")}
    preflight = {"origin": "http://localhost:4000", "access-control-request-method": "POST"}
    sections["a preflight"] = probe(configured.url, "/tokenize", headers=preflight, method="OPTIONS")
    sections["another origin"] = ask("/health", headers={"origin": "http://localhost:3000"})
    sections["a large body"] = ask("/tokenize", {"prompt": "a" * 10_000})
    for stream in (False, True):
        body, suffix = CHAT | {"max_tokens": 12, "temperature": 0, "stream": stream}, ", streamed" * stream
        sections[f"reasoning{suffix}"] = ask("/v1/chat/completions", body | {"reasoning_effort": "low"})
        sections[f"thinking{suffix}"] = ask("/v1/messages", body | {"thinking": {"type": "enabled"}})

    configured.complete(max_tokens=200)
    wait_for(lambda: configured.get("/cluster")["golden_acceptance_length"])
    sections["/cluster"] = {path: facts for path, facts in ask("/cluster").items() if "acceptance" in path}
    metrics = metric_facts(configured.request("/metrics")[1])
    sections["/metrics"] = {name: facts for name, facts in metrics.items() if "acceptance" in name}
    assert_still_offered("configured", sections)


def test_a_golden_table_reads_as_it_was_written(stored):
    shown = YAML(typ="safe").load(twostroke(stored, "golden show --golden-table golden.yaml --yaml"))
    assert shown == YAML(typ="safe").load(stored / "golden.yaml")

    with open(stored / "serve.yaml", "a") as config:
        config.write("acceptance: golden\n")
    table, config = twostroke(stored, "golden check golden.yaml serve.yaml").splitlines()
    assert "2 rows and 6 cells" in table
    assert "AL 2.54 at K = 3" in config and "AL 2.15 at K = 2" in config


def test_a_half_done_sweep_measures_only_the_rest(stored):
    folder = stored / "sweep"
    (undone,) = folder.glob("real-concurrency-2-*.json")
    released = read_json(undone)
    undone.unlink()
    before = {path: path.read_bytes() for path in folder.iterdir()}

    printed = twostroke(stored, "sweep sweep.yaml --out sweep")

    assert "3 of 4 results are already in" in printed
    assert {path: path.read_bytes() for path in before} == before
    assert set(folder.iterdir()) == {*before, undone, folder / "pareto.png"}
    keys = (*OF_THE_TEXT, "arm", "round", "settings", "acceptance_label")
    assert_same_result(read_json(undone), released, keys)
    assert re.search(r"forced \(synthetic\) +1 +908\.6 .* 2\.37 ", printed)
    assert re.search(r"real +1 +1,384\.9 .* 4,608\.8 +4\.5 .* 3\.00 ", printed)
    assert "0.0% of 1 questions" in printed


def changes(head, released):
    """Of each of the released head's weights."""
    new, old = (load_file(folder / "model.safetensors") for folder in (head, released))
    weights = old.keys() - {"draft_token_ids"}
    return torch.cat([(new[name].float() - old[name].float()).abs().flatten() for name in weights])


def test_stopped_training_resumes_and_ends_with_the_released_head(stored):
    printed = twostroke(stored, f"{TRAIN_HEAD} --work-dir work --out head")

    assert "64 prompts are answered already" in printed and "Training steps: 44/48" in printed
    config, released = (read_json(stored / name / "config.json") for name in ("head", "head-v2"))
    lengths = [each["training"].pop("held_out_acceptance_length") for each in (config, released)]
    assert config == released
    assert lengths[0] == pytest.approx(lengths[1], abs=0.5)  # of three answers
    ids = [load_file(stored / name / "model.safetensors")["draft_token_ids"] for name in ("head", "head-v2")]
    assert torch.equal(*ids)
    changed = changes(stored / "head", stored / "head-v2")
    assert changed.max() < 0.02
    assert changed.mean() < 0.0005  # 0.0001 on another kind of processor; over 0.001 without the last four steps


@pytest.mark.parametrize(
    ("head", "answers"),
    [
        ("head-v1", "--work-dir work-built-in --num-prompts 64"),
        ("head-v2", "--work-dir work --prompts prompts.txt --num-prompts 128"),
    ],
)
def test_a_head_trains_further_on_new_answers_in_a_released_work_folder(stored, head, answers):
    twostroke(stored, f"{TRAIN} {answers} --start-from {head} --epochs 1 --learning-rate 0.001 --out head")

    config, released = (read_json(stored / name / "config.json") for name in ("head", head))
    assert config["recall"] and config["target"] == released["target"]
    assert released["training"].items() <= config["training"]["start_from"].items()
    assert config["training"]["prompts"] == read_json(stored / answers.split()[1] / "answers.json")["prompts"]
    assert 0 < changes(stored / "head", stored / head).max() < 0.02  # a new head differs by 0.7
