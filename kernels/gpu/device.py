"""Where the kernels run: a GPU, or Triton's interpreter. Every call into the CUDA runtime is in this file."""

import gc
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from twostroke.kernels.gpu.cache import CheckedCache

Action = Callable[[], object]


@dataclass(frozen=True, slots=True)
class Chip:
    """What the choice of tiles depends on."""

    name: str
    backend: str  # Triton's: cuda or hip
    arch: int | str  # 90, or gfx942
    processors: int
    shared_bytes: int  # that one program may use

    @property
    def launches_early(self) -> bool:
        """Whether a kernel can start while the one before it ends: see `launching.py`."""
        return self.backend == "cuda" and int(self.arch) >= 90

    @property
    def most_stages(self) -> int:
        return 2 if self.backend == "hip" else 8


@dataclass(frozen=True, slots=True)
class Memory:
    """In bytes."""

    total: int
    free: int  # of every process
    held: int  # by this one's tensors


class Device(ABC):
    place: torch.device
    chip: Chip
    early: bool = False

    def __init__(self) -> None:
        self._scratch: dict[tuple[str, int, torch.dtype], Tensor] = {}

    def scratch(self, name: str, count: int, dtype: torch.dtype) -> Tensor:
        """Space for use within one operation. Equal arguments give the same address, as a graph needs."""
        key = name, triton.next_power_of_2(count), dtype
        if key not in self._scratch:
            self._scratch[key] = torch.zeros(key[1], dtype=dtype, device=self.place)
        return self._scratch[key][:count]

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        self.run(partial(kernel[grid], *arguments, **constants, **self.options()))

    def options(self) -> dict[str, bool]:
        """What every launch is given. Only NVIDIA's backend knows `launch_pdl`."""
        return {"EARLY": self.early, "enable_fp_fusion": True} | ({"launch_pdl": True} if self.early else {})

    @abstractmethod
    def run(self, work: Action) -> None:
        """Queue work on the device or, during a capture, add it to the graph."""

    @abstractmethod
    def capture(self, calls: Action) -> Action:
        """Record the work that `calls` queues, without doing it, and give the function that replays it."""

    @abstractmethod
    def upload(self, values: np.ndarray, out: Tensor) -> None: ...

    @abstractmethod
    def download(self, source: Tensor) -> Callable[[], np.ndarray]: ...

    @abstractmethod
    def wait(self) -> None:
        """Return once all queued work is done."""

    def seconds(self, calls: Action, runs: int = 5) -> float:
        """The least time that the work takes as a graph. Its kernels must have run before."""
        graph, times = self.capture(calls), []
        for _ in range(runs):
            self.wait()
            start = time.perf_counter()
            graph()
            self.wait()
            times.append(time.perf_counter() - start)
        return min(times)

    def memory(self) -> Memory:
        raise NotImplementedError(f"the {self.chip.name} has no memory of its own")


class Cuda(Device):
    """One GPU, through torch's current stream. Under ROCm the same calls reach an AMD GPU."""

    def __init__(self, index: int = 0) -> None:
        super().__init__()
        self.place = torch.device("cuda", index)
        torch.cuda.set_device(self.place)
        triton.knobs.cache.manager_class = triton.knobs.cache.manager_class or CheckedCache  # TRITON_CACHE_MANAGER's
        driver = triton.runtime.driver.active
        target, limits = driver.get_current_target(), driver.utils.get_device_properties(index)
        name = torch.cuda.get_device_name(index)
        self.chip = Chip(name, target.backend, target.arch, limits["multiprocessor_count"], limits["max_shared_mem"])
        self.early = self.chip.launches_early
        # torch deals streams round-robin from one pool for each priority. Links draw from the ordinary pool, and
        # must never be dealt the stream that is capturing.
        self._capturing = torch.cuda.Stream(self.place, priority=-1)
        # Graphs run one at a time, so their temporaries share a pool.
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._make_workspaces()

    def _make_workspaces(self) -> None:
        """cuBLAS gets those of the capturing stream here, outside any capture."""
        with torch.cuda.stream(self._capturing):
            square = torch.zeros(64, 64, dtype=torch.float16, device=self.place)
            torch.mm(square, square.T)
            torch.addmm(square[0], square, square.T)
        self._capturing.synchronize()

    def run(self, work: Action) -> None:
        work()

    def capture(self, calls: Action) -> Action:
        # `torch.cuda.graph` would wait for the device and empty the allocator's cache, in the middle of serving.
        graph = torch.cuda.CUDAGraph()
        # After torch 2.11, dropping a graph frees the cuBLAS workspace that the others use (pytorch/pytorch#193402).
        self._graphs.append(graph)
        collecting = gc.isenabled()
        gc.disable()  # collecting another graph during a capture would break it
        try:
            with torch.cuda.stream(self._capturing):
                graph.capture_begin(self._pool, capture_error_mode="thread_local")  # the link's thread works on
                try:
                    calls()
                finally:
                    graph.capture_end()
        finally:
            if collecting:
                gc.enable()
        return graph.replay

    def upload(self, values: np.ndarray, out: Tensor) -> None:
        # torch keeps a pool of pinned buffers, and hands one out again only after the copies from it have run.
        pinned = torch.empty(out.shape, dtype=out.dtype, pin_memory=True)
        pinned.numpy()[...] = values
        out.copy_(pinned, non_blocking=True)

    def download(self, source: Tensor) -> Callable[[], np.ndarray]:
        pinned = torch.empty(source.shape, dtype=source.dtype, pin_memory=True)
        pinned.copy_(source, non_blocking=True)
        copied = torch.cuda.current_stream(self.place).record_event()

        def result() -> np.ndarray:
            copied.synchronize()
            return pinned.numpy()

        return result

    def wait(self) -> None:
        torch.cuda.current_stream(self.place).synchronize()

    def memory(self) -> Memory:
        gc.collect()
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(self.place)
        return Memory(total, free, torch.cuda.memory_reserved(self.place))


class Interpreter(Device):
    """The CPU. Its graphs are lists of launches which, like CUDA's, keep the buffers that they were captured with."""

    place = torch.device("cpu")
    chip = Chip("interpreter", "cuda", 80, processors=1, shared_bytes=2**18)

    def __init__(self) -> None:
        super().__init__()
        self._recording: list[Action] | None = None

    def run(self, work: Action) -> None:
        if self._recording is not None:
            self._recording.append(work)
            return
        with np.errstate(all="ignore"):  # masked lanes hold infinities by design
            work()

    def capture(self, calls: Action) -> Action:
        return partial(self._play, self.record(calls))

    def record(self, calls: Action) -> list[Action]:
        recording = self._recording = []
        try:
            calls()
        finally:
            self._recording = None
        return recording

    def _play(self, recording: list[Action]) -> None:
        for work in recording:
            self.run(work)

    def upload(self, values: np.ndarray, out: Tensor) -> None:
        out.numpy()[...] = values

    def download(self, source: Tensor) -> Callable[[], np.ndarray]:
        values = source.numpy().copy()
        return lambda: values

    def wait(self) -> None:
        return
