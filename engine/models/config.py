"""Typed values out of a config.json, and the readings that families share."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from twostroke.cluster import values
from twostroke.cluster.errors import UserError
from twostroke.engine.models.spec import Architecture, LayerSpec

LARGEST = 2**24  # of any size in a config
MOST_LAYERS = 4096

Kind = TypeVar("Kind")


@dataclass(frozen=True)
class Config:
    """A null reads as a missing key, and a missing key with no default is refused."""

    entries: Mapping[str, Any]
    source: str

    def get(self, key: str) -> Any:
        return self.entries.get(key)

    def whole(self, key: str, default: int | None = None, low: int = 1, high: int = LARGEST) -> int:
        return values.parse(int, self._value(key, default), f"{self.source}: {key}", low, high)

    def number(self, key: str, default: float | None = None, low: float = 1e-30) -> float:
        return values.parse(float, self._value(key, default), f"{self.source}: {key}", low, math.inf)

    def switch(self, key: str, default: bool = False) -> bool:
        return values.parse(bool, self._value(key, default), f"{self.source}: {key}")

    def sequence(self, key: str) -> list[Any]:
        value = self._value(key, [])
        if not isinstance(value, list):
            raise self.fault(f"{key} must be a list, not {values.shown(value)}")
        return value

    def indices(self, key: str, low: int = 0) -> list[int]:
        return [values.parse(int, item, f"{self.source}: {key}", low) for item in self.sequence(key)]

    def layer_types(self, kinds: Mapping[str, Kind], usual: Sequence[str], key: str = "layer_types") -> list[Kind]:
        """What each layer's entry of a list stands for."""
        names = (self.sequence(key) or list(usual))[: self.depth]
        if len(names) < self.depth or any(not isinstance(name, str) or name not in kinds for name in names):
            raise self.fault(f"{key} must be {' or '.join(kinds)} for {self.depth} layers")
        return [kinds[name] for name in names]

    def section(self, key: str) -> "Config":
        value = self._value(key, {})
        if not isinstance(value, dict):
            raise self.fault(f"{key} must be an object, not {values.shown(value)}")
        return Config(value, f"{self.source}: {key}")

    def with_defaults(self, **defaults: Any) -> "Config":
        """For keys that are absent; one that is null stays so."""
        return Config(defaults | dict(self.entries), self.source)

    def fault(self, text: str) -> UserError:
        return UserError(f"{self.source}: {text}")

    @property
    def depth(self) -> int:
        return self.whole("num_hidden_layers", high=MOST_LAYERS)

    def _value(self, key: str, default: Any) -> Any:
        value = default if self.get(key) is None else self.get(key)
        if value is None:
            raise self.fault(f"{key} is missing")
        return value


def architecture(config: Config, layers: Iterable[LayerSpec]) -> Architecture:
    if config.get("hidden_act") not in (None, "silu", "swish"):
        raise config.fault(f"the activation {values.shown(config.get('hidden_act'))} is not supported, only silu")
    if config.get("per_layer_config"):
        raise config.fault("per_layer_config is not supported: the layers must share their settings")
    return Architecture(
        hidden=config.whole("hidden_size"),
        vocab=config.whole("vocab_size"),
        eps=config.number("rms_norm_eps", 1e-6),
        tied=config.switch("tie_word_embeddings"),
        layers=tuple(layers),
    )
