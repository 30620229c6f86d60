"""What a stored page's name has beside its hash: the weights in full, and the code that computed it.

The fingerprint in a page's hash only samples the weights. That tells workers of one cluster apart, but a store outlives
the cluster, and may meet a fine-tune that has changed a few rows, or a release whose kernels round otherwise.
"""

import contextlib
import hashlib
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock

from twostroke.checkpoint.config import Checkpoint
from twostroke.checkpoint.tensor_index import list_tensors
from twostroke.cluster import files, status
from twostroke.cluster.errors import UserError
from twostroke.cluster.pages import hash_seed
from twostroke.cluster.settings import Settings
from twostroke.engine.kv_cache.tiers.entries import VERSION
from twostroke.engine.loader.weight_cache import LONGEST_WAIT, SOURCES, identify, source_digest
from twostroke.engine.runner.plan import Identity

LIBRARIES = ("torch", "numba", "llvmlite", "numpy")  # Triton's version is in a GPU's fingerprint
# Beside the code that computes KV, that which gives it its place in a page and in an entry
PLACING = ("engine.kv_cache", "engine.runner", "engine.executor")


def kv_namespace(settings: Settings, identity: Identity) -> str:
    paths: list[Path] = []
    if settings.load_format != "dummy":
        target = Checkpoint.open(settings.model).folder
        for folder in dict.fromkeys((target, Path(identity.details.get("draft_checkpoint", target)))):
            paths += sorted({tensor.path for tensor in list_tensors(folder).values()})
    with status.phase("hashing the weights"), ThreadPoolExecutor() as threads:
        weights = list(threads.map(_content_digest, paths))
    code = source_digest(SOURCES + PLACING), list(map(version, LIBRARIES))
    parts = VERSION, hash_seed(identity.fingerprint), weights, code
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def _content_digest(path: Path) -> str:
    """One worker of a host reads the file, and the cache folder keeps the result until the file changes."""
    kept = files.cache_dir() / "digests" / f"{hashlib.sha256(repr(identify([path])).encode()).hexdigest()[:32]}.sha256"
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError, ValueError):
            held.enter_context(FileLock(kept.with_suffix(".lock"), timeout=LONGEST_WAIT))
            if len(digest := bytes.fromhex(kept.read_text())) == hashlib.sha256().digest_size:
                return digest.hex()
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").digest()
        with contextlib.suppress(UserError):
            files.write_text(kept, digest.hex())
        return digest.hex()
