"""First weights that make some attention heads induction heads: find the present token earlier, and copy what followed.

Much of an answer repeats its context. A short training does not find that out by itself, since neither where to look
nor what to fetch has a gradient until the other works. The first query head of most key-value groups is wired.
"""

import torch
from torch import Tensor

from twostroke.distill.batches import Batch
from twostroke.distill.heads.fitting import bottleneck, matching_codes, regression, size_of
from twostroke.distill.heads.layers import Attention
from twostroke.distill.target import Target

_CODE_SIZE = 0.5  # against a residual stream of size 1
_SHARPNESS = 0.45  # attention logits for each unit of agreement between two codes
_COPY_LOGITS = 5.0  # what a token gains when it has all the attention


def wire_lookup(
    target: Target, attention: Attention, projection: Tensor, batch: Batch, embeddings: Tensor, states: Tensor
) -> None:
    """Make an entry attend to those whose previous token is its own token.

    The target's state at a token still tells which token that is. So an entry offers a code of the state before it as
    its key, and asks with the matching code of its embedding.

    projection:         [hidden, 2 * hidden]  from (embedding, previous state) to the residual stream
    embeddings, states: [anchors, hidden]     of the row before each anchor, as the projection reads them
    """
    shape, width = target.attention, target.hidden_size
    tokens, rank = batch.tokens[batch.anchors - 1], min(shape.size // 2, width // 8)
    asking, offering = matching_codes(embeddings, states, tokens.bincount()[tokens] ** -0.25, rank)
    codes = torch.block_diag(regression(embeddings, asking), regression(states, offering))

    # The codes travel in the directions of the residual stream that the target's states and output layer use least.
    output, hidden = _output_rows(target, batch), batch.hidden[batch.anchors]
    use = output.T @ output / output.square().sum() + hidden.T @ hidden / hidden.square().sum()
    quiet = torch.linalg.eigh(use).eigenvectors[:, : 2 * rank]
    projection += quiet @ (_CODE_SIZE * codes - quiet.T @ projection)

    groups, slow = _wired_groups(target), attention.slowest_dimensions(rank)
    queries = attention.q_proj.weight.view(shape.kv, -1, shape.size, width)[:groups, 0]
    keys = attention.kv_proj.weight.view(2, shape.kv, shape.size, width)[0, :groups]
    gain = (_SHARPNESS * shape.size**0.5) ** 0.5 / _CODE_SIZE
    queries.zero_()
    queries[:, slow], keys[:, slow] = (gain * quiet.T).chunk(2)


def wire_copy(target: Target, attention: Attention, batch: Batch, entries: Tensor, output_gain: float) -> None:
    """Make a value a summary of its entry's token, which the output projection turns into a rise of that token's logit.

    entries: [anchors, hidden]  the attention's input
    """
    shape, width, groups = target.attention, target.hidden_size, _wired_groups(target)
    tokens, output = batch.tokens[batch.anchors], _output_rows(target, batch)
    own = target.output[tokens].float()
    own = own - own.mean(0)
    covariance = output.T @ output / len(output)
    rises = own @ torch.linalg.inv(covariance + covariance.diagonal().mean() * torch.eye(width, device=own.device))
    rarity = batch.tokens.bincount()[tokens, None] ** -0.25  # common tokens need no copying
    summary = bottleneck(entries * rarity, rises * rarity, groups * shape.size) * size_of(rarity)
    spoken = regression(entries @ summary.T * rarity, rises * rarity)
    rise = float((entries @ (spoken @ summary).T * own).sum(-1).mean()) * output_gain

    values = attention.kv_proj.weight.view(2, shape.kv, shape.size, width)[1, :groups]
    outputs = attention.o_proj.weight.view(width, shape.kv, -1, shape.size)[:, :groups, 0]
    values.copy_(summary.view_as(values))
    outputs.copy_((spoken * _COPY_LOGITS / max(rise, 1e-3)).view_as(outputs))


def _wired_groups(target: Target) -> int:
    return -(-2 * target.attention.kv // 3)


def _output_rows(target: Target, batch: Batch) -> Tensor:
    """The output layer's rows for the batch's tokens, centred."""
    rows = target.output[batch.tokens.unique()].float()
    return rows - rows.mean(0)
