"""A request whose logits are not numbers fails with that cause, and no other request can tell."""

from dataclasses import replace

import llguidance
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.engines import Engines, one, run
from tests.support.tiny import write_head, write_model
from twostroke.cluster.sampling import SamplingParams
from twostroke.engine.engine import NAN_LOGITS

DAMAGED = 77  # the token whose embedding holds a NaN
PROMPT = list(range(100, 120))
SOUND = SamplingParams(12, logit_bias=((DAMAGED, -100.0),), logprobs=1)
KINDS = [
    SamplingParams(8),
    SamplingParams(8, temperature=1.0, top_p=0.9, top_k=5),
    SamplingParams(8, logprobs=2, repetition_penalty=1.2),
    SamplingParams(8, grammar=llguidance.grammar_from("regex", "[a-z]{20}")),
    SamplingParams(8, logit_bias=((DAMAGED, 100.0),)),
]


def damaged(folder, tensor):
    model = write_model(folder / "model")
    tensors = load_file(model / "model.safetensors")
    tensors[tensor][DAMAGED, 3] = torch.nan
    save_file(tensors, model / "model.safetensors")
    return Engines(model, {"head": write_head(folder / "head", model)})


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    return damaged(tmp_path_factory.mktemp("nan"), "model.embed_tokens.weight")


@pytest.mark.parametrize(
    ("flags", "remote"),
    [
        ({}, False),
        ({"draft": "head", "length": 3, "overlap": "on"}, True),
        ({"quantize": "int8", "kv_dtype": "int8"}, False),
        ({"kernels": "reference"}, False),
    ],
    ids=str,
)
def test_it_fails_alone(engines, flags, remote):
    engine, prefill = engines(kv_tokens=256, **flags), engines(**flags) if remote else None
    expected = one(engines(**flags), PROMPT, SOUND)
    failing = [([*PROMPT[:5], DAMAGED], params) for params in KINDS[:-1]] + [(PROMPT[:9], KINDS[-1])]
    failing.append(([5, DAMAGED, 6, 7], SamplingParams(0, prompt_logprobs=1)))
    for request in failing:  # alone, since a greedy step has a path of its own
        assert one(engine, *request, prefill).failure == NAN_LOGITS
    *failed, beside = run(engine, [*failing, (PROMPT, SOUND)], prefill)
    assert [answer.failure for answer in failed] == [NAN_LOGITS] * len(failing)
    after = one(engine, PROMPT[:-1], SOUND, prefill)  # in the pages that they left
    assert (beside.tokens, beside.logprobs, beside.failure) == (expected.tokens, expected.logprobs, None)
    assert after.logprobs == one(engines(**flags), PROMPT[:-1], SOUND).logprobs


def test_one_logit_is_enough(tmp_path):
    engine = damaged(tmp_path, "lm_head.weight")()
    masked = replace(KINDS[3], grammar=llguidance.grammar_from("regex", "[0-9]{20}"), logprobs=0)
    assert [one(engine, PROMPT, params).failure for params in (*KINDS[:3], masked)] == [NAN_LOGITS] * 4
