"""What the kernels of Gated DeltaNet take.

A row holds queries, keys and values (its channels), then b and a for each value head. The channels go through a causal
depthwise convolution and SiLU. Each q and k is scaled to length 1, and q further by key_size ** -0.5.
A value head then does

    S *= exp(-rate * softplus(a + step_bias));  S += k (sigmoid(b) * (v - S.T @ k)).T;  out = S.T @ q

One recurrent form serves prompts, decoding and verification, since a chunked form would give other bits.
"""

from dataclasses import dataclass

from torch import Tensor

L2_EPS = 1e-6


@dataclass(frozen=True, slots=True)
class DeltaHeads:
    """One layer's. Each key head serves an equal run of value heads."""

    keys: int
    values: int
    key_size: int
    value_size: int
    taps: Tensor  # [width, channels] float32 contiguous, the oldest input's first
    rates: Tensor  # [values] float32
    step_biases: Tensor  # [values] float32

    @property
    def channels(self) -> int:
        return self.taps.shape[1]

    @property
    def inputs(self) -> int:
        return self.channels + 2 * self.values

    @property
    def history(self) -> int:
        """The values that the convolution keeps of earlier rows."""
        return (len(self.taps) - 1) * self.channels


@dataclass(frozen=True, slots=True)
class DeltaState:
    live: Tensor  # [slots, size] float32
    snapshots: Tensor  # [pages, size] float32
    drafts: Tensor  # [slots * depth, inputs], each slot's drafted rows of the last step

    @property
    def depth(self) -> int:
        return len(self.drafts) // len(self.live)
