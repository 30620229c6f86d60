"""The working folder of a training run: the answers in blocks, and what they were made from."""

import contextlib
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from twostroke.cluster import files
from twostroke.cluster.errors import UserError
from twostroke.distill.batches import TargetAnswer

FORMAT = {"format": "twostroke-answers", "version": 1}
_MANIFEST = "answers.json"
_AUX_KEY = "taps"  # the stored name of the auxiliary hidden states, and of their layers


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Replace the file in one step, so that an interrupted run leaves no half of it."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.touch()
        mode = partial.stat().st_mode  # safetensors makes its files private
        save_file(
            {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}, partial, {"format": "pt"}
        )
        partial.chmod(mode)
        partial.replace(path)
    except (OSError, SafetensorError) as error:
        raise UserError(f"cannot write {path}: {error}") from None
    finally:
        if os.path.exists(partial):
            partial.unlink()


def read_tensors(path: Path) -> dict[str, Tensor]:
    """The file is mapped, not read, so the answers need not fit in memory."""
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise UserError(f"cannot read {path} ({error}): delete it, and it will be made again") from None


def stored_origin(folder: Path) -> dict[str, Any]:
    """What the answers in a folder were made from; nothing, if it has none."""
    manifest = folder / _MANIFEST
    return files.normal_mapping(files.read_json(manifest), str(manifest)) if os.path.exists(manifest) else {}


class AnswerStore:
    def __init__(self, folder: Path, origin: dict[str, Any], aux_layers: Sequence[int]) -> None:
        """`origin` is all that decides the answers. A folder made from anything else is refused, not mixed in."""
        self.folder = folder
        manifest = folder / _MANIFEST
        if not os.path.exists(manifest):
            files.write_text(manifest, json.dumps(FORMAT | origin | {_AUX_KEY: list(aux_layers)}, indent=2) + "\n")
        stored = stored_origin(folder)
        advice = "delete that folder, or choose another with --work-dir"
        for key, value in (FORMAT | origin).items():
            if stored.get(key) != value:
                raise UserError(f"the answers in {folder} have {key} {stored.get(key)!r}, not {value!r}: {advice}")
        self.aux_layers: list[int] = stored.get(_AUX_KEY, [])
        if aux_layers and self.aux_layers != list(aux_layers):
            raise UserError(f"the answers in {folder} lack the layers' states that this kind of head reads: {advice}")

    def __contains__(self, block: int) -> bool:
        try:
            return "lengths" in read_tensors(self._path(block))
        except UserError:  # a damaged block is answered again, like a missing one
            return False

    def write(self, block: int, answers: Sequence[TargetAnswer]) -> None:
        if not answers:
            write_tensors(self._path(block), {"lengths": torch.zeros(0)})
            return
        tensors = {
            "tokens": torch.cat([answer.tokens for answer in answers]).int(),
            "hidden": torch.cat([answer.hidden for answer in answers]),
            "lengths": torch.tensor([len(answer.tokens) for answer in answers]),
            "prompt_lengths": torch.tensor([answer.prompt_length for answer in answers]),
            "greedy": torch.tensor([answer.greedy for answer in answers]),
        }
        if self.aux_layers:
            tensors[_AUX_KEY] = torch.cat([answer.aux_states for answer in answers if answer.aux_states is not None])
        write_tensors(self._path(block), tensors)

    def read(self, block: int, aux_states: bool) -> list[TargetAnswer]:
        tensors = read_tensors(self._path(block))
        lengths = tensors["lengths"].tolist()
        if not lengths:
            return []
        rows = [length - 1 for length in lengths]
        columns = (
            tensors["tokens"].split(lengths),
            tensors["prompt_lengths"].tolist(),
            tensors["hidden"].split(rows),
            tensors[_AUX_KEY].split(rows) if aux_states else [None] * len(rows),
            tensors["greedy"].tolist(),
        )
        return [TargetAnswer(*fields) for fields in zip(*columns, strict=True)]

    def _path(self, block: int) -> Path:
        return self.folder / f"answers-{block:05}.safetensors"

    def remove(self) -> None:
        """Delete what training put in the folder, and the folder if nothing else is in it."""
        for pattern in (_MANIFEST, "answers-*.safetensors", "training-*.safetensors", ".*.partial"):
            for path in self.folder.glob(pattern):
                path.unlink()
        with contextlib.suppress(OSError):
            self.folder.rmdir()
