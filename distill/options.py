"""What `twostroke draft train` can be asked for. It imports no torch, so that the command line starts quickly."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

USUAL_INVENTED = 0.6


class Kind(StrEnum):
    MTP = "mtp"
    EAGLE3 = "eagle3"
    DSPARK = "dspark"


@dataclass(frozen=True)
class TrainOptions:
    model: str
    out: Path
    kind: Kind = Kind.MTP
    prompts: Path | None = None
    num_prompts: int | None = None
    max_tokens: int = 256
    epochs: int = 2
    batch_tokens: int = 2048
    learning_rate: float = 0.007
    depth: int = 3
    draft_vocab_size: int = 8192
    intermediate_size: int | None = None
    seed: int = 0
    work_dir: Path | None = None
    part: tuple[int, int] | None = None  # (i, n), from 1: only answer the i-th of every n blocks of prompts
    device: str = "auto"
    kernels: str = "auto"
    threads: int | None = None
    invented: float | None = None  # the share of built-in prompts that the model writes itself
    quantize: str | None = None  # of the model, while it answers
    start_from: Path | None = None  # a head to train further
