"""Finds a model's files: in a folder, in the Hugging Face cache, or on the hub."""

import contextlib
import logging
import os
import re
from collections.abc import Iterable
from fnmatch import fnmatch
from pathlib import Path

from twostroke.checkpoint.folder import TEXT_FILES, TOKENIZER_FILES, check_config, file_names, weight_files
from twostroke.cluster.errors import UserError
from twostroke.cluster.files import write_text
from twostroke.cluster.values import shown

log = logging.getLogger(__name__)

# transformers asks for these when it loads a model and its tokenizer, and the cache notes those that don't exist.
_ALWAYS_ASKED = ("generation_config.json", "tokenizer_config.json", "chat_template.jinja")
_COMMIT = re.compile("[0-9a-f]{40}")


def resolve(model: str, *, weights: bool = True, revision: str | None = None) -> Path:
    """Return the local folder of `model`: a folder, or a Hugging Face name.

    A name that is complete in the cache needs no network. `weights=False` fetches only configs and the tokenizer.
    """
    path = Path(model).expanduser()
    if os.path.isdir(path):  # unlike Path.is_dir, it doesn't raise on an overlong name
        if revision:
            raise UserError(f"{model} is a folder, and only a Hugging Face name has revisions")
        check_config(model, path, file_names(path))
        return path.resolve()
    if os.path.exists(path):
        raise UserError(f"{model} is a file: give the model's folder, or its Hugging Face name")
    if model.startswith((".", "/", "~")) or model.count("/") > 1:
        raise UserError(f"model folder {model} does not exist")
    cached = _snapshot(model, revision)
    has_weights = cached is not None and _has_weights(cached)
    usable = cached if has_weights or not weights else None
    if usable and _has_text(model, usable):
        return usable
    try:
        # Cached weights get the rest of their own commit, and are not downloaded again for a newer one.
        return _download(model, weights, revision, cached.name if cached and has_weights else None)
    except UserError as error:
        if usable is None:
            raise
        log.warning("%s. Using what the cache holds of it, which may lack its sampling defaults or template", error)
        return usable


def is_cached(model: str) -> bool:
    """Whether no weights are still to be downloaded."""
    if os.path.isdir(path := Path(model).expanduser()):
        return not commit_of(path) or _has_weights(path)
    cached = _snapshot(model, None)
    return cached is not None and _has_weights(cached)


def commit_of(folder: Path) -> str | None:
    """The commit of a snapshot in the Hugging Face cache; None for any other folder."""
    return folder.name if folder.parent.name == "snapshots" and _COMMIT.fullmatch(folder.name) else None


def _snapshot(name: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(name, "config.json", revision=revision)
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
        if os.path.isfile(listing := _listing(folder)):
            listed = listing.read_text(errors="replace").splitlines()
        else:
            listed = [file.path for file in get_cached_repo_tree(name, revision=folder.name)]
    except errors.CachedRepoTreeNotFoundError:
        has_tokenizer = any((folder / file).is_file() for file in TOKENIZER_FILES)
        return has_tokenizer and all(try_to_load_from_cache(name, file, revision=folder.name) for file in _ALWAYS_ASKED)
    return all((folder / file).is_file() for file in _text_files(listed))


def _text_files(names: Iterable[str]) -> list[str]:
    return [name for name in names if any(fnmatch(name, text) for text in TEXT_FILES)]


def _listing(snapshot: Path) -> Path:
    """Where `_download` notes a commit's text files: beside the model, so that the note goes wherever it does."""
    return snapshot.parent.parent / ".twostroke" / snapshot.name


def _download(name: str, weights: bool, revision: str | None, commit: str | None) -> Path:
    """File by file, as transformers does: some mirrors lack the tree listing that `snapshot_download` asks for."""
    from huggingface_hub import constants, errors, file_download, model_info, resolve_revision

    from twostroke.checkpoint.download import download

    def fetch(files: Iterable[str], announce: bool = False) -> None:
        lacking = {file: names[file] for file in files if not (folder / file).is_file()}
        download(name, folder.name, lacking, announce=announce)

    try:
        # Unlike the download, this call gives up on a network that drops its packets.
        info = model_info(name, revision=commit or revision, timeout=constants.HF_HUB_ETAG_TIMEOUT, files_metadata=True)
        names = {file.rfilename: file.size for file in info.siblings or ()}
        resolved = resolve_revision(name, revision=commit or revision).resolved
        stored = file_download.repo_folder_name(repo_id=name, repo_type="model")
        folder = Path(constants.HF_HUB_CACHE, stored, "snapshots", resolved)
        fetch(_text_files(names))
        check_config(name, folder, names)
        with contextlib.suppress(UserError):  # the next start then asks the hub again
            write_text(_listing(folder), "\n".join(_text_files(names)))
        if weights:
            fetch((shard for shard in weight_files(folder, names)[0] if shard in names), announce=True)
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
        if isinstance(error, errors.RevisionNotFoundError):
            if commit and commit != revision:  # its history was squashed
                return _download(name, weights, revision, None)
            raise UserError(f"model {name} has no branch, tag or commit {shown(revision or 'main')}") from None
        response = getattr(error.__cause__ or error, "response", None)
        if (status := getattr(response, "status_code", None)) in (401, 403, 404):
            problem = f"Hugging Face answers {status} for it; check the name, and HF_TOKEN if it is private"
            raise UserError(f"model {name} is not a folder, and {problem}") from None
        reason = " ".join(str(error.__cause__ or error).split())[:160]
        raise UserError(f"model {name} is not a folder, and downloading it failed: {reason}") from None
