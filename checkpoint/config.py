"""What a model's config.json and generation_config.json tell every process, whatever the model's family."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from twostroke.checkpoint.defaults import completed
from twostroke.checkpoint.folder import read_config
from twostroke.checkpoint.hub import resolve
from twostroke.cluster.errors import UserError


def rope_parameters(config: Mapping[str, Any], source: object) -> dict[str, Any]:
    """Every setting of the rope, in the order of precedence that transformers has.

    Its release 5 keeps them all in rope_parameters. Earlier ones have top-level keys and rope_scaling, which where it
    is present takes the place of the whole of rope_parameters.
    """
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    section = config.get(key) or {}
    if not isinstance(section, dict) or any(isinstance(value, dict) for value in section.values()):
        raise UserError(f"{source}: {key} must be one object for all layers, not {str(section)[:120]}")
    original = "original_max_position_embeddings"
    defaults = {
        "rope_type": section.get("type") or "default",
        "rope_theta": config.get("rope_theta"),
        "partial_rotary_factor": config.get("partial_rotary_factor"),
        original: config.get("max_position_embeddings"),
    }
    return defaults | section | ({original: config[original]} if config.get(original) else {})


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    config: dict[str, Any]
    generation_config: dict[str, Any]

    @classmethod
    def open(cls, model: str | Path, *, weights: bool = True) -> "Checkpoint":
        folder = resolve(str(model), weights=weights)
        config, generation = read_config(folder / "config.json"), folder / "generation_config.json"
        # Older models keep their sampling defaults in config.json.
        return cls(folder, completed(config), read_config(generation) if generation.exists() else config)

    @property
    def vocab_size(self) -> int:
        return self._positive("vocab_size")

    @property
    def eos_token_ids(self) -> tuple[int, ...]:
        """Every id that ends an answer, from generation_config.json and config.json together."""
        ids: list[int] = []
        for source in (self.generation_config, self.config):
            value = source.get("eos_token_id")
            if value is not None:
                ids += value if isinstance(value, list) else [value]
        if not all(type(token) is int for token in ids):
            raise UserError(f"eos_token_id in {self.folder} must be a token id or a list of them, not {str(ids)[:80]}")
        return tuple(token for token in dict.fromkeys(ids) if 0 <= token < self.vocab_size)  # -1 stands for none

    @property
    def context_length(self) -> int:
        """The most positions that the model takes: prompt and output together."""
        length = self._positive("max_position_embeddings")
        rope = rope_parameters(self.config, self.folder / "config.json")
        try:
            original = float(rope["original_max_position_embeddings"] or length)
            if rope["rope_type"] == "yarn" and rope.get("factor"):
                # Qwen's instructions add YaRN and leave max_position_embeddings at the unscaled length.
                length = max(length, int(original * rope["factor"]))
            if rope["rope_type"] == "longrope":
                length = min(length, int(original))  # past it every position's rotation changes, cached ones too
        except (TypeError, ValueError, OverflowError):
            raise UserError(f"{self.folder / 'config.json'} has a malformed rope_scaling: {str(rope)[:120]}") from None
        return length

    def max_model_len(self, requested: int | None) -> int:
        """The context limit to serve with, given `--max-model-len`."""
        if requested is not None and requested > self.context_length:
            raise UserError(f"--max-model-len {requested} is above the model's context of {self.context_length} tokens")
        return requested or self.context_length

    def _positive(self, key: str) -> int:
        value = self.config.get(key)
        if not isinstance(value, int) or value < 1:
            raise UserError(f"{self.folder / 'config.json'} needs a positive whole number for {key}, not {value!r}")
        return value
