"""Runs a batch: starts a cluster, and keeps it full of the lines that have no answer yet."""

import asyncio
import dataclasses
import hashlib
import json
import secrets
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import aiohttp
import uvloop

from twostroke.bench.load.measure import allow_many_sockets
from twostroke.bench.load.report import progress_bar
from twostroke.bench.load.stream import Outcome, error_message
from twostroke.checkpoint.folder import TOKENIZER_SOURCES, read_config, unreadable
from twostroke.checkpoint.hub import commit_of, resolve
from twostroke.checkpoint.tensor_index import fingerprint
from twostroke.cli.batch_input import Line, read_lines
from twostroke.cli.batch_output import Output, open_output
from twostroke.cluster import files, values
from twostroke.cluster.errors import UserError
from twostroke.cluster.settings import Settings
from twostroke.deploy.checks import check_settings
from twostroke.deploy.launch import make_cluster
from twostroke.deploy.role import configure_logging

TRIES = 5  # of a line whose connection breaks, or that finds a role missing
RETRY_SECONDS = 1.0  # before the second try; it doubles
PROGRESS_SECONDS = 10.0  # between lines of progress, where there is no terminal for a bar
MOST_OPEN = 4096

# With the model and its template, these decide the text. Workers, drafts and caches may change between runs.
_TEXT_SETTINGS = (
    "load_format", "quantize", "activations", "kv_dtype", "kernels", "acceptance", "tool_call_parser",
    "reasoning_parser",
)  # fmt: skip


def run_batch(settings: Settings, requests: Path, out: Path) -> bool:
    """True if every line has an answer."""
    configure_logging("launcher", settings.log_level)
    acceptance = check_settings(settings)
    lines = read_lines(requests)
    _check_names(settings, requests, lines)
    with open_output(out, model_digest(settings), lines) as output:
        missing = [line for line in lines if not output.has(line)]
        if len(missing) < len(lines):
            _say(f"{len(lines) - len(missing):,} of {len(lines):,} lines are already answered in {out}")
        if settings.synthetic:
            _say(f"SYNTHETIC ACCEPTANCE: {acceptance}. For benchmarks only: the text is not the model's.")
        failures = answer(settings, missing, output)
        if superseded := output.finish():
            _say(f"{superseded:,} earlier results match no line of {requests} now, and are kept in {output.old_path}")
    for reason, count in failures.most_common(5):
        _say(f"{count:,} failed: {reason}")
    print(f"{len(lines) - failures.total():,} of {len(lines):,} lines answered, {failures.total():,} failed: {out}")
    return not failures


def _check_names(settings: Settings, requests: Path, lines: Sequence[Line]) -> None:
    """A file that was written for another service would load the model only to fail on every line."""
    names = [line.model for line in lines if not line.error]
    if all(name and name not in settings.model_names for name in names):
        raise UserError(
            f"no line of {requests} asks for {' or '.join(settings.model_names)}: the first names the model "
            f"{values.shown(names[0])}. To answer under that name, give it as --served-model-name"
        )


def model_digest(settings: Settings) -> str:
    """A model from the hub counts by its commit, and a folder by what it holds, so that it may move."""
    folder = resolve(settings.model, weights=False, revision=settings.revision)
    weights = settings.load_format == "dummy" or commit_of(folder) or fingerprint(folder)
    model = [read_config(folder / "config.json"), weights, commit_of(folder) or _text_digest(folder)]
    template = settings.chat_template and files.read_text(settings.chat_template)
    described = json.dumps([model, template, *(getattr(settings, name) for name in _TEXT_SETTINGS)], sort_keys=True)
    return hashlib.sha256(described.encode()).hexdigest()[:8]


def _text_digest(folder: Path) -> str:
    """Of the tokenizer, the folder's own chat templates and its sampling defaults."""
    digest = hashlib.sha256()
    for pattern in ("generation_config.json", *TOKENIZER_SOURCES):
        for path in sorted(folder.glob(pattern)):
            try:
                digest.update(path.name.encode() + path.read_bytes())
            except OSError as error:
                raise unreadable(path, error.strerror) from None
    return digest.hexdigest()


