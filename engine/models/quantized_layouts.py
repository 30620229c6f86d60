"""Converts each published layout of a quantized matrix, without loss, into a `QuantizedWeight`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from twostroke.checkpoint.quantization import Quantization
from twostroke.cluster.errors import UserError
from twostroke.kernels.quantized import QuantizedWeight, middle, runs

FP8_SCALES = ("weight_scale_inv", "weight_scale", "scale", "qscale_weight")
AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of a word's eight columns is


def code_names(name: str) -> list[str]:
    """What the codes of the plain tensor `name` may be called."""
    if name.endswith(".weight"):
        return [name, f"{name}_packed", f"{name.removesuffix('weight')}qweight"]
    return [name, f"{name}_blocks"]  # of all experts in one tensor


@dataclass(frozen=True)
class StoredMatrix:
    """One matrix's tensors, by the ends of their names."""

    folder: Path
    stem: str
    outputs: int
    inputs: int
    declared: Quantization
    find: Callable[[str], Tensor | None]  # by its whole name

    def optional(self, ending: str) -> Tensor | None:
        return self.find(self.stem + ending)

    def first(self, *endings: str) -> tuple[str, Tensor]:
        for ending in endings:
            if (tensor := self.optional(ending)) is not None:
                return ending, tensor
        names = " or ".join(self.stem + ending for ending in endings[:2])
        raise UserError(f"{self.folder} lacks the tensor {names}, which its quantized weight needs")

    def error(self, ending: str, problem: str) -> UserError:
        return UserError(f"{self.stem}{ending} in {self.folder} {problem}")

    def expect(self, ending: str, tensor: Tensor, *shape: int) -> Tensor:
        if tensor.shape != shape:
            raise self.error(ending, f"has shape {list(tensor.shape)}, but should have {list(shape)}")
        return tensor

    def words(self, ending: str, tensor: Tensor, *shape: int) -> Tensor:
        if tensor.dtype != torch.int32:
            raise self.error(ending, f"is of type {tensor.dtype}, but should be int32")
        return self.expect(ending, tensor, *shape)


def read_quantized(stored: StoredMatrix, ending: str, codes: Tensor) -> QuantizedWeight:
    """`ending` is that of the name of `codes`."""
    if ending == "qweight":
        if not stored.declared.packing:
            raise stored.error(ending, "is packed by AWQ or GPTQ, but the quantization_config names neither")
        return _awq(stored, codes) if stored.declared.packing == "awq" else _gptq(stored, codes)
    if codes.dtype == torch.float8_e4m3fn:
        return _fp8(stored, ending, codes)
    if codes.dtype == torch.int32:
        return _packed_integers(stored, ending, codes)
    if codes.dtype == torch.int8 and codes.shape[-1:] == (stored.inputs,):
        return _bytes(stored, ending, codes)
    if codes.dtype in (torch.uint8, torch.int8, torch.float4_e2m1fn_x2) and "fp4" in stored.declared.precision:
        return _fp4(stored, ending, codes)
    raise stored.error(ending, f"is of type {codes.dtype}, which is not supported")


def _unpacked(packed: Tensor, bits: int) -> Tensor:
    """The codes along the last dimension, lowest bits first."""
    whole = packed.contiguous().view(-1).view(torch.uint8).view(*packed.shape[:-1], -1)
    return whole if bits == 8 else torch.stack([whole & 15, whole >> 4], dim=-1).flatten(-2)


