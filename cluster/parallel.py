"""How a worker's ranks share a model."""

from dataclasses import dataclass

MOST_RANKS = 64


@dataclass(frozen=True)
class ParallelLayout:
    tp: int = 1  # the ranks, whatever they split
    dp_attention: bool = False  # each rank has requests of its own, and all weights but the routed experts
    expert_parallel: bool = False  # each rank holds some routed experts whole, and not a slice of each

    @property
    def replicas(self) -> int:
        """The ranks that each have requests of their own."""
        return self.tp if self.dp_attention else 1

    def __str__(self) -> str:
        return f"TP{self.tp}" + " + DP attention" * self.dp_attention + " + EP" * self.expert_parallel
