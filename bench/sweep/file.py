"""Reads a sweep file, and checks every arm as far as that is possible without loading weights."""

import dataclasses
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from twostroke.bench.load import workloads
from twostroke.bench.load.measure import build_workload
from twostroke.bench.load.options import MAX_COUNT, MAX_TOKENS, TRACE_OPTIONS, BenchOptions, parse_options
from twostroke.bench.sweep import accuracy
from twostroke.cluster import files, values
from twostroke.cluster.errors import UserError
from twostroke.cluster.settings import Settings
from twostroke.deploy import checks, config

VERSION = 1
MAX_ROUNDS = 100
MIN_PROMPTS = 8

_ARM_KEYS = ("name", "concurrency", "prompts_per_stream", "bench", "accuracy", "accuracy_max_tokens")
_SWEEP_KEYS = ("version", "rounds", "arms")


@dataclass(frozen=True)
class Arm:
    name: str
    settings: Settings
    runs: tuple[BenchOptions, ...]  # one for each concurrency
    accuracy: Path | None
    accuracy_max_tokens: int | None = None


@dataclass(frozen=True)
class Sweep:
    arms: tuple[Arm, ...]
    rounds: int


def read_sweep(path: Path, *, prompts: bool = True) -> Sweep:
    """Any key but `version`, `rounds` and `arms` is a default for every arm. Errors of all arms come together.

    Without `prompts`, the files of prompts, traces and questions need not be there.
    """
    top = files.normal_mapping(files.read_yaml(path), str(path))
    values.check_version(top, VERSION, str(path))
    values.check_keys(top, [*_SWEEP_KEYS, *_ARM_KEYS[1:], *config.FIELDS], str(path))
    rounds = values.parse(int, top.get("rounds", 1), f"{path}: rounds", 1, MAX_ROUNDS)
    entries = top.get("arms")
    if isinstance(entries, dict):  # name: settings
        entries = [
            files.normal_mapping(arm or {}, f"{path}, arm {name}") | {"name": name} for name, arm in entries.items()
        ]
    if not isinstance(entries, list) or not entries:
        raise UserError(f"{path} needs `arms`: a list of the configurations to measure")

    shared = {key: value for key, value in top.items() if key not in _SWEEP_KEYS}
    arms: list[Arm] = []
    problems: dict[str, str] = {}  # a mistake in a shared setting is told once
    for number, entry in enumerate(entries, start=1):
        source = f"{path}, arm {number}"
        try:
            arm = _arm(files.normal_mapping(entry, source), shared, path.parent, source, prompts)
            if any(arm.name == other.name for other in arms):
                raise UserError(f"{source}: another arm has the name {arm.name!r}")
            arms.append(arm)
        except UserError as error:
            reason = str(error).removeprefix(source)
            problems.setdefault(reason, str(error) if reason != str(error) else f"{source}: {error}")
    if problems:
        raise UserError("\n".join(problems.values()))
    return Sweep(tuple(arms), rounds)


def check_models(sweep: Sweep) -> None:
    """Apart from reading, since it may fetch configs from the hub."""
    for arm in sweep.arms:
        try:
            checks.fetch_model(arm.settings, weights=False)
        except UserError as error:
            raise UserError(f"arm {arm.name}: {error}") from None


def _arm(own: dict[str, Any], shared: dict[str, Any], folder: Path, source: str, prompts: bool) -> Arm:
    values.check_keys(own, [*_ARM_KEYS, *config.FIELDS], source)
    merged = shared | own
    flags = config.parse_values({key: value for key, value in merged.items() if key not in _ARM_KEYS}, source)
    settings = config.load_settings(None, flags)
    checks.check_settings(settings)
    if settings.chat_template is not None:
        files.read_text(settings.chat_template)
    if settings.rank_hosts:
        raise UserError("rank_hosts is for a worker that is started by hand; `ray` and `slurm` choose the hosts")
    if settings.draft.startswith((".", "/")) and not Path(settings.draft).is_dir():
        raise UserError(f"draft folder {settings.draft} does not exist")

    bench: dict[str, Any] = {}
    for section in (shared.get("bench"), own.get("bench")):
        bench |= files.normal_mapping(section or {}, f"{source}: bench")
    if "max_concurrency" in bench:
        raise UserError("a sweep sets max_concurrency itself: list the values under `concurrency`")
    options = parse_options(bench, f"{source}: bench")
    if not workloads.is_built_in(options.workload):
        options = dataclasses.replace(options, workload=str(_locate(options.workload, folder)))
    if prompts and options.recorded().keys() & set(TRACE_OPTIONS) and not os.path.exists(options.workload):
        raise UserError(f"there are no traces at {options.workload}, beside the sweep file or here")
    if prompts:
        build_workload(dataclasses.replace(options, num_prompts=1))

    per_stream = values.parse(int, merged.get("prompts_per_stream", 4), "prompts_per_stream", 1, 1000)
    runs = tuple(
        dataclasses.replace(
            options,
            max_concurrency=streams,
            num_prompts=options.num_prompts if "num_prompts" in bench else max(MIN_PROMPTS, per_stream * streams),
        )
        for streams in _concurrencies(merged.get("concurrency"))
    )
    if short := [run for run in runs if run.num_prompts < (run.max_concurrency or 0)]:
        raise UserError(f"num_prompts {short[0].num_prompts} cannot fill a concurrency of {short[0].max_concurrency}")

    questions = _locate(values.parse(str, merged["accuracy"], "accuracy"), folder) if merged.get("accuracy") else None
    if questions and prompts:
        accuracy.read_questions(questions)
    longest = merged.get("accuracy_max_tokens")
    if longest is not None:
        what = "accuracy_max_tokens"
        longest = values.parse(int, values.without_unit(str(longest), what, of_bytes=False), what, 1, MAX_TOKENS)
    described = ", ".join(f"{key} {own[key]}" for key in own if key in config.FIELDS and config.FIELDS[key].repr)
    name = values.parse(str, own["name"], "name") if own.get("name") is not None else described or "default"
    return Arm(" ".join(name.split()), settings, runs, questions, longest)


def _concurrencies(given: Any) -> list[int]:
    items = given if isinstance(given, list) else re.findall(r"[^\s,;]+", "" if given is None else str(given))
    if not items:
        raise UserError("no concurrency: give a list such as [1, 4, 16]")
    return sorted({values.parse(int, item, "concurrency", 1, MAX_COUNT) for item in items})


def _locate(name: str, folder: Path) -> Path:
    """Beside the sweep file, or else as the shell would find it."""
    path = Path(name).expanduser()
    return folder / path if (folder / path).exists() else path
