"""Finds a model's files: in a folder, in the Hugging Face cache, or on the hub."""

import json
import os
from pathlib import Path
from typing import Any

from twostroke.cluster.errors import UserError

WEIGHT_FILES = ("model.safetensors", "model-*.safetensors", "model.safetensors.index.json")
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")  # a tokenizer has one of these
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
