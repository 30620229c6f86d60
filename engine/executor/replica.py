"""One rank's part in the steps of data-parallel attention. Every rank makes the same calls, idle ones too.

All pad their steps to one shape, so they meet at the same layers of experts, and may replay the same graphs.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from twostroke.engine.distributed.collectives import Ranks
from twostroke.engine.runner.batch import Shape
from twostroke.engine.runner.plan import Logits, Plan
from twostroke.engine.runner.runner import Runner


class Replica:
    """What it gives has every rank's results, by rank."""

    def __init__(self, runner: Runner, ranks: Ranks) -> None:
        self._runner, self._ranks = runner, ranks

    def step(self, plan: Plan, shape: Shape, dealt: bool) -> tuple[Tensor, Tensor | None]:
        """The rows of `Runner.emitted`, and of `Dealer.dealt`."""
        runner, gathered = self._runner, self._ranks.gathered
        runner.launch(plan, shape)
        emitted = gathered(runner.emitted[: shape.requests])
        deal = gathered(runner.dealer.dealt[: shape.requests]) if dealt else None
        runner.follow_up(plan)
        return emitted, deal

    def propose(self, slots: Sequence[int], depth: int, most: int) -> Tensor:
        return self._share(self._runner.propose(slots, depth, most), most, torch.float32)

    def read_tokens(self, slot: int | None, position: int, count: int) -> Tensor:
        return self._share([] if slot is None else self._runner.read_tokens(slot, position, count), count, torch.int32)

    # Hooks run on the first rank, which passes `counts`: each rank's rows of logits.

    def lend_logits(self, logits: Logits, counts: Sequence[int] = ()) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """The values, and each row's position and input token."""
        inputs = torch.stack([logits.positions, logits.tokens[logits.slots, logits.positions]], dim=1)
        return self._to_first(logits.values, counts), self._to_first(inputs, counts)

    def take_back_logits(self, logits: Logits, changed: Sequence[Tensor] = ()) -> None:
        nothing = logits.values[:0]
        self._ranks.exchange(changed or [nothing] * self._ranks.size, self._only_first(logits.values))

    def report_chosen(self, logits: Logits, counts: Sequence[int] = ()) -> Sequence[Tensor]:
        return self._to_first(logits.chosen[:, None], counts)

    def _to_first(self, rows: Tensor, counts: Sequence[int]) -> Sequence[Tensor]:
        sizes = [count * rows.shape[1] for count in counts or [0] * self._ranks.size]
        return [found.view(-1, rows.shape[1]) for found in self._ranks.swap(self._only_first(rows), sizes)]

    def _only_first(self, rows: Tensor) -> list[Tensor]:
        return [rows, *[rows[:0]] * (self._ranks.size - 1)]

    def _share(self, values: Sequence[float], most: int, dtype: torch.dtype) -> Tensor:
        padded = [*values, *[0] * (most - len(values))]
        return self._ranks.gathered(torch.tensor(padded, dtype=dtype, device=self._runner.kernels.device))
