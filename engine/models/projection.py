"""The GEMM that ends a block. Each rank has computed a share of its inputs, and all need the new residual."""

from torch import Tensor

from twostroke.engine.distributed.collectives import Ranks
from twostroke.engine.distributed.shards import shards, widths
from twostroke.engine.models.workspace import Workspace
from twostroke.kernels.interface import Kernels, Matrix


class Split:
    """How ranks share such a GEMM. A rank holds the weight's `rows` and `columns`.

    Row-parallel: it multiplies its own inputs, and an all-reduce adds the ranks' partial sums.
    Exact: it gathers all inputs, computes whole sums for a share of the outputs, and gathers those.
    """

    def __init__(self, kernels: Kernels, ranks: Ranks, inputs: list[slice], outputs: int) -> None:
        """`inputs` are those that each rank computes."""
        self.kernels, self.ranks, self.gathers = kernels, ranks, ranks.exact and ranks.size > 1
        self._inputs, self.outputs = widths(inputs), widths(shards(outputs, ranks.size))
        self.inputs = self._inputs[ranks.rank]
        self.rows = shards(outputs, ranks.size)[ranks.rank] if self.gathers else slice(0, outputs)
        self.columns = slice(0, inputs[-1].stop) if self.gathers else inputs[ranks.rank]
        self.adds = self.gathers or ranks.first  # the residual and the bias, which an all-reduce must count once

    def gather_inputs(self, x: Tensor, work: Workspace) -> Tensor:
        """A row of `x` may hold the inputs of several experts."""
        if not self.gathers:
            return x
        whole = self.columns.stop
        out = work.take_many("gathered inputs", len(x), x.shape[1] // self.inputs * whole, x.dtype)
        self.ranks.all_gather(self.kernels, x.view(-1, self.inputs), out.view(-1, whole), self._inputs)
        return out

    def finish(self, residual: Tensor) -> None:
        """Once each rank has written its `rows` of it."""
        if self.gathers:
            self.ranks.all_gather(self.kernels, residual[:, self.rows], residual, self.outputs)
        else:
            self.ranks.all_reduce(self.kernels, residual)


class OutputProjection:
    def __init__(self, split: Split, matrix: Matrix) -> None:
        self.split, self.matrix, self.inputs = split, matrix, split.inputs

    def start(self, x: Tensor, residual: Tensor, work: Workspace) -> None:
        """This rank's part. `Split.finish` is still to come."""
        split = self.split
        split.kernels.linear(split.gather_inputs(x, work), self.matrix, residual[:, split.rows], add=split.adds)

    def add(self, x: Tensor, residual: Tensor, work: Workspace) -> None:
        self.start(x, residual, work)
        self.split.finish(residual)
