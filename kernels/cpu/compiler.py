"""Compiles kernels on first use, and keeps the machine code on disk.

A kernel is a plain function of (arguments, item, previous, scratch). `arguments[0]` is a NamedTuple in which each
tensor has become a pointer to its element type, so one source serves every precision. A member that is neither a
tensor nor a number is `Static`. `item` is the piece of work to do, `previous` the one this thread did last in the same
call (or -1), and `scratch` the thread's own memory.
"""

import functools
import hashlib
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import numba
import torch
from filelock import FileLock
from llvmlite import ir
from numba import types
from numba.extending import models, register_model

from twostroke.cluster import status
from twostroke.cluster.files import cache_dir
from twostroke.cluster.pages import PAGE_TOKENS
from twostroke.kernels.cpu import processor

# Numba has no 16-bit floats, so two integer types stand in for them, and real int16 needs a third.
BFLOAT16, FLOAT16 = types.int16, types.uint16
INT16 = types.Integer("short", bitwidth=16, signed=True)
ELEMENTS = {
    torch.float32: types.float32,
    torch.bfloat16: BFLOAT16,
    torch.float16: FLOAT16,
    torch.int16: INT16,
    torch.int8: types.int8,
    torch.uint8: types.uint8,
    torch.int32: types.int32,
}
OPTIONS = {"error_model": "numpy", "_nrt": False}
PACKAGE = Path(__file__).parent.parent


class Static(types.Type):
    """An argument that is known when the kernel is compiled. Intrinsics read its `value`."""

    def __init__(self, value: Hashable) -> None:
        self.value = value
        super().__init__(f"Static({value!r})")


@register_model(Static)
class _StaticModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Static) -> None:
        super().__init__(manager, kind, ir.IntType(64))


def inline(function: Callable[..., Any]) -> Any:
    """Marks a helper that kernels call."""
    return numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True, **OPTIONS)(function)


def pasted(function: Callable[..., Any]) -> Any:
    """Like `inline`, but not compiled on its own first, which takes a large helper long."""
    return numba.njit(inline="always", **OPTIONS)(function)


@functools.cache
def cache_root() -> Path:
    root = cache_dir() / "kernels"
    try:
        root.mkdir(parents=True, exist_ok=True)
    except OSError:
        return Path(tempfile.mkdtemp(prefix="twostroke-kernels-"))
    return root if os.access(root, os.W_OK) else Path(tempfile.mkdtemp(prefix="twostroke-kernels-"))


@functools.cache
def cache_folder(module: str) -> Path:
    """Named after the processor and all source that goes into a module's kernels; Numba watches only one file."""
    sources: dict[str, bytes] = {}
    waiting = [Path(str(sys.modules[module].__file__)), PACKAGE / "interface.py", Path(processor.__file__)]
    while waiting:
        path = waiting.pop()
        name = f"{path.parent.name}/{path.name}"
        if name not in sources and path.is_file():
            sources[name] = path.read_bytes()
            imported = re.findall(r"from twostroke\.kernels\.([\w.]+) import", sources[name].decode())
            waiting += [PACKAGE / f"{dotted.replace('.', '/')}.py" for dotted in imported]
    digest = hashlib.sha256(
        repr([processor.NAME, sorted(processor.FEATURES), PAGE_TOKENS, sorted(sources.items())]).encode()
    )
    folder = cache_root() / digest.hexdigest()[:16]
    folder.mkdir(exist_ok=True)
    return folder


@functools.cache
def compile_function(function: Callable[..., Any], *parameters: types.Type) -> Any:
    entry, usual = cache_folder(function.__module__) / function.__name__, numba.config.CACHE_DIR
    seal = entry.with_suffix(".sha256")
    # Workers that start together would compile the same code, and Numba's index is not safe against that.
    with status.phase("loading kernels" if seal.is_file() else "compiling"), FileLock(entry.with_suffix(".lock")):
        # Numba trusts what it reads, and would run damaged machine code.
        if not seal.is_file() or seal.read_bytes() != _checksum(entry):
            shutil.rmtree(entry, ignore_errors=True)
        numba.config.CACHE_DIR = str(entry)
        try:
            compiled = numba.cfunc(types.void(*parameters), cache=True, **OPTIONS)(function)
        finally:
            numba.config.CACHE_DIR = usual
        if not compiled.cache_hits:
            seal.write_bytes(_checksum(entry))
        return compiled


def _checksum(entry: Path) -> bytes:
    digest = hashlib.sha256()
    for path in sorted(entry.rglob("*.nb[ic]")):
        digest.update(path.name.encode() + path.read_bytes())
    return digest.hexdigest().encode()


@functools.cache
def kernel_address(kernel: Callable[..., None], arguments: type, kinds: tuple[Hashable, ...]) -> int:
    """A kind is a tensor's dtype, a number's type, or a static value."""
    known: dict[Hashable, Any] = {float: types.float64, int: types.int64, bool: types.int64}
    known |= {dtype: types.CPointer(element) for dtype, element in ELEMENTS.items()}
    fields = [known[kind] if kind in known else Static(kind) for kind in kinds]
    record = types.CPointer(types.BaseTuple.from_types(fields, arguments))
    return int(compile_function(kernel, record, types.int64, types.int64, types.CPointer(types.float32)).address)
