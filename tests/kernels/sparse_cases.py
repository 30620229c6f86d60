"""The operations of sparse attention and of DeepSeek-V4, each giving its result on any kernel set.

Indexer inputs are small whole numbers, so that scores are exact and tie often.
"""

from dataclasses import replace

import torch

from tests.kernels.batches import make_rows, make_slots
from twostroke.kernels import interface as k
from twostroke.kernels.activation import TANH_GELU, Activation
from twostroke.kernels.reference import ReferenceKernels

RUNS, WIDTH = [(1, 0, 2), (0, 298, 2), (2, 22, 2)], 304


class Case:
    def __init__(self, kernels):
        self.kernels, self.generator, self.state = kernels, torch.Generator().manual_seed(0), make_slots(3, WIDTH)
        self.pages = self.move(self.state.pages)
        self.rows = self.lay_out(1)

    def lay_out(self, tokens_per_entry):
        rows = make_rows(ReferenceKernels(), self.state, RUNS, tokens_per_entry)
        names = "slots", "starts", "positions", "horizons", "slot_mapping"
        return replace(
            rows, state=k.Slots(None, None, self.pages), **{name: self.move(getattr(rows, name)) for name in names}
        )

    def move(self, tensor):
        return tensor.to(self.kernels.device)

    def floats(self, *shape):
        return self.move(torch.randn(shape, generator=self.generator).bfloat16().float())

    def activations(self, width, whole=False):
        values = self.floats(len(self.rows), width + 16)
        return (values.round() if whole else values).to(self.kernels.dtype)[:, 8:-8]

    def cache(self, size, entries, whole=False):
        cache = self.kernels.mla_cache(3 * WIDTH // 16 + 1, size, 0, entries)
        values = self.floats(len(cache) * entries, size)
        places = self.move(torch.arange(len(values), dtype=torch.int32))
        self.kernels.store_entries((values.round() if whole else values).to(self.kernels.dtype), places, cache)
        return cache

    def selected(self, run, top, first_key=0):
        out = self.move(torch.zeros(len(self.rows), top, dtype=torch.int32))
        keys, weights = (
            k.Entries(self.cache(20, 16 // run, whole=True), self.pages, run),
            self.floats(len(out), 3).round(),
        )
        self.kernels.select(self.activations(60, whole=True), weights, self.rows, keys, first_key, out)
        return out

    def selected_blocks(self, block, top, local):
        out = self.move(torch.zeros(len(self.rows), top * block, dtype=torch.int32))
        keys = k.Entries(self.cache(20, 16, whole=True), self.pages)
        self.kernels.select_blocks(self.activations(20, whole=True), self.rows, keys, block, local, out)
        return out

    def attended(self, window, run, top):
        selected, out = self.selected(run, top) if top else None, self.activations(19 * 40)
        sources = [k.Entries(self.cache(40, 16), self.pages, window=window)] if window else []
        sources += [k.Entries(self.cache(40, max(16 // run, 1)), self.pages, run, selected=selected)] if run else []
        heads = k.MLAHeads(
            19, 40, 0, 0.2, None, None, first_key=int(not run), sinks=self.floats(19) if window else None
        )
        self.kernels.sparse_attention(self.activations(19 * 40), out[:, :0], self.rows, heads, sources, out)
        return out

    def compressed(self, ratio, overlap):
        width, out = 40 * (1 + overlap), self.activations(40)
        pending, compressor = (
            self.floats(3 * WIDTH // 16 + 1, 16, 2 * width),
            k.Compressor(ratio, overlap, self.floats(ratio, width)),
        )
        self.kernels.compress(self.rows, pending, compressor, self.lay_out(ratio).slot_mapping, out)
        return out

    def rotated(self, biased=False, **options):
        x, norm = self.activations(3 * 24), k.Norm(self.floats(24), 1e-6)
        rotary = k.Rotary(24, norm, self.floats(24) if biased else None, self.floats(WIDTH, 8).tanh(), **options)
        self.kernels.rotate(x, self.rows.positions, rotary)
        return x

    def stream_gates(self, width):
        out = self.floats(len(self.rows), width)
        gates = k.StreamGates(4, self.floats(width), self.floats(width), 1e-3, 3)
        self.kernels.gate_streams(self.floats(*out.shape), gates, out)
        return out

    def activated(self, activation):
        out = self.activations(40)
        self.kernels.activate(self.activations(40), self.activations(40), activation, out)
        self.kernels.soft_cap(out, 2.0)
        return out

    def routed(self, hashed):
        count, table = len(self.rows), self.move(torch.tensor([[4, 0, 2], [1, 2, 6]], dtype=torch.int32))
        routing = k.Routing(
            False, self.floats(7), normalise=True, scale=1.5, sqrt_softplus=True, expert_scales=self.floats(7)
        )
        routing = replace(routing, table=table, repeats=self.floats(2, 3).abs()) if hashed else routing
        picks, weights = self.move(torch.zeros(count, 3, dtype=torch.int32)), self.floats(count, 3)
        self.kernels.route(8 * self.floats(count, 7), routing, picks, weights, self.rows.positions % 2)
        return torch.cat([picks, weights], dim=1)


CASES = {
    "select": lambda case: case.selected(1, 7, first_key=1),
    "select compressed": lambda case: case.selected(4, 40),
    "select blocks": lambda case: case.selected_blocks(4, 5, 2),
    "select long blocks": lambda case: case.selected_blocks(128, 2, 1),
    "window": lambda case: case.attended(20, 0, 0),
    "window and all compressed": lambda case: case.attended(20, 32, 0),
    "window and selected": lambda case: case.attended(9, 4, 18),
    "selected": lambda case: case.attended(0, 1, 18),
    "compress": lambda case: case.compressed(4, False),
    "compress with overlap": lambda case: case.compressed(2, True),
    "rotate": lambda case: case.rotated(biased=True),
    "rotate the end back": lambda case: case.rotated(first=16, interleaved=True, inverse=True, back=3),
    "read gates": lambda case: case.stream_gates(4),
    "all gates": lambda case: case.stream_gates(24),
    "gelu": lambda case: case.activated(TANH_GELU),
    "clamped": lambda case: case.activated(Activation(1.702, limit=0.75, up_offset=1.0)),
    "route": lambda case: case.routed(hashed=False),
    "route by token": lambda case: case.routed(hashed=True),
}


def check(name, kernels, tolerance):
    found, expected = (CASES[name](Case(each)).cpu() for each in (kernels, ReferenceKernels()))
    tolerance *= expected.is_floating_point()
    torch.testing.assert_close(found.to(expected.dtype), expected, atol=tolerance, rtol=tolerance)
