"""Runs a sweep: one result file for each point, so that a second run measures only what is missing."""

import contextlib
import dataclasses
import hashlib
import itertools
import json
import re
import secrets
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from twostroke.bench.harness import temporary_cluster
from twostroke.bench.load import report, workloads
from twostroke.bench.load.measure import RESULT_VERSION, Result, build_workload, count_requests, measure
from twostroke.bench.load.options import BenchOptions
from twostroke.bench.sweep import accuracy
from twostroke.bench.sweep.file import Arm, Sweep
from twostroke.cluster import files
from twostroke.cluster.errors import UserError
from twostroke.cluster.settings import Settings
from twostroke.deploy.config import FIELDS, changed_values
from twostroke.deploy.gpus import usable_gpus
from twostroke.deploy.role import WORKER_ROLES, workers_on_node
from twostroke.golden import lookup


@dataclass(frozen=True)
class Measurement:
    """One point of one round or, without `options`, an arm's accuracy check."""

    arm: Arm
    settings: Settings
    options: BenchOptions | None
    round: int = 1

    @property
    def label(self) -> str:
        if self.options is None:
            return f"{self.arm.name}, accuracy"
        return f"{self.arm.name}, concurrency {self.options.max_concurrency}, round {self.round}"

    @property
    def file_name(self) -> str:
        """It changes with anything that the result depends on, so an edited arm is measured again."""
        options = dataclasses.replace(self.options, skip=0).recorded() if self.options else self.arm.accuracy_max_tokens
        inputs = (self.settings.model, self.settings.draft, self.settings.golden_table)
        prompts = self.options.workload if self.options else self.arm.accuracy
        stamps = [_stamp(Path(path)) for path in (*inputs, prompts) if path and not workloads.is_built_in(str(path))]
        identity = json.dumps([self.label, public_values(self.settings), options, stamps], sort_keys=True)
        digest = hashlib.sha256(identity.encode()).hexdigest()[:10]
        return f"{re.sub(r'[^a-z0-9]+', '-', self.label.lower()).strip('-')[-80:]}-{digest}.json"


def plan(sweep: Sweep) -> list[Measurement]:
    """Round by round. Arms that share a cluster take turns at each concurrency."""
    clusters: dict[tuple[Settings, str], list[Arm]] = {}
    for arm in sweep.arms:
        clusters.setdefault(_cluster_key(arm, arm.settings), []).append(arm)

    measurements = []
    for round_number in range(1, sweep.rounds + 1):
        for arms in clusters.values():
            turn = (round_number - 1) % len(arms)
            order = arms[turn:] + arms[:turn]
            points = [Measurement(arm, arm.settings, options, round_number) for arm in order for options in arm.runs]
            measurements += sorted(points, key=lambda each: each.options.max_concurrency or 0 if each.options else 0)
            if round_number == sweep.rounds:
                measurements += [_accuracy_check(arm) for arm in arms if arm.accuracy]
    return measurements


def run(
    measurements: list[Measurement], folder: Path, *, fresh: bool = False
) -> list[tuple[Measurement, Result | None]]:
    """Measure what `folder` lacks. An arm that fails doesn't stop the others; its results come back as None."""
    if fresh:
        for each in measurements:
            (folder / each.file_name).unlink(missing_ok=True)
    saved = [(each, _saved(each, folder)) for each in measurements]
    missing = [each for each, result in saved if result is None]
    # Arms compare only on equal prompts, so a folder is finished the way it was begun.
    same_prompts = all(result.get("same_prompts") for each, result in saved if result and each.options)
    print(f"{len(measurements) - len(missing)} of {len(measurements)} results are already in {folder}", flush=True)
    for _, group in itertools.groupby(missing, key=lambda each: _cluster_key(each.arm, each.settings)):
        batch = list(group)
        with _reporting_failure(batch[0].arm.name), temporary_cluster(batch[0].settings) as url:
            for each in batch:
                with _reporting_failure(each.label):
                    result = _measure(each if same_prompts else _with_own_prompts(each), url)
                    result["same_prompts"] = same_prompts
                    files.write_text(folder / each.file_name, json.dumps(result, indent=1) + "\n")
                    print(f"{each.label}: {_headline(result)}", flush=True)
    return [(each, _saved(each, folder)) for each in measurements]


