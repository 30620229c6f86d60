"""Each draft's own logits against an independent implementation. Equal text would prove nothing about them."""

import json
from functools import partial

import pytest
import torch
from torch.testing import assert_close

from tests.engine.models import plain_drafts as plain
from tests.support.own_drafts import OwnDraft
from tests.support.runners import (
    admit,
    draft_logits,
    generate,
    in_every_group,
    open_runner,
    oracle_states,
    pages_of,
    some_tokens,
)
from tests.support.tiny import write_head, write_model
from tests.support.tiny_drafts import write_dspark, write_eagle3
from tests.support.tiny_families import edit_config, load_oracle, mtp_oracle, randomise
from twostroke.engine.runner.plan import Plan, PlanEntry

DEPTH = 4
EAGLE3 = {
    "specforge": ("specforge", (2, 3, 4), {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 2, 3]}}),
    "specforge's norm_output": (
        "specforge",
        (1, 6, 3),
        {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 5, 2]}, "norm_output": True},
    ),
    "specforge without its last norm": ("specforge", (2, 3, 4), {"target_layer_ids": [1, 2, 3], "norm_output": False}),
    "speculators": (
        "speculators",
        (1, 2, 3),
        {"eagle_aux_hidden_state_layer_ids": [1, 2, 3], "norm_before_residual": True, "norm_before_fc": True},
    ),
    "speculators, 3.1": (
        "speculators",
        (0, 2, 5),
        {"eagle_aux_hidden_state_layer_ids": [0, 2, 5], "fc_norm": True, "norm_output": True},
    ),
    "deepspec": ("deepspec", (1, 2, 3, 4, 5), {"target_layer_ids": [0, 1, 2, 3, 4]}),
}
DSPARK = {
    "deepspec": {},
    "gated": {"markov_head_type": "gated", "confidence_head_with_markov": False},
    "rnn": {"markov_head_type": "rnn"},
    "speculators": {"layout": "speculators"},
    "no heads": {"markov_rank": 0, "enable_confidence_head": False},
    "masks only": {"layout": "speculators", "sample_from_anchor": False},
}
CASES = [
    "mtp",
    "mtp of format version 1",
    "native deepseek_v3",
    "native glm4_moe",
    *(f"own {name}" for name in ("deepseek_v32", "glm_moe_dsa", "deepseek_v4", "deepseek_v4 dspark")),
    "native qwen3_5_text",
    "native qwen3_5_moe_text",
    *(f"eagle3 {name}" for name in EAGLE3),
    *(f"dspark {name}" for name in DSPARK),
]
KINDS = ["mtp", "native deepseek_v3", "eagle3 specforge", "dspark rnn"]


@pytest.fixture
def build(family, tiny_model, tiny_head, tmp_path):
    """build(case) gives the target's folder, what --draft should be, transformers' target, and the draft's oracle."""

    def built(case):
        kind, _, variant = case.partition(" ")
        if kind == "mtp":
            head = write_head(tmp_path, tiny_model, version=1) if variant else tiny_head
            return tiny_model, head, load_oracle(tiny_model), partial(plain.trained_mtp, head)
        folder, model = family(variant if kind in ("native", "own") else "llama")
        if kind == "own":
            return folder, "auto", model, OwnDraft(model, randomise)
        if kind == "native":
            return folder, "auto", model, partial(plain.native_mtp, mtp_oracle(model))
        if kind == "eagle3":
            layout, aux_layers, config = EAGLE3[variant]
            write_eagle3(tmp_path, folder, layout, aux_count=len(aux_layers), **config)
            return folder, tmp_path, model, partial(plain.eagle3, tmp_path, aux_layers)
        write_dspark(tmp_path, folder, **DSPARK[variant])
        return folder, tmp_path, model, partial(plain.dspark, tmp_path, (0, 1, 6))

    return built


def propose_all(runner, sequences):
    """Each slot's logits and confidences at every depth. The slots come in another order each time."""
    found = {slot: ([], []) for slot in sequences}
    for depth in range(DEPTH):
        slots = sorted(sequences, reverse=bool(depth % 2))
        for slot, logits, confidence in zip(slots, *draft_logits(runner, slots, depth), strict=True):
            found[slot][0].append(logits)
            found[slot][1].append(confidence)
    return {slot: (torch.stack(logits), confidence) for slot, (logits, confidence) in found.items()}


@torch.no_grad()
def check_proposals(runner, sequences, model, oracle):
    for slot, (logits, confidence) in propose_all(runner, sequences).items():
        tokens = sequences[slot]
        drafts = runner.read_tokens(slot, len(tokens), DEPTH)
        expected = oracle(model, oracle_states(model, tokens[:-1]), tokens, drafts)
        expected, judged = expected if isinstance(expected, tuple) else (expected, [])
        assert_close(logits, expected, atol=3e-4, rtol=0)
        assert drafts == expected.argmax(dim=1).tolist()
        assert confidence == pytest.approx(judged or expected.softmax(1).max(1).values.tolist(), abs=1e-3)


