import json

import pytest

from tests.support.clusters import run_cli
from twostroke.cluster.errors import UserError
from twostroke.cluster.settings import Settings
from twostroke.golden import table as golden_file
from twostroke.golden.lookup import resolve, sibling_of
from twostroke.golden.table import Row

TABLE = """\
# Measured here.
version: 1
rows:
- {model: Org/Small, draft: mtp, thinking: off, lengths: {1: 1.5, 3: 2.0}, temperature: 0}
- {model: Org/Small, draft: mtp, thinking: on, lengths: {1: 1.8}}
- {model: Org/Small, draft: my-head, thinking: off, lengths: {1: 1.7}}
- {model: Org/Small, draft: eagle3, thinking: off, lengths: {1: 1.6}}
"""


@pytest.fixture
def table(tmp_path):
    (tmp_path / "table.yaml").write_text(TABLE)
    return tmp_path / "table.yaml"


def borrowed(model, length, **more):
    return resolve(Settings(model="any", acceptance="golden", golden_model=model, draft_length=length, **more))


def test_a_borrowed_row_gives_its_cells():
    found = borrowed("deepseek-v4-pro-0813", "1-16:6,17-32:3,33-:0", thinking="on")
    assert [found.synthetic_length(length) for length in (6, 3, 0)] == [3.77, 3.01, 1.0]
    assert found.synthetic and found.label.startswith("synthetic") and "deepseek-v4-pro-0813" in found.label
    assert borrowed("Kimi-K3", "8", golden_draft="dspark-block").synthetic_length(8) == 4.0


def test_a_requests_thinking_mode_selects_its_row():
    both = borrowed("deepseek-v4-pro", "3")
    assert [both.synthetic_length(3, mode) for mode in (None, True, False)] == [2.49, 2.49, 2.97]
    assert borrowed("glm-5.2-fp8", "3").synthetic_length(3, thinking=False) == 2.99


@pytest.mark.parametrize(
    ("flags", "listed"),
    [
        ({"golden_model": "deepseek-v4-pro-0813", "draft_length": "1-4:9,5-:3"}, "draft length 9.*thinking on. K=1..8"),
        ({"golden_model": "deepseek-v4-pro-0813", "thinking": "off"}, "no row.*thinking on. K=1..8"),
        ({"golden_model": "kimi-k3"}, "no row.*draft dspark,.*draft dspark-block,"),
        ({}, "no row for any.*qwen3.5"),
        ({"acceptance": "4.01"}, r"outside 1\.\.4.*qwen3.5"),
        ({"acceptance": "0.99"}, r"outside 1\.\.4"),
        ({"acceptance": "3.5", "draft_length": "1-4:6,5-:2"}, r"outside 1\.\.3"),
        ({"acceptance": "real", "golden_model": "typo"}, "no row for typo"),
    ],
)
def test_what_is_missing_is_refused_with_what_exists(flags, listed):
    with pytest.raises(UserError, match=listed):
        resolve(Settings(**{"model": "any", "acceptance": "golden", "draft_length": "3"} | flags))


def test_nothing_is_interpolated(table):
    flags = {"model": "small", "thinking": "off", "golden_table": str(table), "acceptance": "golden"}
    with pytest.raises(UserError, match="K=1,3"):
        resolve(Settings(**flags, draft_length="2"))


@pytest.mark.parametrize("model", ["Org/Small", "/data/small/", "/hub/models--Org--Small/snapshots/0a1b"])
def test_the_prior_is_that_of_the_model_and_its_draft(table, tmp_path, model):
    def prior(draft):
        return resolve(Settings(model=model, draft=str(draft), thinking="off", golden_table=str(table))).prior()

    (tmp_path / "other").mkdir()
    (tmp_path / "other" / "config.json").write_text(json.dumps({"architectures": ["LlamaForCausalLMEagle3"]}))
    assert prior("auto") == prior("mtp") == {1: 1.5, 3: 2.0}
    assert (prior(tmp_path / "my-head"), prior(tmp_path / "other")) == ({1: 1.7}, {1: 1.6})
    assert prior("lookup") == prior("none") == {}


