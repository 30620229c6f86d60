"""The further operations of mixtures of experts and of latent attention (MLA), under the rules of `interface.py`."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from torch import Tensor

from twostroke.kernels.interface import Kernels, Matrix, Norm, Rows


@dataclass(frozen=True, slots=True)
class Routing:
    """How a row picks its experts.

    Scores are the softmax of the router's logits, or their sigmoid. Experts are ranked by score + bias, the lowest
    index first among equals. They form `groups` equal runs, each ranked by the sum of its best two, and only those in
    the best `top_groups` can be picked. A pick's weight is its score (without the bias), over the sum of the picked
    scores if `normalise`, times `scale`.
    """

    sigmoid: bool
    bias: Tensor  # [experts] float32
    groups: int = 1
    top_groups: int = 1
    normalise: bool = False
    scale: float = 1.0


@dataclass(frozen=True, slots=True)
class LatentHeads:
    """One layer's latent attention. A token's KV is `rank` values and one rotated key, shared by every head."""

    queries: int
    rank: int
    rotated: int
    scale: float
    rope: Tensor  # [positions, rotated] float32, as in `Heads`
    norm: Norm  # of the `rank` values
    first_key: int = 0  # as in `Heads`


def stacked(matrices: Iterator[Matrix], count: int) -> Matrix:
    first = next(matrices)
    data = first.data.new_empty(count, *first.data.shape)
    scales = None if first.scales is None else first.scales.new_empty(count, *first.scales.shape)
    for index in range(count):
        matrix = next(matrices) if index else first
        data[index] = matrix.data
        if scales is not None and matrix.scales is not None:
            scales[index] = matrix.scales
    return replace(first, data=data, scales=scales)


class GroupedKernels(Kernels):
    def stack(self, weights: Iterable[Tensor], count: int, gated: bool = False, int8: bool = False) -> Matrix:
        """Pack `count` weights of one shape, one at a time. Its data and scales have one more dimension, in front."""
        return stacked((self.matrix(weight, gated=gated, int8=int8) for weight in weights), count)

    @abstractmethod
    def latent_cache(self, pages: int, rank: int, rotated: int) -> Tensor:
        """Like `cache`, with rank + rotated values for each token."""

    @abstractmethod
    def route(self, logits: Tensor, routing: Routing, picks: Tensor, weights: Tensor) -> None:
        """Pick each row's experts, best first.

        logits:  [rows, experts] float32
        picks:   [rows, k] int32, out
        weights: [rows, k] float32, out
        """

    @abstractmethod
    def grouped_linear(self, x: Tensor, stack: Matrix, picks: Tensor | None, out: Tensor) -> None:
        """Part j of out[r] is part j of x[r] times matrix picks[r, j]; without picks, times matrix j.

        x:     [rows, k * inputs], or [rows, inputs] when every part has the same input
        picks: [rows, k] int32, distinct within a row
        out:   [rows, k * outputs]
        """

    @abstractmethod
    def mix(self, parts: Tensor, weights: Tensor, out: Tensor, add: bool = False) -> None:
        """out[r] = the sum over j, in order, of weights[r, j] * part j of parts[r]; or out += that."""

    @abstractmethod
    def latent_write(self, kv: Tensor, rotary: Tensor, rows: Rows, heads: LatentHeads, cache: Tensor) -> None:
        """Rotate `rotary` in place; normalise the front of `kv`, rotate its rest, and store both in the rows' cells.

        kv:     [rows, rank + rotated], undefined afterwards
        rotary: [rows, queries * rotated], the part of the queries that carries position
        """

    @abstractmethod
    def latent_attention(
        self, absorbed: Tensor, rotary: Tensor, rows: Rows, heads: LatentHeads, cache: Tensor, out: Tensor
    ) -> None:
        """Attend with scores (absorbed . latent + rotary . key) * scale; the values are the latents.

        absorbed, out: [rows, queries * rank]
        """
