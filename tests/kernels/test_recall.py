import pytest
import torch
from torch.testing import assert_close

from tests.kernels.batches import make_rows, make_slots, set_sampling
from tests.kernels.plain_recall import recalled_logits, widened
from twostroke.kernels.cpu import CpuKernels
from twostroke.kernels.interface import Proposal
from twostroke.kernels.recall import RECALLED, Recall
from twostroke.kernels.reference import ReferenceKernels

VOCABULARY, HIDDEN = 300, 41


def recall_case(kernels, contexts, known, dtype=torch.bfloat16):
    """The rows, their logits and recalled ids, and what the logits should be."""
    count = len(contexts)
    state = make_slots(count, -(-(max(map(len, contexts)) + 1) // 16) * 16)
    state.tokens.fill_(known[0])  # what lies past a context must not count
    for slot, context in enumerate(contexts):
        state.tokens[slot, : len(context)] = torch.tensor(context)
    rows = make_rows(kernels, state, [(slot, len(context) - 1, 1) for slot, context in enumerate(contexts)])
    columns = torch.full((VOCABULARY,), -1, dtype=torch.int32)
    columns[known] = torch.arange(len(known)).int()
    output, hidden, bonuses = (
        (torch.randn(VOCABULARY, HIDDEN) / 4).to(dtype),
        torch.randn(count, HIDDEN),
        torch.randn(count, 9),
    )
    plain = hidden @ output.float().T
    logits = torch.cat([torch.full((count, RECALLED), torch.nan), plain[:, known]], dim=1)
    recalled = torch.full((count, RECALLED), -1, dtype=torch.int32)
    kernels.recall(hidden, bonuses, rows, Recall(columns, output), logits, recalled)
    expected = [recalled_logits(plain[row], known, contexts[row], bonuses[row]) for row in range(count)]
    return rows, logits, recalled, torch.stack(expected)


@pytest.mark.parametrize("kernels", [CpuKernels, ReferenceKernels])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("lengths", [(1, 2, 9), (40, 700), (4096, 4097, 4500)], ids=str)
def test_bonuses_follow_the_longest_match(kernels, dtype, lengths):
    torch.manual_seed(0)
    contexts = [torch.randint(spread, (length,)).tolist() for length in lengths for spread in (1, 2, 7, 299)]
    contexts += [[299, *context[1:]] for context in contexts]  # a token that the window may have lost
    known = torch.randperm(VOCABULARY)[:150].sort().values.int()
    _, logits, recalled, expected = recall_case(kernels(), contexts, known, dtype)
    assert_close(widened(logits, known, recalled, VOCABULARY), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("sampling", [{"temperature": 0.0}, {"temperature": 1.0}, {"top_k": 9, "top_p": 0.9}], ids=str)
@pytest.mark.parametrize("kernels", [CpuKernels, ReferenceKernels])
def test_a_recalled_token_gets_the_noise_that_the_target_gives_it(kernels, sampling):
    torch.manual_seed(1)
    kernels, known = kernels(), torch.randperm(VOCABULARY)[:37].sort().values.int()
    rows, logits, recalled, _ = recall_case(kernels, [torch.randint(300, (n,)).tolist() for n in range(1, 65)], known)
    for slot in range(len(rows)):
        set_sampling(rows.state, slot, slot, **sampling)
    picks, (drafted, sampled) = torch.arange(len(rows)).int(), torch.zeros(2, len(rows), dtype=torch.int32)
    kernels.sample(logits, rows, picks, drafted, Proposal(known, torch.zeros(len(rows)), recalled))
    kernels.sample(widened(logits, known, recalled, VOCABULARY), rows, picks, sampled)
    assert drafted.tolist() == sampled.tolist()
    assert 0 < torch.isin(drafted, known).sum() < len(rows)
