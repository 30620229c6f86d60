"""Each kernel's own test fails once a fault is planted in the kernel's source."""

import importlib
import inspect
import sys

import pytest
import torch

from tests.gpu import test_attention as attention
from tests.gpu import test_delta_rule as delta
from tests.gpu import test_memory as memory
from tests.gpu import test_penalties as penalties
from tests.gpu import test_quantized as quantized
from tests.gpu import test_rows as rows
from tests.gpu import test_sparse as sparse
from tests.gpu import test_tokens as tokens
from tests.gpu.pairs import ON_GPU, Pair, make_kernels, with_fp8_units
from tests.gpu.test_compile import KERNELS

pytestmark = pytest.mark.skipif(ON_GPU, reason="on a GPU, a faulty kernel may end the process")


def on_fp8_units(test):
    return lambda _, *arguments: test(Pair(with_fp8_units(make_kernels(torch.float16))), *arguments)


EDGES = attention.test_attention, "edges"
SPLIT = attention.test_attention, "one stream, split"
ROPE = attention.test_rope_write, 4, 2, 16, 16, ""
MLA = attention.test_mla_write_and_attention, *attention.MLA[0]
EXPERTS = rows.test_grouped_linear, 23, 5, 3, False, False
FP8 = on_fp8_units(quantized.test_linear_on_fp8_units), "block", 3, True
RECURRENT = (delta.test_rejected_drafts_leave_no_trace_and_snapshots_resume,)
CHUNKED = (delta.test_a_chunk_of_one_repeated_token_keeps_its_precision,)
SPARSE = sparse.test_matches_the_reference
SHARED = (sparse.test_a_rows_entries_are_split_where_programs_are_few,)
SAMPLE = tokens.test_sample, "plain"
SLOW = RECURRENT, CHUNKED, SHARED, SAMPLE, SPLIT, (SPARSE, "select")

