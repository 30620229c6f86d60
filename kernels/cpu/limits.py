"""Measures what this machine can do at best, for benchmarks to compare with."""

import time
from typing import Any, NamedTuple

import torch

from twostroke.kernels.cpu.backend import CpuKernels
from twostroke.kernels.cpu.gemm import multiply
from twostroke.kernels.cpu.memory import lazy_zeros
from twostroke.kernels.cpu.native import pointer_like, prefetch
from twostroke.kernels.cpu.processor import FAST_BF16_DOT, PANEL, TILE, usable_cores
from twostroke.kernels.cpu.tape import Call
from twostroke.kernels.cpu.tiles import BLOCK, STRIP
from twostroke.kernels.cpu.vector import WIDTH, load, spread, store

READ_BYTES = 2**30  # well beyond the caches
PIECE = 2**18  # floats in an item
BLOCKS, REPEATS, ROUNDS = 4, 1000, 5


class ReadArgs(NamedTuple):
    source: Any
    streams: int  # read side by side; some processors need several to reach their bandwidth


def read_piece(arguments: Any, item: int, previous: int, scratch: Any) -> None:
    a = arguments[0]
    length, sums = PIECE // a.streams, spread(0.0)
    for at in range(item * PIECE, item * PIECE + length, WIDTH):
        line = spread(0.0)
        for stream in range(a.streams):
            prefetch(a.source + (at + stream * length + 1024))
            line = line + load(a.source, at + stream * length)
        sums = sums + line
    store(scratch, 0, sums)


class MultiplyArgs(NamedTuple):
    panel: Any
    coding: None = None


def multiply_in_cache(arguments: Any, item: int, previous: int, scratch: Any) -> None:
    panel = arguments[0].panel
    staged = pointer_like(scratch + TILE * STRIP, panel)
    for _ in range(REPEATS):
        multiply(arguments[0].coding, TILE, staged, scratch, panel, scratch, BLOCKS, panel, 0, scratch)


def _best_seconds(kernels: CpuKernels, call: Call) -> float:
    times = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        kernels.submit(call)
        times.append(time.perf_counter() - start)
    return min(times)


def measure() -> tuple[float, float]:
    """Bytes/s read from memory, and FLOP/s of the default GEMM on data in the first-level cache."""
    kernels, cores = CpuKernels(), usable_cores()
    source = lazy_zeros((READ_BYTES // 4,), torch.float32, huge=True).fill_(1)
    reads = [Call(read_piece, ReadArgs(source, streams), len(source) // PIECE, 4 * WIDTH) for streams in (1, 2, 4)]
    bandwidth = READ_BYTES / min(_best_seconds(kernels, call) for call in reads)
    panel = torch.zeros(BLOCKS * BLOCK * PANEL, dtype=torch.bfloat16 if FAST_BF16_DOT else torch.float32)
    gemms = Call(multiply_in_cache, MultiplyArgs(panel), 16 * cores, 4 * TILE * (STRIP + BLOCKS * BLOCK))
    return bandwidth, 2 * TILE * len(panel) * REPEATS * gemms.items / _best_seconds(kernels, gemms)