def _in_words(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def _scaled(stored: StoredMatrix, format: str, codes: Tensor, ending: str, scales: Tensor) -> QuantizedWeight:
    """`scales` are a grid. A cell is a declared block, whose last may be cut short, or else an equal share."""
    shape, scales = (stored.outputs, stored.inputs), scales.reshape(-1, 1) if scales.dim() < 2 else scales
    grid = tuple(scales.shape)
    cell = next((b for b in stored.declared.blocks if grid == (-(-shape[0] // b[0]), -(-shape[1] // b[1]))), None)
    if cell is None:
        if len(grid) != 2 or 0 in grid or shape[0] % grid[0] or shape[1] % grid[1]:
            raise stored.error(ending, f"has shape {list(grid)}, which can't scale {list(shape)} weights")
        cell = shape[0] // grid[0], shape[1] // grid[1]
    if scales.dtype in (torch.uint8, torch.float8_e8m0fnu):  # a bare exponent
        scales = scales.view(torch.float8_e8m0fnu).float().bfloat16()
    elif scales.dtype not in (torch.float16, torch.bfloat16):
        scales = scales.bfloat16() if scales.dtype == torch.float8_e4m3fn else scales.float()
    return QuantizedWeight(format, codes, scales[runs(shape[0], cell[0])], runs(shape[1], cell[1]))


def _fp8(stored: StoredMatrix, ending: str, codes: Tensor) -> QuantizedWeight:
    codes = stored.expect(ending, codes, stored.outputs, stored.inputs).view(torch.uint8)
    if (zeros := stored.optional("weight_zero_point")) is not None and zeros.float().any():
        raise stored.error("weight_zero_point", "is not zero, and FP8 weights must be symmetric")
    if (codes | 0x80).max() == 0xFF:  # the kernels would read it as 480
        raise stored.error(ending, "holds NaN")
    weight = _scaled(stored, "e4m3", codes, *stored.first(*(FP8_SCALES if ending else ("_scale_inv", "_scale"))))
    return replace(weight, scales=weight.scales.float())


def _fp4(stored: StoredMatrix, ending: str, codes: Tensor) -> QuantizedWeight:
    """MXFP4 as gpt-oss, DeepSeek-V4 and compressed-tensors store it; NVFP4, which has one more scale for the matrix."""
    codes = codes.view(torch.uint8).flatten(1) if codes.dim() > 1 else codes
    codes = _unpacked(stored.expect(ending, codes, stored.outputs, stored.inputs // 2), 4)
    name, scales = stored.first(
        *(("_scales",) if ending == "_blocks" else ("weight_scale", "scale", "weight_scale_inv"))
    )
    weight = _scaled(stored, "e2m1", codes, name, scales)
    if scales.dtype != torch.float8_e4m3fn:
        return weight
    name, overall = stored.first("weight_scale_2", "weight_global_scale")
    overall = stored.expect(name, overall.flatten(), 1).float().expand(stored.outputs)
    return replace(weight, row_scales=overall if name == "weight_scale_2" else 1 / overall)


def _bytes(stored: StoredMatrix, ending: str, codes: Tensor) -> QuantizedWeight:
    """compressed-tensors' signed integers, one in a byte."""
    codes = stored.expect(ending, codes, stored.outputs, stored.inputs).view(torch.uint8) ^ 128
    name, scales = stored.first("weight_scale")
    weight = _scaled(stored, "int8", codes, name, scales)
    if (zeros := stored.optional("weight_zero_point")) is None:
        return weight
    zeros = stored.expect("weight_zero_point", zeros, *scales.shape).reshape(-1, weight.scales.shape[1]).int() + 128
    return replace(weight, zeros=zeros.to(torch.uint8).repeat_interleave(stored.outputs // len(zeros), dim=0))


def _packed_integers(stored: StoredMatrix, ending: str, packed: Tensor) -> QuantizedWeight:
    """compressed-tensors' words, which hold codes along the inputs, and zero points along the outputs."""
    outputs, inputs = stored.outputs, stored.inputs
    if (shape := stored.optional("weight_shape")) is not None and shape.tolist() != [outputs, inputs]:
        raise stored.error("weight_shape", f"is {shape.tolist()}, but should be {[outputs, inputs]}")
    bits = 8 if packed.shape[-1:] == (_in_words(inputs, 8),) else 4
    codes = _unpacked(stored.words(ending, packed, outputs, _in_words(inputs, bits)), bits)[:, :inputs]
    weight = _scaled(stored, f"int{bits}", codes, *stored.first("weight_scale"))
    if (zeros := stored.optional("weight_zero_point")) is not None:
        zeros = stored.words("weight_zero_point", zeros, _in_words(outputs, bits), weight.scales.shape[1])
        weight = replace(weight, zeros=_unpacked(zeros.T, bits).T[:outputs])
    return _in_stored_groups(stored, weight, "weight_g_idx")


def _awq(stored: StoredMatrix, packed: Tensor) -> QuantizedWeight:
    def columns(ending: str, words: Tensor, rows: int) -> Tensor:
        nibbles = _unpacked(stored.words(ending, words, rows, stored.outputs // 8), 4)
        return nibbles.view(rows, -1, 8)[..., AWQ_NIBBLES].flatten(1).T

    weight = _scaled(stored, "int4", columns("qweight", packed, stored.inputs), "scales", stored.first("scales")[1].t())
    return replace(weight, zeros=columns(*stored.first("qzeros"), weight.scales.shape[1]))


def _gptq(stored: StoredMatrix, packed: Tensor) -> QuantizedWeight:
    outputs, inputs = stored.outputs, stored.inputs
    bits = 8 if packed.shape[:1] == (_in_words(inputs, 8),) else 4  # a config may give some layers other bits
    codes = _unpacked(stored.words("qweight", packed, _in_words(inputs, bits), outputs).T, bits)[:, :inputs]
    weight = _scaled(stored, f"int{bits}", codes, "scales", stored.first("scales")[1].t())
    words = stored.words(*stored.first("qzeros"), weight.scales.shape[1], _in_words(outputs, bits))
    if stored.declared.packing == "gptq":  # each is stored less one, and a zero borrows from its neighbour
        words = words + (0x11111111 if bits == 4 else 0x01010101)
    zeros = _unpacked(words, bits).T[:outputs]
    if not (stored.declared.symmetric and (zeros == middle(weight.format)).all()):
        weight = replace(weight, zeros=zeros)
    return _in_stored_groups(stored, weight, "g_idx")


def _in_stored_groups(stored: StoredMatrix, weight: QuantizedWeight, ending: str) -> QuantizedWeight:
    """With act-order, a group's inputs are not neighbours."""
    groups = stored.optional(ending)
    if groups is None or (groups == -1).all():  # compressed-tensors leaves -1 where it never sorted them
        return weight
    if stored.expect(ending, groups, stored.inputs).min() < 0 or groups.max() >= weight.scales.shape[1]:
        raise stored.error(ending, f"names a group outside the {weight.scales.shape[1]} that have scales")
    return replace(weight, groups=groups.long())