@pytest.mark.parametrize(("case", "kernels"), [*((c, "cpu") for c in CASES), *((c, "reference") for c in KINDS)])
def test_logits_match_at_every_depth_after_a_prompt_and_after_verifications(build, case, kernels):
    folder, draft, model, oracle = build(case)
    runner = open_runner(folder, draft, kernels=kernels)
    sequences = {0: some_tokens(29), 2: some_tokens(1, seed=1)}
    for slot, tokens in sequences.items():
        admit(runner, slot, tokens)
    entries = [PlanEntry(slot, len(tokens)) for slot, tokens in sequences.items()]
    # Forced acceptance leaves entries made from the draft's own states both before and after the new length.
    for accepted in (2, 0, DEPTH, None):
        for tokens, new in zip(sequences.values(), runner.step(Plan(entries))(), strict=True):
            tokens += new
        check_proposals(runner, sequences, model, oracle)
        entries = [PlanEntry(slot, 1, DEPTH, forced=accepted) for slot in sequences]


@pytest.mark.parametrize("case", KINDS)
def test_proposals_are_bit_equal_after_chunks_a_prefix_hit_and_a_hand_off(build, case):
    folder, draft, _, _ = build(case)
    runner, twin, prompt = open_runner(folder, draft), open_runner(folder, draft), some_tokens(50)

    def proposals(on, slot):
        return propose_all(on, [slot])[slot][0]

    admit(runner, 0, prompt)
    ((first,),) = runner.step(Plan([PlanEntry(0, 50)]))()
    payload = runner.pack(in_every_group(runner, pages_of(0)[:4]), 0)
    cold = proposals(runner, 0)

    admit(twin, 3, [*prompt, first], length=50)
    twin.unpack(in_every_group(twin, pages_of(3)[:4]), 3, payload)
    assert torch.equal(proposals(twin, 3), cold)

    admit(twin, 0, prompt)
    for size in (16, 1, 15, 16):
        twin.step(Plan([PlanEntry(0, size, sample=False)]))()
    twin.step(Plan([PlanEntry(0, 2)]))()
    assert torch.equal(proposals(twin, 0), cold)

    # The cached pages come from a prompt that differs at the very next token.
    admit(twin, 1, [*prompt[:32], prompt[32] ^ 1, *prompt[33:]])
    twin.step(Plan([PlanEntry(1, 50)]))()
    admit(twin, 2, prompt, length=31, write_from=32, pages=pages_of(1)[:2] + pages_of(2)[2:])
    twin.step(Plan([PlanEntry(2, 19)]))()
    assert torch.equal(proposals(twin, 2), cold)


@pytest.mark.parametrize("case", KINDS)
def test_sampled_text_is_unchanged(build, case):
    folder, draft, _, _ = build(case)
    prompt, sampling = some_tokens(20), {"temperature": 0.8, "top_p": 0.9, "seed": 5}
    expected = generate(open_runner(folder), prompt, 30, **sampling)
    assert generate(open_runner(folder, draft), prompt, 30, drafts=3, **sampling) == expected


@pytest.mark.parametrize("layout", ["specforge", "speculators"])
def test_both_eagle3_layouts_default_to_the_same_taps(tmp_path, layout):
    model = write_model(tmp_path / "model", num_hidden_layers=10)
    assert open_runner(model, write_eagle3(tmp_path / "draft", model, layout)).draft.aux_layers == (2, 5, 7)


def test_specforge_s_dspark_layout_reads_like_deepspec_s(family, tmp_path):
    folder, _ = family("llama")
    spec = open_runner(folder, write_dspark(tmp_path, folder)).draft.spec
    config = json.loads((tmp_path / "config.json").read_text())
    keys = [key for key in config if "markov" in key or "confidence" in key] + ["mask_token_id", "target_layer_ids"]
    edit_config(tmp_path, *keys, architectures=["DSparkDraftModel"], dflash_config={key: config[key] for key in keys})
    assert open_runner(folder, tmp_path).draft.spec == spec


def test_a_block_that_passes_the_end_of_the_context(family, tmp_path):
    folder, _ = family("llama")
    draft, prompt = write_dspark(tmp_path, folder, block_size=40), some_tokens(100)
    runner = open_runner(folder, draft, draft_length="1", max_model_len=122)
    assert generate(runner, prompt, 22, drafts=1) == generate(open_runner(folder), prompt, 22)


def test_automatic_lengths_stop_at_the_block(family, tmp_path):
    folder, _ = family("llama")
    assert open_runner(folder, write_dspark(tmp_path, folder)).limits.drafts == 5


def test_a_draft_keeps_its_precision_unless_asked(tiny_model, tmp_path):
    head = write_head(tmp_path, tiny_model)

    def precisions(**settings):
        runner = open_runner(tiny_model, head, **settings)
        identity, quantized = runner.identity, runner.draft.projection.scales is not None
        return (
            identity.details["precision"],
            identity.details["draft_stored_precision"],
            identity.details["draft_running_precision"],
            quantized,
        )

    assert precisions(quantize="int8") == ("int8", "bfloat16", "bfloat16", False)
    assert precisions(draft_quantize="int8") == ("float32", "bfloat16", "int8", True)
