"""Starts and stops the servers of the peers benchmark, each as its own users would start it."""

import contextlib
import ctypes.util
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from twostroke.bench.peers.llama import LLAMA, server_command
from twostroke.cluster.errors import UserError
from twostroke.deploy.cluster import is_healthy

START_TIMEOUT = 900.0  # seconds; vLLM compiles for minutes
OURS = {
    "twostroke": (),
    "twostroke-no-draft": ("--draft", "none"),
    "twostroke-int8": ("--quantize", "int8"),
    "twostroke-prefill0": ("--prefill", "0"),
    "twostroke-int4": ("--quantize", "int4"),
    "twostroke-int4-no-draft": ("--quantize", "int4", "--draft", "none"),
}
VLLM = ("vllm", "vllm-preloaded")
NAMES = (*OURS, *LLAMA, *VLLM)


@dataclass(frozen=True)
class Setup:
    model: str
    model_folder: Path
    sibling_folder: Path | None  # the smaller model that the golden table names
    serve_args: Sequence[str]
    vllm_args: Sequence[str]
    llama_env: Path | None
    vllm_env: Path | None
    work_folder: Path  # for logs and converted weights


class ServerProcess:
    def __init__(self, name: str, process: subprocess.Popen[bytes], url: str) -> None:
        self.name, self.url = name, url
        self._process = process

    def processes(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.Error):
            root = psutil.Process(self._process.pid)
            return [root, *root.children(recursive=True)]
        return []

    def pause(self) -> None:
        """A waiting peer must not spin. Ours would take a pause for a death, and stay idle instead."""
        if self.name not in OURS:
            self._signal(signal.SIGSTOP)

    def resume(self) -> None:
        if self.name not in OURS:
            self._signal(signal.SIGCONT)

    def stop(self) -> None:
        self._process.terminate()
        self.resume()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(20)
        self._signal(signal.SIGKILL)
        self._process.wait()

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)


@contextlib.contextmanager
def started(name: str, setup: Setup, streams: int) -> Iterator[ServerProcess]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command, environment = _command(name, setup, streams, str(port))
    log_path = setup.work_folder / f"{name}-{streams}.log"
    with log_path.open("wb") as log:
        process = subprocess.Popen(
            command,
            stdout=log,
            stderr=log,
            env={**os.environ, **environment},
            process_group=0,
            stdin=subprocess.DEVNULL,
        )
    server = ServerProcess(name, process, f"http://127.0.0.1:{port}")
    try:
        deadline = time.monotonic() + START_TIMEOUT
        while not is_healthy(server.url):
            if process.poll() is not None or time.monotonic() > deadline:
                raise UserError(f"{name} did not start; see {log_path}")
            time.sleep(0.05)
        yield server
    finally:
        server.stop()


def _command(name: str, setup: Setup, streams: int, port: str) -> tuple[list[str], Mapping[str, str]]:
    if name in OURS:
        serve = [sys.executable, "-P", "-m", "twostroke.cli.main", "serve", setup.model, "--port", port]
        return [*serve, *setup.serve_args, *OURS[name]], {}
    if name in LLAMA:
        assert setup.llama_env
        models = setup.model_folder, setup.sibling_folder
        command = server_command(setup.llama_env, LLAMA[name], *models, streams, setup.work_folder)
        return [*command, "--host", "127.0.0.1", "--port", port], {}
    assert setup.vllm_env
    server = [str(setup.vllm_env / "bin/python"), "-P", "-m", "vllm.entrypoints.openai.api_server"]
    flags = ["--host", "127.0.0.1", "--port", port, "--dtype", vllm_dtype(), "--max-model-len", "4096"]
    command = [*server, "--model", str(setup.model_folder), *flags, *setup.vllm_args]
    return command, _vllm_environment(name, setup.vllm_env)


def check_environment(environment: Path | None, flag: str) -> None:
    if not (environment and (environment / "bin/python").exists()):
        raise UserError(f"{flag} must name a virtual environment; docs/bench.md says how to make it")


def vllm_dtype() -> str:
    """Without the instructions for it, torch emulates bfloat16, and vLLM is several times faster in float32."""
    from twostroke.kernels.cpu.processor import HAS_BF16_DOT, IS_X86  # imports torch, which takes seconds

    return "float32" if IS_X86 and not HAS_BF16_DOT else "bfloat16"


def _vllm_environment(name: str, root: Path) -> dict[str, str]:
    environment = {
        "PATH": f"{root / 'bin'}{os.pathsep}{os.environ.get('PATH', '')}",
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "HF_HUB_OFFLINE": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_CPU_KVCACHE_SPACE": "2",
        "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, sorted(os.sched_getaffinity(0)))),
    }
    if name == "vllm-preloaded":  # as vLLM's guide to CPUs advises
        tcmalloc, openmp = ctypes.util.find_library("tcmalloc_minimal"), root / "lib/libiomp5.so"
        if not tcmalloc or not openmp.exists():
            raise UserError(f"{name} needs tcmalloc (Debian's libtcmalloc-minimal4) and {openmp}")
        environment["LD_PRELOAD"] = f"{tcmalloc}:{openmp}"
    return environment
