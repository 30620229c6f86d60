"""Drives a runner by hand, and asks transformers the same questions."""

import torch

from tests.kernels.plain_recall import widened
from twostroke.cluster.sampling import SamplingParams
from twostroke.cluster.settings import Settings
from twostroke.engine.executor.start import load_executor
from twostroke.engine.runner.plan import Plan, PlanEntry

PAGES_A_SLOT = 8


def open_runner(model, draft="none", **settings):
    usual = {"kv_tokens": 512, "max_running": 4, "max_model_len": 128, "step_tokens": 128, "device": "cpu"}
    settings = Settings(model=str(model), draft=str(draft), **usual | settings)
    return load_executor(settings)


def some_tokens(count, seed=0):
    return torch.randint(3, 259, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def pages_of(slot):
    """Backwards, so that nothing can rely on their order."""
    return list(range((slot + 1) * PAGES_A_SLOT, slot * PAGES_A_SLOT, -1))


def admit(runner, slot, tokens, length=0, write_from=0, pages=None, **sampling):
    runner.open(slot, tokens, SamplingParams(**sampling), length, write_from)
    for number, group in enumerate(runner.layout.groups):
        spans = group.page_tokens // 16  # a slot needs fewer of such pages
        own = [page * (page <= group.pages) for page in pages or [each // spans for each in pages_of(slot)[::spans]]]
        runner.map_pages(slot, number, 0, own)


def in_every_group(runner, pages):
    return [(group, pages) for group in range(len(runner.layout.groups))]


def logits_of(runner, tokens, chunks=None, company=False):
    """Every position's logits, computed in chunks of these sizes, and perhaps behind another request's rows."""
    found = []
    admit(runner, 0, tokens)
    admit(runner, 1, some_tokens(100, seed=9))
    for size in chunks or [len(tokens)]:
        entries = [PlanEntry(1, 3, sample=False)] * company + [PlanEntry(0, size, sample=False, scored=size)]
        runner.step(Plan(entries, before_sampling=lambda logits: found.append(logits.values.clone())))()
    return torch.cat(found)


def generate(runner, prompt, count, drafts=0, **sampling):
    admit(runner, 0, prompt, **sampling)
    (output,) = runner.step(Plan([PlanEntry(0, len(prompt))]))()
    while len(output) < count:
        output += runner.step(Plan([PlanEntry(0, 1, drafts)], [0] if drafts else [], drafts))()[0]
    return output[:count]


def draft_logits(runner, slots, depth):
    """Propose one more draft. Gives each slot's logits over the target's vocabulary, and its confidence."""
    confidence = runner.propose(slots, depth)
    runner = getattr(runner, "runner", runner)  # the first of several ranks
    vocabulary = runner.draft.vocabulary
    logits = vocabulary.logits(len(slots), runner._work)
    recalled = torch.zeros(len(slots), 0, dtype=torch.int32)
    if hasattr(vocabulary, "recalled"):
        recalled = vocabulary.recalled(len(slots), runner._work)
    return widened(logits, vocabulary.token_ids, recalled, runner.model.vocab_size), confidence


@torch.no_grad()
def oracle_logits(model, tokens):
    return model(torch.tensor([tokens])).logits[0]


@torch.no_grad()
def oracle_greedy(model, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(oracle_logits(model, tokens)[-1].argmax()))
    return tokens[len(prompt) :]


@torch.no_grad()
def oracle_states(model, tokens):
    """The input of every layer, the output of the last, and that after the final norm."""
    last = []
    with model.model.norm.register_forward_pre_hook(lambda _, inputs: last.append(inputs[0])):
        states = model(torch.tensor([tokens]), output_hidden_states=True).hidden_states
    return [state[0] for state in (*states[:-1], *last, states[-1])]


def assert_greedy_but_for_near_ties(model, prompt, output, margin):
    """Each token is transformers' choice after the tokens before it, or within `margin` of that choice's logit."""
    logits = oracle_logits(model, [*prompt, *output])[len(prompt) - 1 : -1]
    shortfall = logits.max(dim=1).values - logits[range(len(output)), output]
    assert shortfall.max() <= margin, shortfall
    return int((shortfall > 0).sum())
