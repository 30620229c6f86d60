"""A GPU that computes nothing: tensors live on torch's meta device, so the host cannot read them, and cost no memory.

It runs the loading, warm-up and steps of a real GPU on models of a real size, and is strict where CUDA is silent.
"""

import json
from contextlib import contextmanager

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from twostroke.kernels.gpu import GpuKernels
from twostroke.kernels.gpu.device import Chip, Device, Memory

GIB = 2**30
CHIPS = {
    "sm_80": Chip("A100", "cuda", 80, 108, 166_912),
    "sm_89": Chip("L40S", "cuda", 89, 142, 101_376),
    "sm_90": Chip("H100", "cuda", 90, 132, 232_448),
    "sm_100": Chip("B200", "cuda", 100, 148, 232_448),
    "gfx950": Chip("MI355X", "hip", "gfx950", 256, 163_840),
    "gfx942": Chip("MI300X", "hip", "gfx942", 304, 65_536),
}
aten = torch.ops.aten
READS = (aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten.is_nonzero, aten._unique2)


class HostWaits(AssertionError):
    """On a GPU, the host would wait for the device here."""


class StaleGraph(AssertionError):
    """A graph was replayed in place of calls that differ from those it holds."""


def write_config(folder, config):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


class Watch(TorchDispatchMode):
    """Refuses what would make the host wait, and adds torch's own kernels to the trace, as a capture does."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        places = {tensor.device.type for tensor in tensors if tensor.is_meta or tensor.dim()}
        if func is aten._to_copy.default and kwargs.get("device"):
            places.add(kwargs["device"].type)
        masked = func.overloadpacket is aten.index and any(tensor.dtype == torch.bool for tensor in tensors[1:])
        if "meta" in places and (func.overloadpacket in READS or masked):
            raise HostWaits(f"{func} reads a value from the device")
        if len(places) > 1:
            queued = kwargs.get("non_blocking") or (func is aten.copy_.default and args[2:] == (True,))
            if not queued or self.gpu.trace is not None:
                raise HostWaits(f"{func} copies between the host and the device")
            if func is aten._to_copy.default and args[0].is_meta:
                return torch.zeros(args[0].shape, dtype=args[0].dtype)
        result = func(*args, **kwargs)
        if self.gpu.trace is not None and not func.is_view:
            self.gpu.trace.add(func, tree_leaves((args, kwargs)), made=tree_leaves(result))
        return result


class Trace:
    """Kernels, each with all that a graph freezes: its grid, its scalars, and the addresses of its tensors."""

    def __init__(self):
        self.entries, self._held, self._temporaries = [], [], {}

    def add(self, kernel, arguments, made=()):
        self.entries.append((kernel, [self._describe(argument) for argument in arguments]))
        given = {value.untyped_storage()._cdata for value in arguments if isinstance(value, torch.Tensor)}
        for tensor in made:  # what is allocated during a capture belongs to the graph, so only its order counts
            if isinstance(tensor, torch.Tensor) and (storage := tensor.untyped_storage()._cdata) not in given:
                self._temporaries[storage] = f"temporary {len(self._temporaries)}"
                self._held.append(tensor)

    def _describe(self, value):
        if not isinstance(value, torch.Tensor):
            return value
        self._held.append(value)  # so that no other storage gets its address
        storage = value.untyped_storage()._cdata
        return self._temporaries.get(storage, storage), value.storage_offset(), value.shape, value.stride(), value.dtype


class Dry(Device):
    place = torch.device("meta")

    def __init__(self, chip="sm_90"):
        super().__init__()
        self.chip = CHIPS[chip]
        self.early = self.chip.launches_early
        self.trace = None
        self.wanted = None  # the calls that the graph about to be replayed stands for
        self.replays = self.launches = self.waits = 0
        self._watching = False

    @contextmanager
    def watched(self):
        if self._watching:
            yield
            return
        self._watching = True
        try:
            with Watch(self):
                yield
        finally:
            self._watching = False

    def launch(self, kernel, grid, *arguments, **constants):
        tensors = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
        assert all(tensor.is_meta for tensor in tensors), f"{kernel.__name__} was given a tensor of the host"
        assert all(t.stride(-1) == 1 or t.shape[-1] == 1 for t in tensors), f"{kernel.__name__} needs dense rows"
        assert 0 < grid[0] < 2**31 and all(0 < size < 2**16 for size in grid[1:]), f"CUDA has no grid of {grid}"
        if self.trace is None:
            self.launches += 1
        else:
            self.trace.add(kernel.__name__, [*grid, *arguments, *constants.items()])

    def run(self, work):
        work()

    def capture(self, calls):
        captured = self._follow(calls)

        def replay():
            self.replays += 1
            wanted, self.wanted = self.wanted, None
            entries = self._follow(wanted).entries if wanted else captured.entries
            if entries != captured.entries:
                differing = next((pair for pair in zip(captured.entries, entries) if pair[0] != pair[1]), "its length")
                raise StaleGraph(f"the graph differs from the calls that it replaces, in {differing}")

        return replay

    def _follow(self, calls):
        trace = self.trace = Trace()
        try:
            with self.watched():
                calls()
        finally:
            self.trace = None
        return trace

    def upload(self, values, out):
        assert self.trace is None, "a graph would upload the same values for ever"
        assert values.shape == out.shape

    def download(self, source):
        def result():
            self.wait()
            return np.ones(source.shape, np.int32)  # to the runner: one new token, whose id is 1

        return result

    def wait(self):
        assert self.trace is None
        self.waits += 1

    def memory(self):
        return Memory(80 * GIB, 60 * GIB, 16 * GIB)


class DryKernels(GpuKernels):
    """Each replay also traces the calls that it replaces, and fails unless they are the ones that were captured."""

    def __init__(self, gpu=None, dtype=torch.bfloat16, reproducible=False):
        super().__init__(gpu or Dry(), dtype, reproducible)

    def replay(self, key, calls):
        if self.gpu.trace is not None:
            self.work_lists.share(calls)
            return
        self.gpu.wanted = lambda: self.work_lists.share(calls)
        super().replay(key, calls)
        self.gpu.wanted = None
