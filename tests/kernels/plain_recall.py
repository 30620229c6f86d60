"""A draft's recall, with lists and dicts."""

import torch


def longest_matches(context, window=4096):
    """Each token of the window with its longest match, the best first: longer matches, then later places."""
    best = {}
    for place in range(max(0, len(context) - window), len(context)):
        length = max(n for n in range(min(8, place) + 1) if context[place - n : place] == context[len(context) - n :])
        best[context[place]] = max(best.get(context[place], (0, 0)), (length, place))
    return {token: best[token][0] for token in sorted(best, key=best.get, reverse=True)}


def recalled_logits(logits, known, context, bonuses):
    """From plain logits over the target's vocabulary, of which the draft has the ids in `known`."""
    lengths, known = longest_matches(context), set(known.tolist())
    others = [token for token in lengths if token not in known][:32]
    result = torch.full_like(logits, -torch.inf)
    result[[*known, *others]] = logits[[*known, *others]]
    for token, length in lengths.items():
        result[token] += bonuses[length]
    return result


def widened(logits, token_ids, recalled, vocab_size):
    """A recalling draft's columns as logits over the target's vocabulary."""
    ids = torch.cat([recalled, token_ids.expand(len(logits), -1)], dim=1).long()
    return logits.new_full((len(logits), vocab_size), -torch.inf).scatter_reduce(1, ids, logits, "amax")
