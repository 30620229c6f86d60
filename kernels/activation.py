"""The gated activations other than plain SiLU, which a gated matrix has built in. It imports no torch."""

import math
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Activation:
    """(up + up_offset) * gate * sigmoid(slope * gate + cubic * gate ** 3).

    Before that, the gate is capped at `limit`, and up is clipped to it on both sides.
    """

    slope: float = 1.0
    cubic: float = 0.0
    limit: float = 1e30
    up_offset: float = 0.0


TANH_GELU = Activation(slope=math.sqrt(8 / math.pi), cubic=0.044715 * math.sqrt(8 / math.pi))
