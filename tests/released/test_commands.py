"""The release's commands, flags, environment variables, make targets and public Python names."""

import argparse
import dataclasses
import importlib.metadata
import inspect
import re
import runpy
import typing

import pytest
import typer
from typer.core import TyperCommand, TyperGroup

from tests.released.stored_files import STORED
from tests.released.surface import assert_still_offered
from tests.support.checkout import REPOSITORY
from tests.support.clusters import run_cli
from twostroke.cluster.errors import UserError
from twostroke.cluster.settings import Settings
from twostroke.deploy.launch import make_cluster

MODULES = [f"twostroke.bench.{name}" for name in ("divergence", "draft_lengths", "gpu", "peers", "router_load")]
TOOL_CALL_PARSERS = "auto none hermes qwen3_coder llama3_json mistral glm45 deepseek_v3 deepseek_v31"
REASONING_PARSERS = "auto none think deepseek_r1 deepseek_v3 glm45 qwen3 mistral"
MAKE_TARGETS = (
    "help install serve test lint format chaos fuzz-api test-lm-eval test-ray test-slurm test-gpu bench-gpu "
    "compile-gpu bench-peers"
)
DEPLOYMENT_FILES = (
    "Dockerfile scripts/install-torch.sh bench/sweeps/default.yaml bench/sweeps/draft_lengths.yaml "
    "deploy/cluster.yaml deploy/cluster-aws.yaml deploy/grafana.json deploy/ray-node.sh deploy/slurm/serve.sbatch "
    "deploy/slurm/sweep.sbatch"
)


class Parser(BaseException):
    """Carries a program's parser out of it, before it has read its arguments."""


@pytest.fixture
def parser_of(monkeypatch):
    def hand_over(parser, *arguments, **options):
        raise Parser(parser)

    monkeypatch.setattr(argparse.ArgumentParser, "parse_known_args", hand_over)
    monkeypatch.setattr(TyperCommand, "main", hand_over)
    monkeypatch.setattr(TyperGroup, "main", hand_over)

    def run(program, *arguments, **options):
        with pytest.raises(Parser) as caught:
            program(*arguments, **options)
        return caught.value.args[0]

    return run


def as_typed(default):
    """One spelling for a default, whichever type a parser gives it."""
    if isinstance(default, list | tuple):
        return ",".join(map(as_typed, default))
    return str(default).removesuffix(".0")


def flag_facts(takes_value, default, choices):
    facts = {"takes a value" if takes_value else "switch", *(f"choice {choice}" for choice in choices)}
    return facts if default is None else facts | {f"default {as_typed(default)}"}


def argparse_flags(parser):
    for action in parser._actions:
        if action.dest != "help":
            yield (
                action.option_strings,
                action.required,
                flag_facts(action.nargs != 0, action.default, action.choices or ()),
            )


def typer_flags(command):
    context = typer.Context(command)
    for parameter in command.params:
        is_option = parameter.param_type_name == "option"
        shown = is_option and not parameter.hidden
        listed = re.search(r"\w+(\|\w+)+", parameter.get_help_record(context)[0]) if shown else None
        facts = flag_facts(
            not (is_option and parameter.is_flag), parameter.default, listed[0].split("|") if listed else ()
        )
        facts |= {f"env {parameter.envvar}"} if parameter.envvar else set()
        facts |= {"repeats"} if parameter.multiple or parameter.nargs == -1 else set()
        if "--install-completion" not in parameter.opts and "--show-completion" not in parameter.opts:
            yield parameter.opts + parameter.secondary_opts if is_option else [], parameter.required, facts


