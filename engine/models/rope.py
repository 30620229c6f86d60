"""The frequencies of rotary position embeddings, with the scalings that stretch them over a longer context."""

import math
from collections.abc import Mapping
from typing import Any

from twostroke.checkpoint.config import rope_parameters
from twostroke.cluster.values import parse, shown
from twostroke.engine.models.config import Config
from twostroke.engine.models.spec import Rope


def rope_section(config: Config) -> Config:
    entries = rope_parameters(config.entries, config.source)
    return Config(entries, f"{config.source}: the {str(entries['rope_type'])[:20]} rope")


def read_rope(config: Config, head_size: int) -> Rope:
    rope = rope_section(config)
    share, proportional = rope.number("partial_rotary_factor", 1.0), rope.get("rope_type") == "proportional"
    size = head_size if proportional else int(head_size * share)
    if size % 2 or not 0 < size <= head_size:
        raise config.fault(f"cannot rotate {size} of a head's {head_size} dimensions")
    theta = rope.number("rope_theta", 10_000.0, low=2)
    plain = [theta ** (-index / size) for index in range(0, size, 2)]
    match rope.get("rope_type"):
        case "default" | "dynamic":  # dynamic scaling only starts past max_position_embeddings
            return Rope(size, tuple(plain))
        case "proportional":  # the pairs span the whole head, and the slower ones don't turn
            turning, factor = int(share * size // 2), rope.number("factor", 1.0)
            return Rope(size, tuple(value / factor * (pair < turning) for pair, value in enumerate(plain)))
        case "linear":
            return Rope(size, _slowed(plain, [1.0] * len(plain), rope.number("factor")))
        case "llama3":
            return Rope(size, _slowed(plain, _llama3_shares(plain, rope), rope.number("factor")))
        case "yarn":
            factor = _stretch(config, rope)
            return Rope(size, _slowed(plain, _yarn_shares(size, theta, rope), factor), _yarn_magnitude(factor, rope))
        case "longrope":  # the context ends where its long factors would start
            return _short_longrope(plain, _stretch(config, rope), rope)
        case other:
            known = "linear, dynamic, llama3, yarn, longrope and proportional"
            raise config.fault(f"rope scaling of type {shown(other)} is not supported, only {known}")


def with_rope(config: Config, parameters: Mapping[str, Any]) -> Config:
    """For a model whose kinds of layer have a rope each."""
    others = {"rope_parameters": dict(parameters), "rope_scaling": None, "partial_rotary_factor": None}
    return Config({**config.entries, **others}, config.source)


def yarn_gain(factor: float, weight: float = 1.0) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _stretch(config: Config, rope: Config) -> float:
    ratio = config.whole("max_position_embeddings") / rope.whole("original_max_position_embeddings")
    return rope.number("factor", ratio)


def _short_longrope(frequencies: list[float], stretch: float, rope: Config) -> Rope:
    factors = [parse(float, each, f"{rope.source}: short_factor", 1e-30) for each in rope.sequence("short_factor")]
    if len(factors) != len(frequencies):
        raise rope.fault(f"short_factor must hold {len(frequencies)} numbers")
    gain = math.sqrt(1 + math.log(max(stretch, 1), rope.whole("original_max_position_embeddings", low=2)))
    slowed = tuple(frequency / factor for frequency, factor in zip(frequencies, factors, strict=True))
    return Rope(2 * len(slowed), slowed, rope.number("attention_factor", gain))


def _slowed(frequencies: list[float], shares: list[float], factor: float) -> tuple[float, ...]:
    """Divide each frequency by `factor`, to the extent of its share, which is clamped to 0..1."""
    clamped = (min(max(shard, 0), 1) for shard in shares)
    return tuple(value * (1 - shard + shard / factor) for value, shard in zip(frequencies, clamped, strict=True))


def _llama3_shares(frequencies: list[float], rope: Config) -> list[float]:
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    context = rope.whole("original_max_position_embeddings")
    turns = (context * frequency / math.tau for frequency in frequencies)
    return [(high - count) / max(high - low, 1e-9) for count in turns]


def _yarn_shares(size: int, theta: float, rope: Config) -> list[float]:
    def pair_that_turns(times: float) -> float:
        return size / 2 * math.log(rope.whole("original_max_position_embeddings") / (times * math.tau), theta)

    first, last = pair_that_turns(rope.number("beta_fast", 32)), pair_that_turns(rope.number("beta_slow", 1))
    if rope.switch("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, size - 1)
    return [(pair - first) / (last - first or 0.001) for pair in range(size // 2)]


def _yarn_magnitude(factor: float, rope: Config) -> float:
    gain = yarn_gain(factor)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        gain = yarn_gain(factor, rope.number("mscale")) / yarn_gain(factor, rope.number("mscale_all_dim"))
    return rope.number("attention_factor", gain)
