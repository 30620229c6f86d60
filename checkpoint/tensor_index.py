"""What a folder's safetensors files hold, read without torch, so that the launcher can check a model early."""

import hashlib
import json
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from twostroke.checkpoint.defaults import family_of
from twostroke.checkpoint.folder import file_names, read_config, unreadable, weight_files
from twostroke.checkpoint.quantization import FP8
from twostroke.checkpoint.tensor_names import renamer
from twostroke.checkpoint.wrappers import text_config
from twostroke.cluster.errors import UserError

FINGERPRINT_VALUES = 1024  # from the first row of each tensor
PLAIN = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
FLOATS = PLAIN | {"F8_E4M3": FP8}
CODES = "codes"  # integers that hold quantized weights
VALUES_IN_CODES = {"I32": 8, "U8": 2, "I8": 2, "F4": 1}  # at most
NUMPY_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "I64": "<i8", "I32": "<i4", "I16": "<i2", "I8": "i1"}


@dataclass(frozen=True, slots=True)
class Stored:
    path: Path
    key: str  # its name in that file
    dtype: str  # as safetensors names it
    shape: tuple[int, ...]
    offset: int
    nbytes: int


def list_tensors(folder: Path, bare: bool = False) -> dict[str, Stored]:
    """Those of the language model and its drafts. With `bare`, a file may be its header alone."""
    tensors: dict[str, Stored] = {}
    files, weight_map = weight_files(folder, file_names(folder))
    rename = renamer(family_of(text_config(read_config(folder / "config.json")).get("model_type")))
    for file in files:
        for stored in _read_header(folder / file, bare):
            if (name := rename(stored.key)) is None:
                continue
            if name in tensors and (stored.key not in weight_map or stored.key != tensors[name].key):
                raise UserError(f"the tensor {name} is in both {tensors[name].path} and {file}")
            if name not in tensors or weight_map[stored.key] == file:
                tensors[name] = stored
    if not tensors:
        raise UserError(f"{folder} has no weights in safetensors format")
    return tensors


def stored_bytes(folder: Path) -> int:
    """Of every tensor, by the headers alone."""
    files = weight_files(folder, file_names(folder))[0]
    return sum(stored.nbytes for file in files for stored in _read_header(folder / file, bare=True))


def fingerprint(folder: Path) -> str:
    """Identifies a model's weights, whatever its name or sharding, from a sample of every tensor."""
    digest = hashlib.sha256()
    for name, stored in sorted(list_tensors(folder).items()):
        digest.update(f"{name}{list(stored.shape)}".encode() + _sample(stored).tobytes())
    return digest.hexdigest()[:16]


def stored_precision(tensors: Iterable[Stored]) -> str:
    """The floating type that holds the most values, or `CODES`."""
    counts: Counter[str] = Counter()
    for stored in tensors:
        if kind := FLOATS.get(stored.dtype):
            counts[kind] += math.prod(stored.shape)
        elif len(stored.shape) > 1:
            counts[CODES] += math.prod(stored.shape) * VALUES_IN_CODES.get(stored.dtype, 0)
    return max(counts, key=counts.__getitem__, default="")


def _read_header(path: Path, bare: bool) -> list[Stored]:
    try:
        with path.open("rb") as file:
            start = 8 + int.from_bytes(file.read(8), "little")
            if not bare or start != path.stat().st_size:
                with safe_open(path, "np"):  # the library validates it, but tells no offsets
                    pass
            header = json.loads(file.read(start - 8))
        return [
            Stored(path, key, entry["dtype"], tuple(entry["shape"]), start + first, end - first)
            for key, entry in header.items()
            if key != "__metadata__"
            for first, end in [entry["data_offsets"]]
        ]
    except FileNotFoundError:
        raise unreadable(path, "it is missing, though the model's index or config names it") from None
    except (OSError, SafetensorError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise unreadable(path, error) from None


def _sample(stored: Stored) -> np.ndarray:
    row = math.prod(stored.shape[1:] if len(stored.shape) > 1 else stored.shape)
    count = min(row, math.prod(stored.shape), FINGERPRINT_VALUES)
    if stored.dtype == "BF16":
        return np.fromfile(stored.path, "<u2", count, offset=stored.offset).astype("<u4") << 16
    dtype = NUMPY_TYPES.get(stored.dtype, "u1")  # 8-bit floats count by their bytes
    return np.fromfile(stored.path, dtype, count, offset=stored.offset).astype("<f4")
