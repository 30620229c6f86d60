"""Runs a sweep: one result file for each point, so that a second run measures only what is missing."""

import contextlib
import dataclasses
import hashlib
import itertools
import json
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from twostroke.bench.load import report, workloads
from twostroke.bench.load.measure import RESULT_VERSION, Result, measure
from twostroke.bench.load.options import Options
from twostroke.bench.serving import public_values, serving
from twostroke.bench.sweep import accuracy
from twostroke.bench.sweep.file import Arm, Sweep
from twostroke.cluster import files
from twostroke.cluster.errors import UserError
from twostroke.cluster.settings import Settings
from twostroke.deploy.supervisor.gpus import usable_gpus
from twostroke.golden import lookup as golden


@dataclass(frozen=True)
class Job:
    """One point of one round or, without `options`, an arm's accuracy check."""

    arm: Arm
    settings: Settings
    options: Options | None
    round: int = 1

    @property
    def label(self) -> str:
        if self.options is None:
            return f"{self.arm.name}, accuracy"
        return f"{self.arm.name}, concurrency {self.options.max_concurrency}, round {self.round}"

    @property
    def file_name(self) -> str:
        """It changes with anything that the result depends on, so an edited arm is measured again."""
        options = dataclasses.asdict(dataclasses.replace(self.options, skip=0)) if self.options else None
        inputs = (self.settings.model, self.settings.draft, self.settings.golden_table)
        prompts = self.options.workload if self.options else self.arm.accuracy
        stamps = [_stamp(Path(path)) for path in (*inputs, prompts) if path and not workloads.is_built_in(str(path))]
        identity = json.dumps([self.label, public_values(self.settings), options, stamps], sort_keys=True)
        digest = hashlib.sha256(identity.encode()).hexdigest()[:10]
        return f"{re.sub(r'[^a-z0-9]+', '-', self.label.lower()).strip('-')[-80:]}-{digest}.json"


def plan(sweep: Sweep) -> list[Job]:
    """Round by round. Arms that share a cluster take turns at each concurrency."""
    clusters: dict[tuple[Settings, str], list[Arm]] = {}
    for arm in sweep.arms:
        clusters.setdefault(_cluster_key(arm, arm.settings), []).append(arm)

    jobs = []
    for round_number in range(1, sweep.rounds + 1):
        for arms in clusters.values():
            turn = (round_number - 1) % len(arms)
            points = [job for arm in arms[turn:] + arms[:turn] for job in _points(arm, round_number)]
            jobs += sorted(points, key=lambda job: job.options.max_concurrency or 0 if job.options else 0)
            if round_number == sweep.rounds:
                jobs += [_accuracy_job(arm) for arm in arms if arm.accuracy]
    return jobs


def run(jobs: list[Job], folder: Path, *, fresh: bool = False) -> list[tuple[Job, Result | None]]:
    """Measure what `folder` lacks. An arm that fails doesn't stop the others; its results come back as None."""
    if fresh:
        for job in jobs:
            (folder / job.file_name).unlink(missing_ok=True)
    missing = [job for job in jobs if _saved(job, folder) is None]
    print(f"{len(jobs) - len(missing)} of {len(jobs)} results are already in {folder}", flush=True)
    for _, group in itertools.groupby(missing, key=lambda job: _cluster_key(job.arm, job.settings)):
        batch = list(group)
        with _reporting_failure(batch[0].arm.name), serving(batch[0].settings) as url:
            for job in batch:
                with _reporting_failure(job.label):
                    result = _run_job(job, url)
                    files.write_text(folder / job.file_name, json.dumps(result, indent=1) + "\n")
                    print(f"{job.label}: {_headline(result)}", flush=True)
    return [(job, _saved(job, folder)) for job in jobs]


def _points(arm: Arm, round_number: int) -> Iterator[Job]:
    """Each point has prompts that this arm has not sent before, and the same ones as in a like arm."""
    skip = (round_number - 1) * sum(options.num_prompts for options in arm.runs)
    for options in arm.runs:
        yield Job(arm, arm.settings, dataclasses.replace(options, skip=options.skip + skip), round_number)
        skip += options.num_prompts


def _accuracy_job(arm: Arm) -> Job:
    if not arm.settings.synthetic:
        return Job(arm, arm.settings, None)
    return Job(arm, dataclasses.replace(arm.settings, acceptance="real", golden_model=None), None)


def _cluster_key(arm: Arm, settings: Settings) -> tuple[Settings, str]:
    """Arms share a cluster only without a prefix cache, where the second would find the first one's prompts."""
    return settings, "" if settings.prefix_cache_tokens == 0 else arm.name


def _run_job(job: Job, url: str) -> Result:
    settings = job.settings
    if job.options is None:
        assert job.arm.accuracy
        result = {"version": RESULT_VERSION, **accuracy.check(url, job.arm.accuracy, settings.api_key)}
    else:
        with report.progress_bar(job.label, job.options.num_prompts) as progress:
            result = measure(url, job.options, api_key=settings.api_key, progress=progress)
    described = {"arm": job.arm.name, "round": job.round, "settings": public_values(settings)}
    return result | described | {"acceptance_label": golden.resolve(settings).label, "num_gpus": _gpus(settings)}


def _gpus(settings: Settings) -> int:
    ranks = (settings.prefill + settings.decode) * settings.tp
    if settings.ray:
        return ranks if settings.device == "cuda" else 0
    return min(ranks, len(usable_gpus(settings)))


def _saved(job: Job, folder: Path) -> Result | None:
    """A result with failed requests stays on disk to be read, but counts as missing."""
    with contextlib.suppress(UserError):
        result = files.read_json(folder / job.file_name)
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