def public_values(settings: Settings) -> dict[str, object]:
    """What differs from the defaults, without keys and secrets, for a result file."""
    shown = {name: value for name, value in changed_values(settings).items() if FIELDS[name].repr}
    if settings.kv_store:  # its address may hold a password
        shown["kv_store"] = "redis" if "://" in settings.kv_store else "folder"
    return shown


def origins(results: Iterable[Result]) -> list[str]:
    """The versions and machines that measured these results, as far as they say."""
    known = (result for result in results if "twostroke_version" in result)
    return sorted({f"{result['twostroke_version']} on {result['hardware']['client']}" for result in known})


def _with_own_prompts(measurement: Measurement) -> Measurement:
    """As results without `same_prompts` were measured: each point after the prompts of all its arm's earlier ones."""
    if (options := measurement.options) is None:
        return measurement
    runs = measurement.arm.runs
    earlier = runs * (measurement.round - 1) + runs[: runs.index(options)]
    skip = options.skip + sum(each.num_prompts for each in earlier)
    return dataclasses.replace(measurement, options=dataclasses.replace(options, skip=skip))


def _salted(options: BenchOptions, settings: Settings) -> BenchOptions:
    """Under a salt of its own, a point finds nothing that another left in a cache, or another sweep in a store."""
    if settings.prefix_cache_tokens == 0:
        return options
    return dataclasses.replace(options, extra_body={**options.extra_body, "cache_salt": secrets.token_hex(8)})


def _accuracy_check(arm: Arm) -> Measurement:
    if not arm.settings.synthetic:
        return Measurement(arm, arm.settings, None)
    return Measurement(arm, dataclasses.replace(arm.settings, acceptance="real", golden_model=None), None)


def _cluster_key(arm: Arm, settings: Settings) -> tuple[Settings, str]:
    """Arms share a cluster only without a prefix cache, which the second would find full."""
    return settings, "" if settings.prefix_cache_tokens == 0 else arm.name


def _measure(measurement: Measurement, url: str) -> Result:
    settings = measurement.settings
    if measurement.options is None:
        assert measurement.arm.accuracy
        checked = accuracy.check(url, measurement.arm.accuracy, settings.api_key, measurement.arm.accuracy_max_tokens)
        result = {"version": RESULT_VERSION, **checked}
    else:
        options = _salted(measurement.options, settings)
        workload = build_workload(options)
        with report.progress_bar(measurement.label, count_requests(workload)) as progress:
            result = measure(url, options, api_key=settings.api_key, progress=progress, workload=workload)
    described = {"arm": measurement.arm.name, "round": measurement.round, "settings": public_values(settings)}
    return result | described | {"acceptance_label": lookup.resolve(settings).label, "num_gpus": _gpus(settings)}


def _gpus(settings: Settings) -> int:
    """Those that the workers use. A Slurm job's nodes are taken to be like this one."""
    here = 0 if settings.ray else len(usable_gpus(settings))
    ranks = sum(
        getattr(settings, role)
        * settings.layout(role).tp
        * (workers_on_node(settings, role, here) if settings.slurm else 1)
        for role in WORKER_ROLES
    )
    if settings.ray or settings.slurm:
        return ranks if here or settings.device == "cuda" else 0
    return min(ranks, here)


def _saved(measurement: Measurement, folder: Path) -> Result | None:
    """A result with failed requests stays on disk to be read, but counts as missing."""
    with contextlib.suppress(UserError):
        result = files.read_json(folder / measurement.file_name)
        if isinstance(result, dict) and result.get("version") == RESULT_VERSION and result.get("failed") == 0:
            return result
    return None


def _headline(result: Result) -> str:
    if result["failed"]:
        return f"{result['failed']} requests failed: {next(iter(result['failures']))}"
    if "accuracy" in result:
        return f"{result['correct']} of {result['completed']} correct"
    return f"{result['output_throughput']:,.1f} tokens/s" + (
        " (synthetic)" if result["acceptance"] == "synthetic" else ""
    )


@contextlib.contextmanager
def _reporting_failure(label: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        print(f"{label}: failed: {error}", file=sys.stderr, flush=True)


def _stamp(path: Path) -> list[tuple[str, int, int]]:
    """Tells a retrained head or an edited prompt file from the old one. Empty for a name that is no path."""
    with contextlib.suppress(OSError):
        members = sorted(path.iterdir()) if path.is_dir() else [path]
        return [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in members if file.is_file()]
    return []
