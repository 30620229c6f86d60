"""Gated DeltaNet, a token at a time. A state is each value head's matrix, then the convolution's last inputs."""

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from twostroke.kernels.delta_rule import L2_EPS, DeltaHeads


def state_size(heads: DeltaHeads) -> int:
    return heads.values * heads.key_size * heads.value_size + heads.history


def advance(state: Tensor, row: Tensor, heads: DeltaHeads) -> tuple[Tensor, Tensor]:
    """The state after a row, and the row's output."""
    matrices, history = state.clone().split([len(state) - heads.history, heads.history])
    channels, b, a = row.clone().split([heads.channels, heads.values, heads.values])
    window = torch.cat([history, channels]).view(-1, heads.channels)
    mixed, width = silu((window * heads.taps).sum(0)), 2 * heads.keys * heads.key_size
    both = mixed[:width].view(2, heads.keys, -1).repeat_interleave(heads.values // heads.keys, dim=1)
    queries, keys = (both * torch.rsqrt(both.square().sum(-1, keepdim=True) + L2_EPS))[..., None]
    decay = torch.exp(-heads.rates * softplus(a + heads.step_biases))
    matrices = matrices.view(heads.values, heads.key_size, -1) * decay[:, None, None]
    change = (mixed[width:].view(heads.values, -1) - (matrices * keys).sum(1)) * b.sigmoid()[:, None]
    matrices = matrices + keys * change[:, None]
    out = (matrices * queries).sum(1) * heads.key_size**-0.5
    return torch.cat([matrices.flatten(), window[1:].flatten()]), out.flatten()
