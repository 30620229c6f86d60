"""A draft as plain data, whichever layout it was published in."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from twostroke.engine.models.spec import Architecture, LayerSpec, MtpNames

UNLIMITED = 2**31 - 1


@dataclass(frozen=True)
class DraftSpec:
    kind: ClassVar[str]
    folder: Path
    hidden: int
    eps: float
    vocab: int  # tokens that it can propose
    layers: tuple[LayerSpec, ...]

    @property
    def most_drafts(self) -> int:
        return UNLIMITED


@dataclass(frozen=True)
class MtpSpec(DraftSpec):
    kind = "mtp"
    prefix: str = ""  # of a checkpoint's own layer; a trained head has none
    recall: bool = False  # it favours the tokens of its context
    names: MtpNames = field(default_factory=MtpNames)
    norm_offset: float = 0.0
    shares_selection: bool = False


@dataclass(frozen=True)
class ModelSpec(DraftSpec):
    kind = "model"
    architecture: Architecture


@dataclass(frozen=True)
class Eagle3Spec(DraftSpec):
    kind = "eagle3"
    aux_layers: tuple[int, ...]  # target layers whose inputs it reads
    norm_before_residual: bool
    norm_before_fc: bool
    fc_norm: bool
    feeds_normed: bool  # the next depth reads the state after the final norm
    scores_normed: bool  # the output layer does


@dataclass(frozen=True)
class DsparkSpec(DraftSpec):
    kind = "dspark"
    aux_layers: tuple[int, ...]
    block: int
    mask_token: int
    from_anchor: bool  # the block's first row proposes too
    markov_rank: int  # 0 without a Markov head
    markov_type: str
    confidence: bool
    confidence_with_markov: bool
    prefix: str = ""  # of a checkpoint's own

    @property
    def most_drafts(self) -> int:
        return self.block - (not self.from_anchor)
