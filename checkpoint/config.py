"""What a model's config.json and generation_config.json tell every process, whatever the model's family."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from twostroke.checkpoint.hub import read_json, resolve
from twostroke.cluster.errors import UserError


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    config: dict[str, Any]
    generation_config: dict[str, Any]

    @classmethod
    def open(cls, model: str | Path, *, weights: bool = True) -> "Checkpoint":
        folder = resolve(str(model), weights=weights)
        return cls(folder, read_json(folder / "config.json"), read_json(folder / "generation_config.json"))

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
        return tuple(dict.fromkeys(ids))

    @property
    def context_length(self) -> int:
        """The most positions that the model takes: prompt and output together."""
        length = self._positive("max_position_embeddings")
        rope = self.config.get("rope_parameters") or self.config.get("rope_scaling") or {}
        try:
            if rope.get("rope_type", rope.get("type")) == "yarn" and rope.get("factor"):
                # Qwen's instructions add YaRN and leave max_position_embeddings at the unscaled length.
                original = rope.get("original_max_position_embeddings") or length
                length = max(length, int(float(original) * rope["factor"]))
        except (AttributeError, TypeError, ValueError, OverflowError):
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