@pytest.mark.parametrize(
    ("model", "draft", "row"),
    [
        ("deepseek-ai/DeepSeek-V4-Pro", "auto", ("deepseek-v4-pro", "mtp")),
        ("nvidia/DeepSeek-V4-Pro-NVFP4", "auto", ("deepseek-v4-pro", "mtp")),
        ("deepseek-ai/DeepSeek-V4-Pro-0813", "auto", ("deepseek-v4-pro-0813", "dspark")),
        ("nvidia/DeepSeek-V4-Pro-0813-NVFP4", "dspark", ("deepseek-v4-pro-0813", "dspark")),
        *(
            (f"Qwen/Qwen3.5-397B-A17B{end}", "auto", ("qwen3.5-397b-a17b-nvfp4", "mtp"))
            for end in ("", "-FP8", "-NVFP4")
        ),
        ("/hub/models--Qwen--Qwen3.5-397B-A17B-GPTQ-Int4/snapshots/0a", "mtp", ("qwen3.5-397b-a17b-nvfp4", "mtp")),
        ("zai-org/GLM-5.2", "auto", ("glm-5.2-fp8", "mtp")),
        ("RedHatAI/GLM-5.2-quantized.w4a16", "auto", ("glm-5.2-fp8", "mtp")),
        ("moonshotai/Kimi-K2.5", "any/kimi-k2.5-eagle3", ("kimi-k2.5-nvfp4", "eagle3")),
        ("MiniMaxAI/MiniMax-M3", "any/MiniMax-M3-EAGLE3", ("minimax-m3", "eagle3")),
        ("MiniMaxAI/MiniMax-M3-MXFP8", "any/MiniMax-M3-EAGLE3", ("minimax-m3", "eagle3")),
        ("amd/MiniMax-M3-MXFP4", "Inferact/MiniMax-M3-EAGLE3-GQA", ("minimax-m3", "eagle3-gqa")),
        ("MiniMaxAI/MiniMax-M3", "/heads/MiniMax-M3-EAGLE3-GQA-FP8/", ("minimax-m3", "eagle3-gqa")),
        ("moonshotai/Kimi-K2.5", "auto", None),
        ("deepseek-ai/DeepSeek-V4-Pro", "dspark", None),
        ("deepseek-ai/DeepSeek-V4-Pro-0813", "mtp", None),
        *((other, "auto", None) for other in ("DeepSeek-V4-Pro-Base", "DeepSeek-V4-Flash", "GLM-5", "GLM-5.2-V2")),
    ],
)
def test_a_model_finds_its_row_under_its_published_name(model, draft, row):
    found = resolve(Settings(model=model, draft=draft)).row()
    assert (found and (found.model, found.draft)) == row


def test_an_exact_name_wins_and_then_the_unquantized_one(table):
    for name, length in (("Small-AWQ", 1.1), ("Small-FP8", 1.2)):
        golden_file.save_row(table, Row(name, "mtp", False, {1: length}))
    launches = (Settings(model=f"small{end}", golden_table=str(table), thinking="off") for end in ("-fp8", "", "-int4"))
    assert [resolve(settings).prior()[1] for settings in launches] == [1.2, 1.5, 1.5]


def test_a_variant_has_a_sibling_s_row_only_when_it_names_that_draft():
    model, sibling = "any/SmolLM2-1.7B-Instruct-AWQ", "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert sibling_of(Settings(model=model)) is None and not resolve(Settings(model=model)).rows
    assert resolve(Settings(model=model, draft=sibling)).row().draft == sibling


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("3: 2.0", "3: 4.5", "row 1: lengths: the AL at draft length 3 must be at most 4"),
        ("3: 2.0", "3: .nan", "must be a number"),
        ("3: 2.0", "'1': 2.0", "repeats the key|twice"),
        ("3: 2.0", "3: 2,5", "must be a number"),
        ("my-head", "MTP", "two rows"),
        ("my-head", "ｍｔｐ.", "two rows"),
        ("version: 1", "version: 2", "reads version 1"),
        ("temperature", "temprature", "did you mean temperature"),
        ("thinking: on, ", "", "row 2 has no thinking"),
        ("rows:", "model:", "not a golden table"),
    ],
)
def test_a_bad_table_says_where(table, old, new, message):
    table.write_text(TABLE.replace(old, new))
    with pytest.raises(UserError, match=message):
        golden_file.load_rows(table)


def test_saving_replaces_one_row_and_keeps_the_rest(table):
    before = golden_file.load_rows(table)
    row = Row("small", "mtp", False, {1: 1.9}, workload="on: #1")
    golden_file.save_row(table, row)
    assert golden_file.load_rows(table) == [row, *before[1:]]
    assert table.read_text().startswith("# Measured here.\n")
    table.write_text("model: small\n")
    with pytest.raises(UserError, match="won't be rewritten"):
        golden_file.save_row(table, row)


def test_show_and_check(table, tmp_path):
    shown = run_cli("golden", "show", "0813").stdout
    assert "1.84 2.51 3.01 3.36 3.61 3.77 3.73 3.47" in " ".join(shown.split()) and "InferenceX" in shown
    config = tmp_path / "config.yaml"
    config.write_text("model: no/such\nacceptance: golden\ngolden-model: deepseek-v4-pro-0813\ndraft-length: 6\n")
    checked = run_cli("golden", "check", table, config)
    assert checked.returncode == 0 and "4 rows and 5 cells" in checked.stdout and "AL 3.77 at K = 6" in checked.stdout
    refused = run_cli("golden", "check", config, "--golden-table", table)
    assert refused.returncode == 2 and "Org/Small (draft mtp, thinking off) K=1,3" in refused.stderr


def test_a_missing_cell_stops_serve_before_it_looks_for_the_model():
    flags = ["--acceptance", "golden", "--golden-model", "deepseek-v4-pro-0813", "--draft-length", 9]
    done = run_cli("serve", "./no-such-folder", *flags)
    assert done.returncode == 2 and "K=1..8" in done.stderr and len(done.stderr.splitlines()) == 1
