"""Finds a model's files: in a folder, in the Hugging Face cache, or on the hub."""

import glob
import logging
import os
from fnmatch import fnmatch
from pathlib import Path

from twostroke.checkpoint.folder import TEXT_FILES, TOKENIZER_FILES, check_config, file_names, weight_files
from twostroke.cluster.errors import UserError

log = logging.getLogger(__name__)

# transformers asks for these when it loads a model and its tokenizer, and the cache notes those that don't exist.
_ALWAYS_ASKED = ("generation_config.json", "tokenizer_config.json", "chat_template.jinja")


def resolve(model: str, *, weights: bool = True) -> Path:
    """Return the local folder of `model`: a folder, or a Hugging Face name.

    A name that is complete in the cache needs no network. `weights=False` fetches only configs and the tokenizer.
    """
    path = Path(model).expanduser()
    if os.path.isdir(path):  # unlike Path.is_dir, it doesn't raise on an overlong name
        check_config(model, path, file_names(path))
        return path.resolve()
    if os.path.exists(path):
        raise UserError(f"{model} is a file: give the model's folder, or its Hugging Face name")
    if model.startswith((".", "/", "~")) or model.count("/") > 1:
        raise UserError(f"model folder {model} does not exist")
    cached = _snapshot(model)
    has_weights = cached is not None and _has_weights(cached)
    usable = cached if has_weights or not weights else None
    if usable and _has_text(model, usable):
        return usable
    try:
        # Cached weights get the rest of their own commit, and are not downloaded again for a newer one.
        return _download(model, weights, cached.name if cached and has_weights else None)
    except UserError as error:
        if usable is None:
            raise
        log.warning("%s. Using what the cache holds of it, which may lack its sampling defaults or template", error)
        return usable


def is_cached(model: str) -> bool:
    """Whether `resolve` would download no weights."""
    cached = _snapshot(model)
    return os.path.isdir(Path(model).expanduser()) or (cached is not None and _has_weights(cached))


def _snapshot(name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(name, "config.json")
    except (OSError, ValueError):
        return None
    return Path(config).parent if isinstance(config, str) else None


def _has_weights(folder: Path) -> bool:
    try:
        return all((folder / shard).is_file() for shard in weight_files(folder, file_names(folder))[0])
    except UserError:
        return False


def _has_text(name: str, folder: Path) -> bool:
    """Whether the cache knows that the hub has no more configs, tokenizer files or templates than it holds."""
    from huggingface_hub import errors, get_cached_repo_tree, try_to_load_from_cache

    try:
        listed = [file.path for file in get_cached_repo_tree(name)]
    except errors.CachedRepoTreeNotFoundError:
        has_tokenizer = any((folder / file).is_file() for file in TOKENIZER_FILES)
        return has_tokenizer and all(try_to_load_from_cache(name, file) for file in _ALWAYS_ASKED)
    return all((folder / file).is_file() for file in listed if any(fnmatch(file, text) for text in TEXT_FILES))


def _download(name: str, weights: bool, commit: str | None) -> Path:
    from huggingface_hub import constants, errors, model_info, snapshot_download

    try:
        # Unlike the download, this call gives up on a network that drops its packets.
        info = model_info(name, revision=commit, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        names = [file.rfilename for file in info.siblings or ()]
        folder = Path(str(snapshot_download(name, revision=commit, allow_patterns=list(TEXT_FILES))))
        check_config(name, folder, names)
        if weights:
            shards = [glob.escape(shard) for shard in weight_files(folder, names)[0]]
            snapshot_download(name, revision=folder.name, allow_patterns=shards)
        return folder
    except UserError:
        raise
    except errors.HFValidationError:
        raise UserError(f"model {name!r} is neither a folder nor a Hugging Face name (owner/model)") from None
    except errors.GatedRepoError:
        raise UserError(f"model {name} is gated: accept its terms on Hugging Face, then set HF_TOKEN") from None
    except errors.RepositoryNotFoundError:
        raise UserError(f"model {name} is not a folder, and not on Hugging Face (if private, set HF_TOKEN)") from None
    except Exception as error:  # the hub raises its own, its HTTP library's and the disk's errors
        if commit and isinstance(error, errors.RevisionNotFoundError):  # its history was squashed
            return _download(name, weights, None)
        response = getattr(error.__cause__ or error, "response", None)
        if (status := getattr(response, "status_code", None)) in (401, 403, 404):
            problem = f"Hugging Face answers {status} for it; check the name, and HF_TOKEN if it is private"
            raise UserError(f"model {name} is not a folder, and {problem}") from None
        reason = " ".join(str(error.__cause__ or error).split())[:160]
        raise UserError(f"model {name} is not a folder, and downloading it failed: {reason}") from None
