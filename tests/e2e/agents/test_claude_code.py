"""The real Claude Code, with the settings of docs/agents.md."""

import json

import pytest

from tests.e2e.agents.task import call, documented, playing, run

pytestmark = pytest.mark.hosts


def test_it_mends_a_file(model, tmp_path):
    (tmp_path / "work").mkdir()
    (path := tmp_path / "work/sum.txt").write_text("2 + 2 = 5\n")
    options = ["--print", "--output-format=json", "--permission-mode=acceptEdits"]
    with playing(
        model,
        f"Read it.</think>{call('Read', file_path=str(path))}",
        f"Wrong.</think>{call('Edit', file_path=str(path), old_string='5', new_string='4')}",
        "Good.</think>It is mended.",
    ) as prompts:
        outcome = json.loads(run(tmp_path, documented(model, "Claude Code", "sh"), "claude", *options, "Mend sum.txt"))
    assert outcome["result"] == "It is mended." and path.read_text() == "2 + 2 = 4\n"
    assert "<think>Read it.</think>" in prompts[1] and "2 + 2 = 5" in prompts[1]
    assert outcome["modelUsage"]["scripted"]["contextWindow"] == model.model.max_model_len
    assert prompts[2].startswith(prompts[0].removesuffix("\n")), "the prefix cache would miss"
