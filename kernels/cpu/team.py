"""Runs a tape on several threads, in one parallel region.

Each call's items are dealt out evenly, and a thread that has done its own takes the others'. So nothing waits for a
helper that is asleep or has lost its core, unless it is in the middle of an item. Threads split outputs, never sums:
who does an item does not change its result.
"""

import ctypes
import functools
import os
import threading
import time
from typing import Any

import numpy as np
from numba import types

from twostroke.kernels.cpu.compiler import compile_function, inline
from twostroke.kernels.cpu.core_sharing import SEATS, CoreSharing
from twostroke.kernels.cpu.memory import lazy_bytes
from twostroke.kernels.cpu.native import (
    atomic_add,
    atomic_read,
    atomic_swap,
    call_kernel,
    nanoseconds,
    pause,
    pointer_like,
    read,
    sched_yield,
    usleep,
    write,
)
from twostroke.kernels.cpu.processor import usable_cores
from twostroke.kernels.cpu.tape import ADDRESS, ARGUMENTS, ITEMS, WORDS, Stretch

LINE = 8  # words in a cache line; counters that different threads write get one each
CLOCK = time.CLOCK_MONOTONIC
SPINS_BEFORE_YIELD = 400
LINGER_NS = 1_000_000  # a helper waits this long for the next tape before it sleeps
STAND_ASIDE_US = 500
BUSY_NS, GRACE_NS = 500_000_000, 1_000_000  # how long a claim on the cores lasts: while running, and after

# The control block's words. After them, a line for each helper: whether it sleeps, its pipe's ends, a spare word.
THREADS, CORES, BOARD, SEAT = range(4)
JOB, GENERATION, INSIDE, HELPERS = LINE, LINE + 1, 2 * LINE, 3 * LINE
ASLEEP, READ_END, WRITE_END, SPARE = range(4)
# A job's words. After them, for each call, a line for the items done and one for each thread's items taken.
TAPE, CALLS, SCRATCH, SCRATCH_BYTES = range(4)