def answer(settings: Settings, lines: Sequence[Line], output: Output) -> Counter[str]:
    """Add a result for each line. Returns the reasons of those that failed."""
    failures: Counter[str] = Counter()
    for line in lines:
        if line.error:
            output.add(line, None, line.error)
            failures[line.error[1]] += 1
    if sendable := [line for line in lines if not line.error]:
        signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell ignores it for a job in the background
        private = _private(settings)
        # A queue as long as the batches keeps them full, while the next prompts are computed.
        room = settings.decode * settings.max_running
        most_open = min(room + min(room, settings.max_queue), MOST_OPEN)
        try:
            with make_cluster(private) as cluster:
                sender = Sender(cluster.url, str(private.api_key), output, failures)
                uvloop.run(sender.send(sendable, most_open, cluster.tend))
        except KeyboardInterrupt:
            _say(f"stopped; the same command goes on from what {output.path} holds")
            raise
    return failures


class Sender:
    def __init__(self, url: str, api_key: str, output: Output, failures: Counter[str]) -> None:
        self._url, self._output, self._failures = url, output, failures
        self._headers = {"Content-Type": "application/json", "Authorization": f"Bearer {api_key}"}
        self._done = 0

    async def send(self, lines: Sequence[Line], most_open: int, tend: Callable[[], object]) -> None:
        """`tend` raises if the cluster cannot go on."""
        allow_many_sockets()
        connector, endless = aiohttp.TCPConnector(limit=0, keepalive_timeout=2), aiohttp.ClientTimeout()
        async with aiohttp.ClientSession(connector=connector, headers=self._headers, timeout=endless) as session:
            with progress_bar(self._output.path.name, len(lines)) as progress:

                async def work(queue: Iterator[Line]) -> None:
                    for line in queue:
                        progress(Outcome(error=await self._answer(session, line)))

                queue = iter(lines)
                try:
                    async with asyncio.TaskGroup() as group:
                        workers = [group.create_task(work(queue)) for _ in range(min(most_open, len(lines)))]
                        await self._watch(workers, len(lines), tend)
                except* UserError as errors:
                    raise errors.exceptions[0] from None

    async def _watch(self, workers: list[asyncio.Task[None]], total: int, tend: Callable[[], object]) -> None:
        began = reported = time.monotonic()
        while (await asyncio.wait(workers, timeout=1))[1]:
            tend()
            if not sys.stderr.isatty() and time.monotonic() - reported > PROGRESS_SECONDS:
                reported = time.monotonic()
                _say(
                    f"{self._done:,} of {total:,} lines in {reported - began:,.0f} s, {self._failures.total():,} failed"
                )

    async def _answer(self, session: aiohttp.ClientSession, line: Line) -> str | None:
        """Write the line's result. Returns why it failed, if it did."""
        reason = None
        try:
            status, request_id, body = await self._post(session, line)
            self._output.add(line, {"status_code": status, "request_id": request_id, "body": _decoded(body)})
            if status != 200:
                reason = f"HTTP {status}: {error_message(body)}"
        except aiohttp.ClientError as error:
            reason = f"the connection to the router failed: {type(error).__name__}"
            self._output.add(line, None, ("connection_failed", f"line {line.number}: {reason}"))
        self._done += 1
        self._failures.update([reason] if reason else [])
        return reason

    async def _post(self, session: aiohttp.ClientSession, line: Line) -> tuple[int, str | None, bytes]:
        """A full queue is waited out, however long that takes."""
        tries = 0
        while True:
            try:
                async with session.post(self._url + line.url, data=line.body) as response:
                    status, body = response.status, await response.read()
                tries += status != 429
                if status not in (429, 503) or tries == TRIES:
                    return status, response.headers.get("x-request-id"), body
            except aiohttp.ClientError:
                if (tries := tries + 1) == TRIES:
                    raise
            await asyncio.sleep(RETRY_SECONDS * 2 ** max(tries - 1, 0))


def _private(settings: Settings) -> Settings:
    """On loopback and under a key of its own, whatever a config file for `serve` says; and no log line a request."""
    access: dict[str, Any] = {"host": "127.0.0.1", "port": 0, "api_key": secrets.token_hex(16), "address_file": None}
    level = "warning" if settings.log_level == "info" and not settings.log_dir else settings.log_level
    return dataclasses.replace(
        settings, **access, ssl_certfile=None, ssl_keyfile=None, log_level=level, drain_timeout=1
    )


def _decoded(body: bytes) -> Any:
    try:
        return json.loads(body)
    except ValueError:
        return {"error": {"message": error_message(body)}}


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
