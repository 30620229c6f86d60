"""The SmolLM2 models on their real weights, against transformers in float32."""

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoTokenizer

from tests.engine.models import plain_drafts as plain
from tests.support.clusters import start_cluster
from tests.support.runners import (
    admit,
    assert_greedy_but_for_near_ties,
    draft_logits,
    generate,
    logits_of,
    open_runner,
    oracle_logits,
    oracle_states,
)
from tests.support.tiny_families import load_oracle
from twostroke.checkpoint.hub import resolve
from twostroke.checkpoint.tensor_index import fingerprint
from twostroke.engine.loader.model_config import shipped_head
from twostroke.engine.runner.plan import Plan, PlanEntry
from twostroke.kernels.cpu.processor import FAST_BF16_DOT

pytestmark = pytest.mark.real_model

SMALL, LARGER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
QUESTIONS = ["Why is the sky blue?", "Write a Python function that reverses a string."]
UNROUNDED = {"activations": "float32", "kv_dtype": "float32"}
# The largest error of a logit, and the gap of a near-tie, by the type of a GEMM's inputs and that of the KV.
BOUNDS = {
    ("float32", "float32"): (1e-3, 1e-3),
    ("float32", "float16"): (0.08, 0.03),
    ("bfloat16", "float16"): (1, 0.25),
}
DEFAULTS = "bfloat16" if FAST_BF16_DOT else "float32", "float16"


def prompts(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]


@pytest.fixture(scope="module")
def small():
    folder = resolve(SMALL)
    return folder, load_oracle(folder), prompts(folder)


@pytest.mark.parametrize(("settings", "precisions"), [(UNROUNDED, ("float32", "float32")), ({}, DEFAULTS)])
def test_logits_and_greedy_tokens(small, settings, precisions):
    (folder, oracle, chats), (tolerance, near_tie) = small, BOUNDS[precisions]
    runner = open_runner(folder, **settings)
    for prompt in chats:
        output = generate(runner, prompt, 48)
        ties = assert_greedy_but_for_near_ties(oracle, prompt, output, near_tie)
        error = (logits_of(runner, prompt + output) - oracle_logits(oracle, prompt + output)).abs()
        arithmetic = runner.identity.fingerprint.advisory["arithmetic"]
        print(f"{arithmetic}: {ties} near-ties, error mean {error.mean():.2g}, most {error.max():.2g}")
        assert error.max() < tolerance and error.mean() < tolerance / 10 and ties <= 2


@torch.no_grad()
def test_auto_takes_the_shipped_head_whose_logits_match_a_plain_implementation(small):
    folder, oracle, (prompt, _) = small
    runner = open_runner(folder, "auto", **UNROUNDED)
    assert runner.identity.details["draft_kind"] == "mtp"
    admit(runner, 0, prompt)
    tokens = prompt + runner.step(Plan([PlanEntry(0, len(prompt))]))()[0]
    logits = torch.cat([draft_logits(runner, [0], depth)[0] for depth in range(4)])
    drafts, states = runner.read_tokens(0, len(tokens), 4), oracle_states(oracle, tokens[:-1])
    expected = plain.trained_mtp(shipped_head("fingerprint", fingerprint(folder)), oracle, states, tokens, drafts)
    assert_close(logits, expected, atol=2e-3, rtol=0)


@pytest.mark.long
def test_the_larger_model_through_the_whole_cluster():
    folder = resolve(LARGER)
    oracle, chats = load_oracle(folder), prompts(folder)
    logits = logits_of(open_runner(folder, **UNROUNDED), chats[0])
    print(f"error most {(logits - oracle_logits(oracle, chats[0])).abs().max():.2g}")
    assert_close(logits, oracle_logits(oracle, chats[0]), atol=1e-3, rtol=0)
    with start_cluster(folder, draft_length=3) as cluster:
        for prompt in chats:
            body = {"prompt": prompt, "max_tokens": 32, "temperature": 0, "return_token_ids": True}
            output = cluster.post("/v1/completions", body)["choices"][0]["token_ids"]
            assert (
                len(output) > 16 and assert_greedy_but_for_near_ties(oracle, prompt, output, BOUNDS[DEFAULTS][1]) <= 2
            )
