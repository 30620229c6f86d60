"""Which files a model's folder holds, and which of them are its weights, in the order that transformers looks."""

import json
import os
import re
from collections.abc import Collection
from fnmatch import filter as matching
from pathlib import Path
from typing import Any

from twostroke.cluster.errors import UserError
from twostroke.cluster.values import shown

WHOLE, INDEX = "model.safetensors", "model.safetensors.index.json"
# A tokenizer has one of these.
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json", "tiktoken.model")
TOKENIZER_SOURCES = (
    *TOKENIZER_FILES,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "tokenization_*.py",  # read as text, never run
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)
TEXT_FILES = (
    "config.json",
    "generation_config.json",
    "hf_quant_config.json",
    "adapter_config.json",
    "*.safetensors.index.json",
    *TOKENIZER_SOURCES,
)
_NOT_WEIGHTS = r"/|^(\.|adapter_model|optimizer)"


def read_config(path: Path) -> dict[str, Any]:
    """One of a model's JSON objects, in any Unicode encoding. A missing file reads as empty."""
    try:
        value = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, RecursionError) as error:
        raise unreadable(path, error) from None
    if not isinstance(value, dict):
        raise UserError(f"cannot read {path}: expected a JSON object")
    return value


def unreadable(path: Path, reason: object) -> UserError:
    if is_lfs_pointer(path):
        reason = "it is a Git LFS pointer, so run `git lfs pull` in its folder"
    return UserError(f"cannot read {path}: {reason}")


def is_lfs_pointer(path: Path) -> bool:
    """A clone without Git LFS has these in place of the large files."""
    small = os.access(path, os.R_OK) and path.is_file() and path.stat().st_size < 1024
    return small and path.read_bytes().startswith(b"version https://git-lfs")


def file_names(folder: Path) -> list[str]:
    """A link to nothing, as a cleaned cache leaves, is no file."""
    return sorted(path.name for path in folder.glob("*") if os.path.isfile(path))


def check_config(model: str, folder: Path, names: Collection[str]) -> None:
    """`names` are the model's files, of which `folder` need hold only the small ones."""
    if "config.json" not in names:
        saves = sorted(path.parent.name for path in folder.glob("*/config.json"))
        cause = _other_format(folder, names) or (f"; its folder {saves[-1]} has one" if saves else "")
        raise UserError(f"{model} is not a model folder: it has no config.json{cause}")


def weight_files(folder: Path, names: Collection[str]) -> tuple[list[str], dict[str, str]]:
    """The files that hold the weights, and the file of each tensor if an index tells."""
    named = str(read_config(folder / "config.json").get("transformers_weights") or "")
    if named.endswith(".safetensors"):
        return [named], {}
    index = folder / (named if named.endswith(".safetensors.index.json") else INDEX)
    weight_map = read_config(index).get("weight_map", {})
    if not isinstance(weight_map, dict):
        raise UserError(f"{index}: weight_map must map tensors to files")
    shards = sorted(set(map(str, weight_map.values())))
    # Saving a model whole leaves the index of an earlier, sharded save behind.
    if WHOLE in names and not named and not (WHOLE in shards and set(shards) <= set(names)):
        return [WHOLE], {}
    if shards:
        return shards, weight_map
    found = [name for name in sorted(matching(names, "*.safetensors")) if not re.search(_NOT_WEIGHTS, name)]
    # Mistral's folders hold the weights a second time, in their own layout, which params.json describes.
    usual = [name for name in found if not name.startswith("consolidated")]
    if found := usual if usual or "params.json" in names else found:
        return found, {}
    raise UserError(f"{folder} has no weights in safetensors format{_other_format(folder, names)}")


def _other_format(folder: Path, names: Collection[str]) -> str:
    """The end of a refusal: what the folder holds instead."""
    if "adapter_config.json" in names:
        base = shown(read_config(folder / "adapter_config.json").get("base_model_name_or_path"))
        return f"; it is a PEFT adapter for {base}, so merge it into that model (merge_and_unload) and save the result"
    for pattern, what in (
        ("*.gguf", "GGUF is not supported"),
        ("consolidated*", "Mistral's and Meta's own layouts are not supported, only that of transformers"),
        ("pytorch_model*.bin", "that is a pickle, which is never loaded; load it in transformers and save it again"),
    ):
        if found := matching(names, pattern):
            return f"; it has {found[0]}, but {what}"
    return ""
