import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tests.support.clusters import run_cli
from twostroke.cli.main import app
from twostroke.cluster.errors import UserError


def test_the_command_trains_a_head_from_a_file(answered, tmp_path):
    prompts = tmp_path / "my prompts.txt"
    prompts.write_text("".join(f"Question {number}?\n" for number in range(30)))
    result = run_cli("draft", "train", answered.model, "--out", tmp_path / "head", "--prompts", prompts,
                     "--max-tokens", "8", "--threads", "1")  # fmt: skip
    assert result.returncode == 0, result.stderr
    assert "Answering prompts: 64/64" in result.stdout
    config = json.loads((tmp_path / "head" / "config.json").read_text())
    assert (config["format"], config["version"], config["kind"]) == ("twostroke-draft", 2, "mtp")
    assert str(Path(answered.model).parent) not in json.dumps(config)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--out", "{model}"], "holds a model that this command did not make"),
        (["--out", "{model}/config.json"], "is a file"),
        (["--out", "{model}/config.json/head"], "not a writable folder"),
        (["--prompts", "missing.txt"], "cannot read missing.txt"),
        (["--part", "3/2"], "--part must look like"),
        (["--learning-rate", "nan"], "--learning-rate must be"),
        (["--device", "tpu"], "--device must be one of"),
        (["--invented", "1.5"], "--invented must be"),
        (["--quantize", "int3"], "--quantize must be"),
        (["--start-from", "{model}"], "is not a head that this command made"),
        (["--start-from", "{model}/missing"], "config.json"),
        (["--start-from", "{model}", "--kind", "dspark"], "needs --kind mtp or eagle3"),
        (["--kind", "EAGLE3"], "it has only 2"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(tiny_model, tmp_path, arguments, cause):
    arguments = [argument.format(model=tiny_model) for argument in arguments]
    with pytest.raises(UserError, match=cause):
        command = ["draft", "train", str(tiny_model), "--out", str(tmp_path / "head"), *arguments]
        CliRunner().invoke(app, command, catch_exceptions=False)
    assert not list(tmp_path.iterdir())