# The function, what its source says, what it is to say, and the test with its arguments.
FAULTS = [
    # A dropped page, or other part of the work
    ("attention.attention_kernel", "tl.max(newest, 0)", "tl.max(newest, 0) // 16 * 16 - 1", EDGES),
    ("attention.merge_kernel", "(split < splits)", "(split < splits - 1)", SPLIT),
    ("work_list.work_list_kernel", "tl.store(counts, item_count)", "tl.store(counts, item_count - 1)", EDGES),
    ("sparse_attention.sparse_attention_kernel", "end - first, 0)", "end - first - 32, 0)", (SPARSE, "window")),
    ("sparse_attention.merge_entries_kernel", "split < splits", "split < splits - 1", SHARED),
    ("indexer.score_kernel", "scored < seen, other=0)", "scored < seen - 16, other=0)", (SPARSE, "select compressed")),
    ("pages.pages_kernel", "values, word < words)", "values, word < words * (index < 2))",
     (memory.test_pages_pack_as_plain_indexing_does,)),
    ("delta_chunks.delta_chunks_kernel", "while kept < CHUNK:", "while kept < CHUNK - 1:", CHUNKED),
    ("moe.list_kernel", "tl.minimum(count, rows)", "tl.minimum(count, rows) - 1", EXPERTS),
    ("rowwise.mix_kernel", "static_range(PARTS)", "static_range(PARTS - 1)", (rows.test_mix, False)),
    # A wrong scale
    ("attention.add_block", "weight, total):", "weight, total):\n    scale *= 1.02", EDGES),
    ("quantized.by_group", "start // GROUP +", "0 * start +", (quantized.test_linear, "int4-zeros", 21, False, 24)),
    ("quantized.fp8_product", "start // FP8_BLOCK * ALL_ROWS + row", "row", FP8),
    ("quantized.round_inputs_kernel", "scales + block, scale,", "scales + block, scale * 1.02,", FP8),
    ("delta_rule.delta_rule_kernel", "L2_EPS) * scale", "L2_EPS) * scale * 1.02", RECURRENT),
    ("rowwise.norm_kernel", "/ WIDTH", "/ COLUMNS", (rows.test_norm_in_place, 67, 72)),
    ("rope.mla_write_kernel", "/ RANK", "/ COLUMNS", MLA),
    ("rope.rotate_kernel", "values, 1) / SIZE + eps", "values, 1) / COLUMNS + eps", (SPARSE, "rotate")),
    ("activations.gate_kernel", "/ WIDTH", "/ COLUMNS", (delta.test_gates, 72, True, 24)),
    ("activations.glu_kernel", "(slope + cubic", "(1.0 + cubic", (SPARSE, "clamped")),
    ("activations.soft_cap_kernel", "2.0 * values / cap", "2.0 * values", (SPARSE, "gelu")),
    ("streams.gate_streams_kernel", "STREAMS, 2.0 /", "STREAMS, 1.0 /", (SPARSE, "all gates")),
    ("moe.route_kernel", "shares * scale", "shares", (rows.test_route, "grouped")),
    ("sampling.sample_kernel", "(values - peak) / temperature", "(values - peak)", SAMPLE),
    # A mask, or an index, off by one
    ("attention.attention_kernel", "key[None, :] <= newest", "key[None, :] - 1 <= newest", EDGES),
    ("attention.attention_kernel", "KEYS - 1 > all_to", "KEYS - 2 > all_to", EDGES),
    ("attention.attention_kernel", "start < all_from", "start + 1 < all_from", EDGES),
    ("work_list.oldest_key", "position + 1 - window", "position - window", (attention.test_attention, "window")),
    ("sparse_attention.sparse_attention_kernel", "end, count)", "end + 1, count)", (SPARSE, "window")),
    ("indexer.select_kernel", "<= ties", "< ties", (SPARSE, "select")),
    ("compressor.compress_kernel", "row) + 1 -", "row) -", (SPARSE, "compress")),
    ("delta_chunks.prepare_chunks_kernel", "earlier <= later", "earlier < later", CHUNKED),
    ("delta_rule.convolve_kernel", "if tap > 0:", "if tap > 1:", RECURRENT),
    ("gemm.gemm_kernel", "row < rows", "row < rows - 1", (rows.test_linear, 3, "")),
    ("moe.grouped_gemm_kernel", "live = place <", "live = place + 1 <", EXPERTS),
    ("rope.rope_kernel", "is_query | (entry >= 0)", "is_query | (entry >= 0) & (row > 0)", ROPE),
    ("rowwise.copy_kernel", "indexed >= 0", "indexed > 0", (rows.test_scatter_skips_negative_indices, 72)),
    ("rowwise.activate_kernel", "column < WIDTH", "column <= WIDTH", (rows.test_linear, 21, "gated norm")),
    ("penalties.penalty_kernel", "place >= prompt", "place > prompt", (penalties.test_penalties,)),
    ("slots.lay_out_kernel", "position >= tl.load", "position > tl.load", (tokens.test_lay_out, 1)),
    ("slots.accept_kernel", "depth < accepted", "depth <= accepted", (tokens.test_accept, 3, 72)),
]  # fmt: skip


def plant(name, right, wrong, folder, monkeypatch):
    """Triton reads a function's source from its file, so the faulty one gets a file too."""
    module, name = name.split(".")
    module = importlib.import_module(f"twostroke.kernels.gpu.{module}")
    sound, path, made = getattr(module, name), folder / f"{name}.py", {}
    source = inspect.getsource(sound.fn)
    assert source.count(right) == 1
    path.write_text(source.replace(right, wrong))
    exec(compile(path.read_text(), path, "exec"), vars(module), made)
    for user_name, user in sys.modules.items():
        if user_name.startswith("twostroke.kernels.gpu.") and getattr(user, name, None) is sound:
            monkeypatch.setattr(user, name, made[name])


def as_parameters(fault):
    return pytest.param(*fault, id=f"{fault[0]}: {fault[1]}", marks=[pytest.mark.long] * (fault[3] in SLOW))


@pytest.mark.parametrize(("name", "right", "wrong", "case"), [as_parameters(fault) for fault in FAULTS])
def test_a_planted_fault_is_caught(one_pair, tmp_path, monkeypatch, name, right, wrong, case):
    plant(name, right, wrong, tmp_path, monkeypatch)
    with pytest.raises(AssertionError):
        case[0](one_pair, *case[1:])


def test_planting_alone_fails_nothing(one_pair, tmp_path, monkeypatch):
    plant("attention.attention_kernel", "item < 0", "item <= -1", tmp_path, monkeypatch)
    plant("work_list.oldest_key", "window > 0", "window >= 1", tmp_path, monkeypatch)
    attention.test_attention(one_pair, "edges")


def test_every_kernel_has_a_fault():
    assert {name.split(".")[1] for name, *_ in FAULTS} >= KERNELS
