"""Files laid out as InferenceX's are, with made-up models and figures. Its conditions stand only in comments."""

import pytest

from twostroke.cluster.errors import UserError
from twostroke.cluster.settings import Settings
from twostroke.golden.lookup import resolve
from twostroke.golden.table import Row, load_rows

SHARED_CONDITIONS = """\
# Run: https://example.org/runs/1
# dataset: short-stories | temperature: 0.9 | top_p: 0.8 | top_k: 30 | output_len: 512
# thinking_on chat_template_kwargs: {"thinking": true, "reasoning_effort": "low"}
# Taken on heron-2.5 (one GPU, vLLM EAGLE3).
#
heron-2.5:
  thinking_on:
    1: 1.50
    2: 2.25
    3: 2.00
  thinking_off:
    1: 1.75
"""
CONDITIONS_BY_MODE = """\
# Run: https://example.org/runs/2
# dataset: sums | top_p: 0.7 | output_len: 64
# thinking_on: temperature=1.1, chat_template_kwargs: {"thinking": true}
# thinking_off: temperature=0.3, chat_template_kwargs: {"thinking": false}
# Taken on wren (one GPU, vLLM DSpark, draft: Org/Wren-DSpark).
wren:
  thinking_on:
    1: 1.25
  thinking_off:
    1: 1.5
"""
SHORT_NAMES = """\
# thinking_on  : temp 1.2 top_p 0.6 top_k 10 presence_penalty 0.0 | chat_template_kwargs: {"enable_thinking": true}
# thinking_off : temp 0.4 top_p 0.5 top_k 15 presence_penalty 1.5 | chat_template_kwargs: {"enable_thinking": false}
crane:
  thinking_on: {1: 1.1}
  thinking_off: {1: 1.2}
"""


def rows_of(folder, name, text):
    (folder / name).write_text(text)
    return load_rows(folder / name)


def test_conditions_for_both_modes(tmp_path):
    conditions = (0.9, 0.8, 30, None, "short-stories", 512, "https://example.org/runs/1")
    assert rows_of(tmp_path, "heron_mtp.yaml", SHARED_CONDITIONS) == [
        Row("heron-2.5", "eagle3", True, {1: 1.5, 2: 2.25, 3: 2.0}, *conditions),
        Row("heron-2.5", "eagle3", False, {1: 1.75}, *conditions),
    ]


def test_conditions_for_each_mode(tmp_path):
    shared = (0.7, None, None, "sums", 64, "https://example.org/runs/2")
    assert rows_of(tmp_path, "wren.yaml", CONDITIONS_BY_MODE) == [
        Row("wren", "dspark", True, {1: 1.25}, 1.1, *shared),
        Row("wren", "dspark", False, {1: 1.5}, 0.3, *shared),
    ]


@pytest.mark.parametrize(("name", "draft"), [("crane_mtp.yaml", "mtp"), ("crane.yaml", "any")])
def test_short_names_and_a_draft_that_only_the_files_name_tells(tmp_path, name, draft):
    assert rows_of(tmp_path, name, SHORT_NAMES) == [
        Row("crane", draft, True, {1: 1.1}, 1.2, 0.6, 10, 0.0),
        Row("crane", draft, False, {1: 1.2}, 0.4, 0.5, 15, 1.5),
    ]


def test_a_folder_with_two_drafts_of_one_kind_serves_as_a_table(tmp_path):
    (tmp_path / "README.md").write_text("Not a table.")
    (tmp_path / "heron_eagle3.yaml").write_text(SHARED_CONDITIONS)
    (tmp_path / "heron_eagle3_wide.yaml").write_text(SHARED_CONDITIONS.replace("2.25", "2.75"))
    flags = {
        "acceptance": "golden",
        "golden_table": str(tmp_path),
        "golden_model": "Org/Heron-2.5",
        "draft_length": "2",
    }
    for draft, length in (("eagle3", 2.25), ("heron_eagle3_wide", 2.75)):
        assert resolve(Settings(model="any", golden_draft=draft, **flags)).synthetic_length(2) == length


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [("thinking_off:\n", "thinking_of:\n", "did you mean thinking_off"), ("2.25", "3.25", "thinking_on.*at most 3")],
)
def test_a_bad_file_says_where(tmp_path, old, new, message):
    with pytest.raises(UserError, match=message):
        rows_of(tmp_path, "heron.yaml", SHARED_CONDITIONS.replace(old, new))
