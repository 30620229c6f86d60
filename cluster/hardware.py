"""This host in a few words, for `/cluster` and for the results of benchmarks."""

import platform
import re
from pathlib import Path

import psutil


def processor_name() -> str:
    listing = Path("/proc/cpuinfo")
    named = listing.exists() and re.search(r"model name\s*: (.*)", listing.read_text())
    return " ".join(named[1].split()) if named else platform.machine()


def describe_host(gpu: str | None = None, gpus: int = 1) -> str:
    """Such as "AMD EPYC 7B13, 2 cores, 8 GiB, 4 x NVIDIA H100". The cores are those that this process may use."""
    process = psutil.Process()
    cores = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count()
    host = f"{processor_name()}, {cores} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB"
    return f"{host}, {gpus} x {gpu}" if gpu else host
