"""A damaged entry of Triton's cache is made again. Compiling needs no GPU."""

import os
import subprocess
import sys

PROGRAM = """
from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from twostroke.kernels.gpu.cache import CheckedCache


@triton.jit
def store(out):
    tl.store(out, 1.0)


def build():
    source = triton.compiler.ASTSource(store, {"out": "*fp32"})
    return triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"]


hits = []
triton.knobs.cache.manager_class = CheckedCache
triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
expected = build()
for name in ("store.cubin", "store.json", "__grp__store.json"):
    [path] = Path(triton.knobs.cache.dir).rglob(name)
    for damaged in (b"", path.read_bytes()[:-9], path.read_bytes()[::-1]):
        path.write_bytes(damaged)
        assert build() == build() == expected
assert hits == [False] + [False, True] * 9, hits
"""


def test_a_damaged_file_is_compiled_again_once(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path / "cache")}
    result = subprocess.run([sys.executable, tmp_path / "program.py"], env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
