"""Chooses between cuBLAS and the Triton GEMM.

cuBLAS wins at many rows. At a few, a GEMM is one pass over the weights, and the Triton kernel can do that with the
activation fused in and an early launch. Which is faster there, and with what tile, is measured on the GPU at hand.
"""

import logging
from collections import defaultdict
from functools import partial

import torch
from torch import Tensor

from twostroke.kernels.gpu import rowwise
from twostroke.kernels.gpu.device import Device
from twostroke.kernels.gpu.gemm import FEW_ROW_TILES, FEW_ROWS, INVARIANT, Tile, choose_tile, gemm
from twostroke.kernels.interface import Matrix
from twostroke.kernels.quantized import Coding

log = logging.getLogger(__name__)

TUNING_ROWS, TUNING_GEMMS = 4, 32
Size = tuple[int, int, bool, Coding | None]


def size_of(matrix: Matrix) -> Size:
    return matrix.outputs, matrix.inputs, matrix.gated, matrix.coding


class GemmDispatch:
    def __init__(self, device: Device, reproducible: bool) -> None:
        self._device = device
        self._reproducible = reproducible
        self.tuned: dict[Size, Tile | None] = {}  # for few rows; None is cuBLAS

    def __call__(self, x: Tensor, matrix: Matrix, out: Tensor, add: bool) -> None:
        self._multiply(x, matrix, out, add, self._tile(x, matrix, out, add))

    def own_tile(self, matrix: Matrix, rows: int) -> Tile:
        """The tile for a GEMM that cuBLAS cannot do."""
        return INVARIANT if self._reproducible else choose_tile(self._device.chip, matrix, rows)

    def _tile(self, x: Tensor, matrix: Matrix, out: Tensor, add: bool) -> Tile | None:
        own = self.own_tile(matrix, len(x))
        if self._reproducible:
            return own
        tile = self.tuned.get(size_of(matrix), own) if len(x) <= FEW_ROWS else None
        # Logits are float32, and one call to cuBLAS adds either a bias or a residual, before any activation.
        beyond_cublas = matrix.coding or out.dtype != x.dtype or (add and (matrix.gated or matrix.bias is not None))
        return own if tile is None and beyond_cublas else tile

    def _multiply(self, x: Tensor, matrix: Matrix, out: Tensor, add: bool, tile: Tile | None) -> None:
        device = self._device
        if tile is not None:
            gemm(device, x, matrix, out, add, tile)
            return
        target = out
        if matrix.gated:
            target = device.scratch("gate and up", len(x) * 2 * matrix.outputs, x.dtype).view(len(x), -1)
        if add:
            device.run(partial(Tensor.addmm_, target, x, matrix.data.T))
        elif matrix.bias is not None:
            device.run(partial(torch.addmm, matrix.bias, x, matrix.data.T, out=target))
        else:
            device.run(partial(torch.mm, x, matrix.data.T, out=target))
        if matrix.gated:
            rowwise.activate(device, target, out)

    def tune(self, matrices: list[Matrix], dtype: torch.dtype) -> None:
        """Time every way to multiply a few rows by each size of matrix, and keep the fastest."""
        by_size: dict[Size, list[Matrix]] = defaultdict(list)
        for matrix in matrices:
            by_size[size_of(matrix)].append(matrix)
        for size, alike in by_size.items():
            ways = FEW_ROW_TILES if alike[0].coding else (*FEW_ROW_TILES, None)
            seconds = {tile: self._time(alike, tile, dtype) for tile in ways}
            best = self.tuned[size] = min(seconds, key=seconds.__getitem__)
            log.debug("%d x %d: %s reads %.0f GB/s", *size[:2], best or "cuBLAS", alike[0].nbytes / seconds[best] / 1e9)

    def _time(self, alike: list[Matrix], tile: Tile | None, dtype: torch.dtype) -> float:
        x = torch.randn(TUNING_ROWS, alike[0].inputs, dtype=dtype, device=self._device.place)
        out = x.new_zeros(TUNING_ROWS, alike[0].outputs)

        def repeat() -> None:
            for index in range(TUNING_GEMMS):  # over every layer's matrix, or the weights would come from L2
                self._multiply(x, alike[index % len(alike)], out, False, tile)

        self._multiply(x, alike[0], out, False, tile)
        return self._device.seconds(repeat) / TUNING_GEMMS
