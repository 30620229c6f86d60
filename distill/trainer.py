"""The second phase: the training loop that every kind of head shares."""

import ctypes
import random
import time
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import nn

from twostroke.cluster.errors import UserError
from twostroke.distill import batches, objective
from twostroke.distill.batches import TargetAnswer
from twostroke.distill.heads.base import DraftHead, DraftVocabulary
from twostroke.distill.optimizer import Optimizer
from twostroke.distill.options import TrainOptions
from twostroke.distill.progress import progress
from twostroke.distill.storage import read_tensors, write_tensors

_CANDIDATE_TOKENS = 3072
_FITTING_TOKENS = 32768  # for the head's first weights
_WARM_UP_STEPS = 8
_DECAY_SHARE = 0.7
_SAVE_SECONDS = 60
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def fast_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware multiplies it; elsewhere torch emulates it, several times slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return torch.bfloat16 if native else torch.float32


def reuse_freed_memory() -> None:
    """glibc maps each large tensor anew, and faulting in its pages takes a seventh of a step."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


class Trainer:
    """A step depends only on its number and the saved state, so a resumed run ends with the same weights."""

    def __init__(
        self, head: DraftHead, answers: Sequence[TargetAnswer], options: TrainOptions, state_file: Path
    ) -> None:
        self.head, self._options, self._state_file = head, options, state_file
        self._device = head.target.output.device
        self._dtype = fast_dtype(self._device)
        self._ranking = batches.rank_tokens(answers, head.target.vocab_size)
        size = options.draft_vocab_size if head.reduces_vocabulary else None
        self.token_ids = self._ranking[:size].sort().values
        self._schedule = batches.schedule(answers, options.batch_tokens, options.epochs, options.seed)
        self.steps = len(self._schedule)
        if options.start_from:
            head.adopt(read_tensors(options.start_from / "model.safetensors"))
        else:
            head.prepare(batches.collate(next(batches.grouped(answers, _FITTING_TOKENS)), self._device))
        self._optimizer = Optimizer(head, self._dtype)
        self._state = nn.ModuleDict({"head": head, "optimizer": self._optimizer})

    def run(self) -> None:
        first, saved, accuracy = self._restore(), time.monotonic(), 0.0
        self.head.train()
        with progress("Training steps", first, self.steps) as report:
            for step in range(first, self.steps):
                accuracy += (self._step(step) - accuracy) * max(1 / (step - first + 1), 0.05)
                if time.monotonic() - saved >= _SAVE_SECONDS or step + 1 == self.steps:
                    write_tensors(self._state_file, self._state.state_dict() | {"step": torch.tensor(step + 1)})
                    saved = time.monotonic()
                report(step + 1, f"first draft right {accuracy:.1%}")

    @torch.no_grad()
    def acceptance_lengths(self, answers: Sequence[TargetAnswer], longest: int) -> dict[int, float]:
        """The greedy acceptance length on these answers, for each draft length up to `longest`."""
        self.head.eval()
        counts = torch.zeros(longest, 2, dtype=torch.int64)
        for group in batches.grouped(answers, 1024):
            batch = batches.collate(group, self._device)
            with self._autocast():
                guesses = self.head.guess(batch, self.head.served_vocabulary(self.token_ids, batch), longest)
            counts += torch.tensor([objective.count_verifications(batch, guesses, k + 1) for k in range(longest)])
        return {k + 1: 1 + accepted / verifications for k, (verifications, accepted) in enumerate(counts.tolist())}

    def _step(self, step: int) -> float:
        """Gives the share of first drafts that were right."""
        options = self._options
        batch = batches.collate(self._schedule[step], self._device, random.Random(f"{options.seed}/{step}"))
        candidates = batches.candidate_tokens(batch, self._ranking, _CANDIDATE_TOKENS, step)
        vocabulary = DraftVocabulary.of(self.head.target, candidates)
        with self._autocast():
            guesses = self.head.guess(batch, vocabulary, options.depth)
            loss = objective.loss(batch, vocabulary, guesses)
        if not loss.isfinite():
            raise UserError(f"training diverged at step {step + 1}: try a lower --learning-rate")
        torch.autograd.backward(loss)
        share = min((step + 1) / _WARM_UP_STEPS, 1, (self.steps - step) / (_DECAY_SHARE * self.steps))
        self._optimizer.step(step, options.learning_rate * share)
        return float(guesses[0].right.float().mean())

    def _restore(self) -> int:
        if not self._state_file.exists():
            return 0
        tensors = read_tensors(self._state_file)
        step = int(tensors.pop("step"))
        self._state.load_state_dict(tensors)
        return step

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self._device.type, torch.bfloat16, enabled=self._dtype == torch.bfloat16)