@inline
def fair_share(control: Any) -> int:
    """The threads that this worker may use while other workers on these cores are busy too."""
    board, now, busy = pointer_like(control[BOARD], control), nanoseconds(CLOCK), 1
    for seat in range(SEATS):
        busy += seat != control[SEAT] and now < board[seat] <= now + 2 * BUSY_NS
    return int(max(1, control[CORES] // busy))


@inline
def do_items(call: Any, counters: Any, thread: int, threads: int, scratch: int) -> None:
    items, done, previous = call[ITEMS], 0, -1
    for turn in range(threads):
        owner = (thread + turn) % threads
        first = (items * owner + threads - 1) // threads
        size = (items * (owner + 1) + threads - 1) // threads - first
        counter = counters + LINE * (1 + owner)
        while atomic_read(counter) < size:
            count = max(1, (size - atomic_read(counter)) // 4)
            start = atomic_add(counter, count)
            for item in range(first + start, first + min(size, start + count)):
                call_kernel(call[ADDRESS], call + ARGUMENTS, item, previous, scratch)
                done, previous = done + 1, item
    if done:
        atomic_add(counters, done)


@inline
def work(control: Any, job: Any, thread: int) -> None:
    threads, tape = control[THREADS], pointer_like(job[TAPE], job)
    for index in range(job[CALLS]):
        call, counters = tape + index * WORDS, job + LINE * (1 + index * (1 + threads))
        if atomic_read(counters) == call[ITEMS]:
            continue
        if thread == 0:
            if index % 16 == 0:
                pointer_like(control[BOARD], control)[control[SEAT]] = nanoseconds(CLOCK) + BUSY_NS
        elif index % 4 == 0 and thread >= fair_share(control):
            while atomic_read(counters) < call[ITEMS] and thread >= fair_share(control):
                usleep(STAND_ASIDE_US)
        do_items(call, counters, thread, threads, job[SCRATCH] + thread * job[SCRATCH_BYTES])
        spins = 0
        while atomic_read(counters) < call[ITEMS]:
            pause()
            spins += 1
            if spins > SPINS_BEFORE_YIELD:
                sched_yield()


def lead(control: Any, job_address: int) -> None:
    atomic_swap(control + JOB, job_address)
    atomic_add(control + GENERATION, 1)
    for thread in range(1, min(control[THREADS], fair_share(control))):
        helper = control + (HELPERS + LINE * thread)
        if atomic_swap(helper + ASLEEP, 0):
            write(helper[WRITE_END], helper + SPARE, 1)
    work(control, pointer_like(job_address, control), 0)
    atomic_swap(control + JOB, 0)
    pointer_like(control[BOARD], control)[control[SEAT]] = nanoseconds(CLOCK) + GRACE_NS


def assist(control: Any, thread: int) -> None:
    """A helper's whole life. It never takes the interpreter's lock, so it never delays the main thread."""
    me, seen = control + (HELPERS + LINE * thread), 0
    while True:
        until = nanoseconds(CLOCK) + LINGER_NS
        while atomic_read(control + GENERATION) == seen:
            if nanoseconds(CLOCK) < until and thread < fair_share(control):
                sched_yield()
                continue
            atomic_swap(me + ASLEEP, 1)
            if atomic_read(control + GENERATION) == seen:
                read(me[READ_END], me + SPARE, 8)
        seen = atomic_read(control + GENERATION)
        atomic_add(control + INSIDE, 1)
        job = atomic_read(control + JOB)
        if job:
            work(control, pointer_like(job, control), thread)
        atomic_add(control + INSIDE, -1)


def _native(function: Any) -> Any:
    address = compile_function(function, types.CPointer(types.int64), types.int64).address
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(address)


class Team:
    def __init__(self, threads: int, sharing: CoreSharing) -> None:
        self.threads = threads
        self._lock = threading.Lock()
        self._control = lazy_bytes(8 * (HELPERS + LINE * threads)).numpy().view(np.int64)
        self._control[: SEAT + 1] = threads, max(threads, usable_cores()), sharing.address, sharing.seat
        self._control_address = self._control.ctypes.data
        self._lead = _native(lead)
        self._scratch, self._scratch_bytes = lazy_bytes(64), 0
        self._jobs: list[tuple[np.ndarray, int]] = []  # free ones, with their addresses
        self._retired: list[tuple[tuple[np.ndarray, int], Stretch]] = []  # a late helper may still be reading these
        for thread in range(1, threads):
            self._control[HELPERS + LINE * thread :][READ_END:SPARE] = os.pipe()
            arguments = self._control_address, thread
            threading.Thread(target=_native(assist), args=arguments, name=f"kernels-{thread}", daemon=True).start()

    def run(self, stretch: Stretch) -> None:
        with self._lock:
            if stretch.scratch > self._scratch_bytes:
                self._scratch_bytes = -(-stretch.scratch // 4096) * 4096
                self._scratch = lazy_bytes(self.threads * self._scratch_bytes)
            if not self._control[INSIDE]:
                self._jobs += [job for job, _ in self._retired]
                self._retired.clear()
            calls = stretch.calls
            words, address = job = self._blank_job(LINE * (1 + calls * (1 + self.threads)))
            words[: SCRATCH_BYTES + 1] = stretch.address, calls, self._scratch.data_ptr(), self._scratch_bytes
            self._retired.append((job, stretch))
            self._lead(self._control_address, address)

    def _blank_job(self, size: int) -> tuple[np.ndarray, int]:
        if self._jobs and len((job := self._jobs.pop())[0]) >= size:
            job[0][:size] = 0
            return job
        words = np.zeros(size + LINE, np.int64)
        words = words[-words.ctypes.data // 8 % LINE :]
        return words, words.ctypes.data


@functools.cache
def shared_team(threads: int) -> Team:
    """Helper threads never end, so a process keeps one team of each size."""
    return Team(threads, _core_sharing())


_core_sharing = functools.cache(CoreSharing)
