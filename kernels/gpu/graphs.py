"""Decides which sequences of kernel calls become graphs, and keeps their number bounded.

A step nests parts (the forward pass, each draft) that have far fewer shapes than whole steps do. So a step of a rare
shape runs as a few graphs of parts, and only one that keeps coming gets a graph of its own.
"""

from collections import Counter, OrderedDict
from collections.abc import Hashable

from twostroke.kernels.gpu.device import Action, Device

MOST_GRAPHS = 512
MOST_COUNTED = 8192
PART_RUNS, WHOLE_RUNS = 2, 8  # before a capture, which takes the host about as long as one run without graphs


class Graphs:
    def __init__(self, device: Device, most: int = MOST_GRAPHS) -> None:
        self.eager = False  # capture after the first run, as a warm-up wants
        self.enabled = True
        self._device = device
        self._most = most
        self._graphs: OrderedDict[Hashable, Action] = OrderedDict()
        self._runs: Counter[Hashable] = Counter()
        self._calls = 0
        self._capturing = False

    def __len__(self) -> int:
        return len(self._graphs)

    def replay(self, key: Hashable, calls: Action) -> None:
        self._calls += 1
        if self._capturing or not self.enabled:
            calls()
        elif graph := self._graphs.get(key):
            self._graphs.move_to_end(key)
            graph()
        else:
            # Run first, capture afterwards. The run has the effects, compiles the kernels and allocates the buffers;
            # the capture does none of that, and goes on while the device is busy with the run.
            before = self._calls
            calls()
            if self._due(key, has_parts=self._calls > before):
                self._capture(key, calls)

    def _due(self, key: Hashable, has_parts: bool) -> bool:
        if len(self._runs) >= MOST_COUNTED:
            self._runs.clear()
        self._runs[key] += 1
        return self.eager or self._runs[key] >= (WHOLE_RUNS if has_parts else PART_RUNS)

    def _capture(self, key: Hashable, calls: Action) -> None:
        del self._runs[key]
        self._capturing = True
        try:
            self._graphs[key] = self._device.capture(calls)
        finally:
            self._capturing = False
        if len(self._graphs) > self._most:
            self._graphs.popitem(last=False)
