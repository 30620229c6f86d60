"""The real Codex CLI, with the settings of docs/agents.md."""

import json
from itertools import pairwise

import pytest

from tests.e2e.agents.task import KEY, call, documented, playing, run

pytestmark = pytest.mark.hosts

NO_TELEMETRY = ["analytics.enabled=false", 'otel.metrics_exporter="none"', "check_for_update_on_startup=false"]
PATCH = "*** Begin Patch\n*** Update File: sum.txt\n@@\n-2 + 2 = 5\n+2 + 2 = 4\n*** End Patch\n"


def custom_call(name, text):
    """As the tool's grammar has a model write it."""
    return f'<tool_call>\n{{"name": "{name}", "arguments": <tool_input>{text}</tool_input>'


@pytest.fixture
def codex(model, tmp_path):
    """codex(ARGUMENT...) runs `codex exec` beside sum.txt, and returns what it said to the user."""
    (tmp_path / "home/.codex").mkdir(parents=True)
    (tmp_path / "home/.codex/config.toml").write_text(documented(model, "Codex", "toml"))
    (tmp_path / "work").mkdir()
    (tmp_path / "work/sum.txt").write_text("2 + 2 = 5\n")

    options = ["--json", "--skip-git-repo-check", "--sandbox=workspace-write", *(f"-c{each}" for each in NO_TELEMETRY)]

    def run_codex(*arguments, exports=documented(model, "Codex", "sh")):
        output = run(tmp_path, exports, "codex", "exec", *options, *arguments)
        events = [json.loads(line) for line in output.splitlines()]
        assert events[-1]["type"] == "turn.completed" and "error" not in [event["type"] for event in events], events
        items = [event["item"] for event in events if event["type"] == "item.completed"]
        return [item["text"] for item in items if item["type"] == "agent_message"]

    return run_codex


def test_it_mends_a_file_and_takes_a_second_question(model, codex, tmp_path):
    with playing(
        model,
        f"<think>Read it.</think>Let me look.{call('exec_command', cmd='cat sum.txt')}{call('goals__get_goal')}",
        call("exec_command", cmd="sed -i s/5/4/ sum.txt && rev sum.txt"),
        "It is mended: 四.",
        "You are welcome.",
    ) as prompts:
        assert codex("Mend sum.txt") == ["Let me look.", "It is mended: 四."]
        assert codex("resume", "--last", "Thanks") == ["You are welcome."]
    assert (tmp_path / "work/sum.txt").read_text() == "2 + 2 = 4\n"
    assert "<think>Read it.</think>Let me look." in prompts[1] and "2 + 2 = 5" in prompts[1]
    assert '"goal":null' in prompts[1], "the call of a namespace's tool did not reach it"
    assert "4 = 2 + 2" in prompts[2] and "It is mended: 四." in prompts[3]
    assert all(later.startswith(earlier) for earlier, later in pairwise(prompts)), "the prefix cache would miss"


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("gpt-5.5", custom_call("apply_patch", PATCH)),
        ("gpt-6-sol", custom_call("functions__exec", f"text(await tools.apply_patch({json.dumps(PATCH)}));")),
    ],
    ids=["a patch", "code in additional_tools"],
)
def test_it_runs_custom_tools_that_have_grammars(model, codex, tmp_path, name, edit):
    with playing(model, f"Wrong.</think>{edit}", "Good.</think>Mended.") as prompts:
        assert codex("--model", name, "Mend sum.txt") == ["Mended."]
    assert prompts[0].endswith("<think>\n") and model.history[0].params.grammar
    assert (tmp_path / "work/sum.txt").read_text() == "2 + 2 = 4\n"


def test_its_own_provider_needs_only_the_url_and_turns_from_websockets_at_once(model, codex, tmp_path):
    (tmp_path / "home/.codex/config.toml").write_text(f'model = "scripted"\nopenai_base_url = "{model.url}/v1"')
    with playing(model, call("exec_command", cmd="cat sum.txt"), "It is wrong.") as prompts:
        assert codex("Check sum.txt", exports=f"export CODEX_API_KEY={KEY}") == ["It is wrong."]
    assert "2 + 2 = 5" in prompts[1]


def test_it_sums_up_a_history_that_outgrows_the_context(model, codex):
    with playing(model, call("exec_command", cmd="seq 5000"), "We counted to 5000.", "Done.") as prompts:
        assert codex("-cmodel_context_window=20000", "Count")[-1] == "Done."
    assert "\n4999\n" in prompts[1] and "\n4999\n" not in prompts[2] and "We counted to 5000." in prompts[2]


def test_under_its_own_provider_a_long_history_is_refused_with_the_way_round(model, codex, tmp_path):
    (tmp_path / "home/.codex/config.toml").write_text(f'model = "scripted"\nopenai_base_url = "{model.url}/v1"')
    with playing(model, call("exec_command", cmd="seq 5000")), pytest.raises(AssertionError, match="`model_provider`"):
        codex("-cmodel_context_window=20000", "Count", exports=f"export CODEX_API_KEY={KEY}")


def test_it_recognises_a_prompt_that_is_too_long(model, codex, tmp_path):
    (tmp_path / "long.txt").write_text("z" * 2 * model.model.max_model_len)
    with pytest.raises(AssertionError, match="ran out of room in the model's context window"):
        codex("-", exports=documented(model, "Codex", "sh") + "exec < ../long.txt")
