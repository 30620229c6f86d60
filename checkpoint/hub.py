"""Finds a model's folder and reads its JSON files, without importing torch or transformers."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from twostroke.cluster.errors import UserError

WEIGHT_FILES = ("model.safetensors", "model-*.safetensors", "model.safetensors.index.json")
TEXT_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)


def resolve(model: str, *, weights: bool = True) -> Path:
    """Return the local folder of `model`: a folder, or a Hugging Face name.

    A name that is complete in the cache needs no network. `weights=False` fetches only configs and the tokenizer.
    """
    path = Path(model).expanduser()
    if os.path.isdir(path):  # unlike Path.is_dir, it doesn't raise on an overlong name
        if not (path / "config.json").is_file():
            raise UserError(f"{model} is not a model folder: it has no config.json")
        return path.resolve()
    if os.path.exists(path):
        raise UserError(f"{model} is a file: give the model's folder, or its Hugging Face name")
    if model.startswith((".", "/", "~")) or model.count("/") > 1:
        raise UserError(f"model folder {model} does not exist")
    return _cached(model, weights) or _download(model, weights)


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object, in any Unicode encoding. A missing file reads as empty."""
    try:
        value = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"cannot read {path}: {error}") from None
    if not isinstance(value, dict):
        raise UserError(f"cannot read {path}: expected a JSON object")
    return value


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


def _patterns(weights: bool) -> list[str]:
    return [*TEXT_FILES, *(WEIGHT_FILES if weights else ())]


def _has_weights(folder: Path) -> bool:
    shards = set(read_json(folder / "model.safetensors.index.json").get("weight_map", {}).values())
    return all((folder / shard).is_file() for shard in shards or {"model.safetensors"})


def _cached(name: str, weights: bool) -> Path | None:
    from huggingface_hub import snapshot_download

    try:
        folder = Path(str(snapshot_download(name, allow_patterns=_patterns(weights), local_files_only=True)))
    except (OSError, ValueError):
        return None
    complete = (folder / "config.json").is_file() and (not weights or _has_weights(folder))
    return folder if complete else None


def _download(name: str, weights: bool) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        folder = Path(str(snapshot_download(name, allow_patterns=_patterns(weights))))
        shards = read_json(folder / "model.safetensors.index.json").get("weight_map", {}).values()
        if weights and shards and not _has_weights(folder):  # shards with unusual names, such as mtp.safetensors
            snapshot_download(name, allow_patterns=sorted(set(shards)))
    except errors.HFValidationError:
        raise UserError(f"model {name!r} is neither a folder nor a Hugging Face name (owner/model)") from None
    except errors.GatedRepoError:
        raise UserError(f"model {name} is gated: accept its terms on Hugging Face, then set HF_TOKEN") from None
    except errors.RepositoryNotFoundError:
        raise UserError(f"model {name} is not a folder, and not on Hugging Face (if private, set HF_TOKEN)") from None
    except Exception as error:  # the hub raises its own, its HTTP library's and the disk's errors
        response = getattr(error.__cause__ or error, "response", None)
        if (status := getattr(response, "status_code", None)) in (401, 403, 404):
            problem = f"Hugging Face answers {status} for it; check the name, and HF_TOKEN if it is private"
            raise UserError(f"model {name} is not a folder, and {problem}") from None
        reason = " ".join(str(error.__cause__ or error).split())[:160]
        raise UserError(f"model {name} is not a folder, and downloading it failed: {reason}") from None
    if not (folder / "config.json").is_file():
        raise UserError(f"{name} is not a model: it has no config.json")
    if weights and not _has_weights(folder):
        raise UserError(f"model {name} has no weights in safetensors format")
    return folder
