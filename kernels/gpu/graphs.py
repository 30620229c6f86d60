"""Decides which sequences of kernel calls become graphs, and keeps their number bounded.

A step nests parts (each draft, the forward pass, sampling) that have far fewer shapes than whole steps do. Only the
innermost parts become graphs, so a step is a handful of them, and all that decoding needs can be captured at start-up.
"""

from collections import Counter
from collections.abc import Hashable

from twostroke.kernels.gpu.device import Action, Device
from twostroke.kernels.interface import LocalKey

MOST_LATE_GRAPHS = 512  # captured while serving. None is ever dropped: see `Cuda.capture`
MOST_COUNTED = 8192
RUNS_BEFORE_CAPTURE = 4


class Graphs:
    def __init__(self, device: Device, most_late: int = MOST_LATE_GRAPHS) -> None:
        self.eager = False  # capture after the first run, as a warm-up wants
        self.enabled = True
        self._device = device
        # Ranks must agree on which collectives are in graphs, so what only some of them run is counted apart.
        self._shared, self._local = _LateCaptures(most_late), _LateCaptures(most_late // 4)
        self._graphs: dict[Hashable, Action] = {}
        self._calls = 0

    def __len__(self) -> int:
        return len(self._graphs)

    def replay(self, key: Hashable, calls: Action) -> None:
        self._calls += 1
        if self.enabled and (graph := self._graphs.get(key)):
            graph()
            return
        # Run first, capture afterwards. The run has the effects, compiles the kernels and allocates the buffers;
        # the capture does none of that, and goes on while the device is busy with the run.
        before = self._calls
        calls()
        late = self._local if isinstance(key, LocalKey) else self._shared
        if self.enabled and self._calls == before and (self.eager or late.due(key)):
            self._graphs[key] = self._device.capture(calls)


class _LateCaptures:
    def __init__(self, room: int) -> None:
        self._room = room
        self._runs: Counter[Hashable] = Counter()

    def due(self, key: Hashable) -> bool:
        if not self._room:
            return False
        if len(self._runs) >= MOST_COUNTED:
            self._runs.clear()
        self._runs[key] += 1
        due = self._runs[key] == RUNS_BEFORE_CAPTURE
        self._room -= due
        return due
