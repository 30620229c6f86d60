"""Draft rows that the device deals out by confidence: laid out as the host would have, and with no change of text."""

import random
from dataclasses import replace
from itertools import accumulate
from operator import mul

import pytest
import torch

from tests.support.engines import Engines, prompt, run
from tests.support.tiny import write_model
from tests.support.tiny_drafts import write_dspark
from twostroke.cluster.sampling import SamplingParams
from twostroke.decode import engine as decode_engine
from twostroke.decode.speculation.costs import CostCurve, Costs
from twostroke.engine.runner.batch import StepInputs
from twostroke.engine.runner.dealing import Dealer
from twostroke.engine.runner.plan import Limits, Plan, PlanEntry
from twostroke.kernels.reference import ReferenceKernels

LIMITS = Limits(slots=12, rows=128, tokens=256, drafts=5, pages=1)


class Padding(ReferenceKernels):
    def bucket(self, count):
        return -(-count // 8) * 8


def random_plan(draw):
    slots, entries = draw.sample(range(LIMITS.slots), draw.randint(3, LIMITS.slots)), []
    for slot in slots[:-2]:
        most = draw.randint(0, LIMITS.drafts)
        entries.append(PlanEntry(slot, 1, draw.randint(0, most), most=most * (draw.random() < 0.8)))
    entries += [
        PlanEntry(slot, draw.randint(1, 20), sample=draw.random() < 0.5) for slot in slots[-2 : draw.choice([-2, None])]
    ]
    return Plan(entries, [entry.slot for entry in entries if entry.drafts or entry.most], LIMITS.drafts)


@pytest.mark.parametrize("seed", range(40))
def test_the_likeliest_drafts_get_the_rows_that_the_host_would_have_staged(seed):
    draw, kernels = random.Random(seed), Padding()
    plan = random_plan(draw)
    stated = {slot: draw.choices([0.0, 0.25, 0.5, 1.0, 1.0], k=LIMITS.drafts) for slot in plan.drafting}
    confidence = torch.full((LIMITS.drafts, kernels.bucket(LIMITS.slots)), torch.nan)
    for place, values in enumerate(stated.values()):
        confidence[:, place] = torch.tensor(values)

    expected = [
        replace(entry, drafts=0, confidences=stated[entry.slot][: entry.most]) if entry.most else entry
        for entry in plan.entries
    ]
    offers = [(chance, entry) for entry in expected for chance in accumulate(entry.confidences or (), mul)]
    for _, entry in sorted(offers, key=lambda offer: -offer[0])[
        : sum(each.drafts for each in plan.entries if each.most)
    ]:
        entry.drafts += 1
    staged, inputs = (StepInputs(kernels, LIMITS, recurrent=True) for _ in range(2))
    staged.stage(replace(plan, entries=expected))

    dealer, shape = Dealer(kernels, LIMITS, inputs, confidence), inputs.stage(plan)
    dealer.stage(plan, shape)
    dealer.deal(shape)
    dealer.report(plan)()
    assert plan.entries == expected
    assert {name: part.tolist() for name, part in inputs.parts.items()} == {
        name: part.tolist() for name, part in staged.parts.items()
    }


def test_dealing_changes_no_token(tmp_path, monkeypatch):
    write_dspark(tmp_path / "draft", model := write_model(tmp_path / "model"))
    engines = Engines(model, {"dspark": tmp_path / "draft"})
    costs = Costs(CostCurve({1: 1.0, 30: 1.0, 60: 3.0}), CostCurve({1: 0.0}), CostCurve({1: 0.0}))
    monkeypatch.setattr(decode_engine, "measure_costs", lambda _: costs)
    engine, planned = engines("dspark", overlap="on"), []
    step = engine.executor.step
    engine.executor.step = lambda plan: planned.extend((entry, entry.drafts) for entry in plan.entries) or step(plan)

    requests = [
        (prompt(5 + 9 * seed, seed), SamplingParams(20 + seed, temperature=seed % 2, seed=seed)) for seed in range(12)
    ]
    requests.append((prompt(9), SamplingParams(6, logprobs=1)))  # while it runs, nothing is dealt
    answers = run(engine, requests)
    assert [answer.tokens for answer in answers] == [answer.tokens for answer in run(engines(), requests)]
    assert any(entry.drafts > share for entry, share in planned) and engine.counters.accepted_tokens
    assert engine.counters.draft_tokens == sum(output.drafted for answer in answers for output in answer.outputs)