def describe(title, parser):
    """A section for this command and for each one beneath it."""
    flags = argparse_flags(parser) if isinstance(parser, argparse.ArgumentParser) else typer_flags(parser)
    names, needed, position = {}, [], 0
    for spellings, required, facts in flags:
        position += not spellings
        spellings = spellings or [f"argument {position}"]
        names |= dict.fromkeys(spellings, facts)
        needed += spellings[:1] if required else []
    sections = {title: names | {"needs": [", ".join(sorted(needed)) or "nothing"]}}
    for name, command in getattr(parser, "commands", {}).items():
        sections |= describe(f"{title} {name}", command)
    return sections


def test_commands_and_their_flags(parser_of):
    (script,) = importlib.metadata.entry_points(group="console_scripts", name="twostroke")
    assert_still_offered("commands", describe("twostroke", parser_of(script.load())))


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_modules_and_their_flags(parser_of):
    sections = {}
    for module in MODULES:
        sections |= describe(f"python -m {module}", parser_of(runpy.run_module, module, run_name="__main__"))
    assert_still_offered("modules", sections)


def test_make_targets_and_deployment_files():
    makefile = (REPOSITORY / "Makefile").read_text()
    for target in MAKE_TARGETS.split():
        assert re.search(rf"^{target}:", makefile, re.MULTILINE), target
    for variable in ("MODEL", "ARGS", "PYTHON", "VENV", "GPU_PYTHON"):
        assert f"$({variable})" in makefile
    for path in DEPLOYMENT_FILES.split():
        assert (REPOSITORY / path).is_file(), path


def words_of(annotation):
    if typing.get_origin(annotation) is typing.Literal:
        return typing.get_args(annotation)
    return [word for part in typing.get_args(annotation) for word in words_of(part)]


def test_python_names_and_the_settings_behind_the_flags():
    """The flags of `serve` and of the roles take their defaults and choices from `Settings`."""
    settings, hints = {}, typing.get_type_hints(Settings)
    for name in inspect.signature(Settings).parameters:
        choices = [word for word in words_of(hints[name]) if getattr(Settings(**{name: word}), name) == word]
        settings[name] = {f"default {getattr(Settings(), name)!r}", *(f"choice {word}" for word in choices)}
    assert_still_offered("settings", {"Settings": settings})


def test_settings_are_a_frozen_dataclass_that_refuses_with_a_user_error():
    settings = dataclasses.replace(Settings("a/b"), draft_length="3", acceptance="2.5", port_range="29000-29009")
    assert (settings.model_name, settings.synthetic, settings.ports) == ("a/b", True, range(29000, 29010))
    assert list(settings.draft_schedule.lengths) == [3]
    with pytest.raises(dataclasses.FrozenInstanceError):
        settings.port = 1
    with pytest.raises(UserError, match="--port"):
        Settings(port=70000)
    assert issubclass(UserError, Exception)
    inspect.signature(make_cluster).bind(settings=settings)


def refusal(*arguments, **environment):
    done = run_cli(*arguments, env=environment)
    assert done.returncode == 2, done.stdout + done.stderr
    return done.stderr


def test_choices_that_only_a_refusal_lists(tmp_path):
    router = ("router", STORED / "model", "--port", 0, "--router", f"ipc://{tmp_path}/router")
    (sweep := tmp_path / "sweep.yaml").write_text("{model: m, concurrency: 1, arms: [{bench: {workload: wrong}}]}")
    for arguments, choices in {
        (*router, "--tool-call-parser", "wrong"): TOOL_CALL_PARSERS,
        (*router, "--reasoning-parser", "wrong"): REASONING_PARSERS,
        ("sweep", sweep, "--check"): "chat coding mixed long random agentic",
    }.items():
        assert set(choices.split()) <= set(re.findall(r"\w+", refusal(*arguments)))


def test_the_secret_and_the_visible_gpus_come_from_the_environment():
    serve = ("serve", STORED / "model", "--port", 0)
    assert "secret" in refusal(*serve, TWOSTROKE_SECRET="too short")
    assert "CUDA_VISIBLE_DEVICES" in refusal(*serve, "--device", "cuda", CUDA_VISIBLE_DEVICES="")
