"""Runs one operation on the gpu kernels and on the reference, from the same values."""

import dataclasses
import os

import pytest
import torch

from twostroke.cluster.pages import PAGE_TOKENS
from twostroke.kernels import interface as k
from twostroke.kernels.gpu import GpuKernels
from twostroke.kernels.gpu.device import Cuda, Interpreter
from twostroke.kernels.gpu.fp8 import has_fp8
from twostroke.kernels.interface import Rows, Slots
from twostroke.kernels.reference import ReferenceKernels

ON_GPU = os.environ["TRITON_INTERPRET"] == "0"
# On the interpreter float16 stands for bfloat16, but in the run that `test_bfloat16.py` starts.
EMULATED = not ON_GPU and "TEST_BFLOAT16" in os.environ
HALF = torch.bfloat16 if ON_GPU or EMULATED else torch.float16
SLOW_WITHOUT_GPU = pytest.mark.gpu if ON_GPU else pytest.mark.long
TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
UNTOUCHED = 7.0


def make_kernels(dtype, reproducible=False, fp8_kv=False):
    return GpuKernels(Cuda() if ON_GPU else Interpreter(), dtype, reproducible, fp8_kv)


def with_fp8_units(kernels):
    if not ON_GPU:
        kernels.gpu.chip = dataclasses.replace(kernels.gpu.chip, arch=89)
    if not has_fp8(kernels.gpu.chip):
        pytest.skip("this GPU has no FP8 units")
    return kernels


def assert_rows_close(actual, expected, dtype):
    """For attention, whose outputs shrink as keys are added: the tolerance is a share of each row's own spread."""
    spread = expected.square().mean(1, keepdim=True).sqrt().clamp(min=1e-30)
    tolerance = TOLERANCES[dtype]
    torch.testing.assert_close(actual.float().cpu() / spread, expected / spread, rtol=tolerance, atol=tolerance)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


class Pair:
    def __init__(self, kernels, reference=None):
        self.gpu, self.reference = kernels, reference or ReferenceKernels()
        self.fp8_kv = kernels.kv_layout.endswith("fp8")
        self.dtype, self.device = kernels.dtype, kernels.device

    def random(self, *shape, scale=1.0):
        """float32 values that the precision under test holds exactly."""
        return (torch.randn(shape) * scale).to(self.dtype).float()

    def random_kv(self, *shape):
        return torch.randn(shape).to(torch.float8_e4m3fn).float() if self.fp8_kv else self.random(*shape)

    def move(self, value):
        """A copy on the device, of a tensor or of a dataclass that holds some."""
        if dataclasses.is_dataclass(value):
            moved = {field.name: self.move(getattr(value, field.name)) for field in dataclasses.fields(value)}
            return type(value)(**moved)
        return value.to(self.device, copy=True) if isinstance(value, torch.Tensor) else value

    def framed(self, values, dtype=None, margin=16):
        """The values as activations, inside a larger buffer whose rest `check` expects to be untouched."""
        rows, width = values.shape
        frame = torch.full((rows + 2, width + 2 * margin), UNTOUCHED, dtype=dtype or self.dtype, device=self.device)
        return frame[1:-1, margin:-margin].copy_(values)

    def poisoned(self, rows, width, dtype=None):
        return self.framed(torch.full((rows, width), torch.nan), dtype)

    def check(self, actual, expected):
        tolerance = TOLERANCES[self.dtype]
        torch.testing.assert_close(actual.float().cpu(), expected, rtol=tolerance, atol=tolerance)
        if actual._base is not None and actual._base.dim() == 2:
            frame = actual._base.clone()
            frame.as_strided(actual.shape, actual.stride(), actual.storage_offset()).fill_(UNTOUCHED)
            assert (frame == UNTOUCHED).all(), "the kernel wrote outside its output"

    def check_attention(self, actual, expected):
        self.check(actual, expected)
        assert_rows_close(actual, expected, self.dtype)

    def cache_from(self, cache):
        """The reference's KV in the layout of the gpu kernels."""
        cache = cache if cache.dim() == 3 else cache.permute(0, 1, 3, 2, 4).flatten(1, 2)
        if self.fp8_kv:
            return cache.to(torch.float8_e4m3fn).view(torch.uint8).to(self.device).contiguous()
        return cache.to(self.device, self.dtype, copy=True).contiguous()


def ragged(runs, padding_rows=0, padding_requests=0, ahead=0):
    """Rows for (tokens before, new tokens) of each request, over shuffled pages; and how many pages that takes."""
    width = -(-max(before + new + ahead for before, new in runs) // PAGE_TOKENS)
    count = len(runs) + 1
    pages = (torch.randperm(count * width) + 1).int().view(count, width)
    tokens = torch.randint(1000, (count, width * PAGE_TOKENS), dtype=torch.int32)
    state = Slots(torch.zeros(count, k.FIELDS, dtype=torch.int32), tokens, pages)
    slots, positions, starts = [], [], [0]
    for slot, (before, new) in zip(torch.randperm(len(runs)).tolist(), runs, strict=True):
        state.fields[slot, k.LENGTH] = before
        slots += [slot] * new
        positions += range(before, before + new)
        starts.append(len(slots))
    slots, positions = ints(slots + [len(runs)] * padding_rows), ints(positions + [0] * padding_rows)
    slot_mapping = pages[slots, positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS
    slot_mapping[starts[-1] :] = -1
    starts, longest = ints(starts + starts[-1:] * padding_requests), max(new for _, new in runs)
    rows = Rows(state, slots, starts, longest, positions, positions + ahead, tokens[slots, positions], slot_mapping)
    return rows, count * width + 1


def rope_table(positions, rotated):
    angles = torch.arange(positions)[:, None] * 1e4 ** -(torch.arange(0, rotated, 2) / rotated)
    return torch.cat([angles.cos(), angles.sin()], dim=1)
