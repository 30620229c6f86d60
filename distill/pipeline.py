"""`twostroke draft train` from end to end: answer the prompts, train a head on the answers, and write it."""

import hashlib
import json
import os
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from twostroke.checkpoint.config import Checkpoint
from twostroke.checkpoint.folder import read_config
from twostroke.cluster import files
from twostroke.cluster.errors import UserError
from twostroke.distill.answering import BLOCK_PROMPTS, Answerer
from twostroke.distill.batches import TargetAnswer
from twostroke.distill.heads.base import DraftHead
from twostroke.distill.heads.dspark import DsparkHead
from twostroke.distill.heads.eagle3 import Eagle3Head
from twostroke.distill.heads.mtp import MtpHead
from twostroke.distill.options import USUAL_INVENTED, Kind, TrainOptions
from twostroke.distill.progress import say
from twostroke.distill.prompts import BuiltInPrompts, FilePrompts, PromptSource
from twostroke.distill.storage import FORMAT, AnswerStore, read_tensors, stored_origin, write_tensors
from twostroke.distill.target import Target
from twostroke.distill.trainer import Trainer
from twostroke.engine.drafts.layouts import HEAD_VERSION
from twostroke.engine.models.weights import fingerprint
from twostroke.kernels.cpu.processor import usable_cores

HEADS: dict[Kind, type[DraftHead]] = {Kind.MTP: MtpHead, Kind.EAGLE3: Eagle3Head, Kind.DSPARK: DsparkHead}
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.05, 160
_ESTIMATED_LENGTHS = 4


def train(options: TrainOptions) -> None:
    _check_out(options.out)
    work_dir = options.work_dir or options.out / "work"
    source = _prompt_source(options, work_dir)
    checkpoint = Checkpoint.open(options.model)
    target = Target.load(checkpoint, _device(options))
    identity = {"name": _model_name(options, checkpoint), "fingerprint": fingerprint(checkpoint.folder)}
    earlier = _earlier_head(options, identity)
    aux_layers = HEADS[options.kind].aux_layers(target)
    origin = {"prompts": source.name, "max_tokens": options.max_tokens, "seed": options.seed}
    store = AnswerStore(work_dir, {"model": identity["fingerprint"]} | origin, aux_layers)

    blocks = range(-(-(options.num_prompts or source.usual_count) // BLOCK_PROMPTS))
    share = blocks[options.part[0] - 1 :: options.part[1]] if options.part else blocks
    missing = [block for block in share if block not in store]
    if len(missing) < len(share):
        say(f"{(len(share) - len(missing)) * BLOCK_PROMPTS:,} prompts are answered already, in {store.folder}")
    if missing:
        Answerer(options, checkpoint, source, store).run(missing)
    if options.part:
        say("This part is answered. Once all are, run the command without --part to train.")
        return

    answers = [answer for block in blocks for answer in store.read(block, bool(aux_layers))]
    record = origin | {"num_prompts": len(blocks) * BLOCK_PROMPTS}
    if options.quantize:
        record["quantize"] = options.quantize
    if options.start_from:
        record["start_from"] = earlier["training"] | {"fingerprint": fingerprint(options.start_from)}
        options = replace(options, intermediate_size=options.intermediate_size or earlier["intermediate_size"])
    _train_head(options, target, answers, store.folder, identity, record)
    if options.work_dir is None:
        store.remove()
    say(
        f"Wrote the head. Use it with: {shlex.join(['twostroke', 'serve', options.model, '--draft', str(options.out)])}"
    )


def _prompt_source(options: TrainOptions, work_dir: Path) -> PromptSource:
    if options.prompts:
        if options.invented:
            raise UserError("--invented applies to the built-in prompts, not to --prompts")
        return FilePrompts(options.prompts, options.seed)
    if options.invented is not None:
        return BuiltInPrompts(options.seed, options.invented)
    templates_alone = BuiltInPrompts(options.seed)
    if stored_origin(work_dir).get("prompts") == templates_alone.name:
        return templates_alone
    return BuiltInPrompts(options.seed, USUAL_INVENTED)


def _earlier_head(options: TrainOptions, identity: dict[str, str]) -> dict[str, Any]:
    """The config of the head to start from. It is checked now, since answering may take hours."""
    folder = options.start_from
    if folder is None:
        return {}
    if options.kind == Kind.DSPARK:
        raise UserError("--start-from needs --kind mtp or eagle3: a dspark head does not store all that training uses")
    if not os.path.isfile(folder / "config.json"):
        raise UserError(f"--start-from {folder} is not a folder with a config.json")
    config = read_config(folder / "config.json")
    if not all(isinstance(config.get(key), dict) for key in ("target", "training")):
        raise UserError(f"--start-from {folder} is not a head that this command made")
    if config["target"].get("fingerprint") != identity["fingerprint"]:
        raise UserError(
            f"--start-from {folder} was trained for {config['target'].get('name')}, which has other weights"
        )
    kind = config.get("kind") or (Kind.EAGLE3 if "eagle_config" in config else Kind.DSPARK)
    if kind != options.kind:
        raise UserError(f"--start-from {folder} is of kind {kind}, and --kind is {options.kind}")
    width = config.get("intermediate_size")
    if not isinstance(width, int) or options.intermediate_size not in (None, width):
        raise UserError(f"--start-from {folder} has an --intermediate-size of {width}")
    read_tensors(folder / "model.safetensors")
    return config


def _train_head(
    options: TrainOptions,
    target: Target,
    answers: Sequence[TargetAnswer],
    work_dir: Path,
    identity: dict[str, str],
    record: dict[str, Any],
) -> None:
    training, held_out = hold_out([answer for answer in answers if answer.anchors > 0])
    if not training:
        raise UserError("no prompt got an answer of two tokens or more, so there is nothing to train on")
    settings = ("epochs", "batch_tokens", "learning_rate", "depth")
    record = record | {name: getattr(options, name) for name in settings}
    record["answer_tokens"] = sum(answer.anchors for answer in training)
    intermediate_size = options.intermediate_size or target.usual_intermediate_size
    run = hashlib.sha256(json.dumps([FORMAT, HEAD_VERSION, record, intermediate_size]).encode()).hexdigest()[:12]

    torch.set_num_threads(options.threads or usable_cores())
    torch.manual_seed(options.seed)
    head = HEADS[options.kind](target, intermediate_size).to(target.output.device)
    say(f"Training on {len(training):,} answers ({record['answer_tokens']:,} tokens), with {len(held_out)} held out")
    trainer = Trainer(head, training, options, work_dir / f"training-{options.kind}-{run}.safetensors")
    trainer.run()
    if held_out:
        lengths = trainer.acceptance_lengths(held_out, _ESTIMATED_LENGTHS)
        record["held_out_acceptance_length"] = {k: round(length, 3) for k, length in lengths.items()}
        say("Held-out greedy AL: " + ", ".join(f"{length:.2f} at K = {k}" for k, length in lengths.items()))

    config, tensors = head.export(trainer.token_ids)
    # Copies, since safetensors refuses tensors that share memory, as tied embeddings do.
    stored = {
        name: tensor.to(torch.bfloat16 if tensor.is_floating_point() else tensor.dtype, copy=True)
        for name, tensor in tensors.items()
    }
    # The config marks the folder as a head's, so it goes first: a run that stops between the two may then resume.
    config |= {"target": identity, "training": record}
    files.write_text(options.out / "config.json", json.dumps(config, indent=2) + "\n")
    write_tensors(options.out / "model.safetensors", stored)


def hold_out(answers: Sequence[TargetAnswer]) -> tuple[list[TargetAnswer], list[TargetAnswer]]:
    """Answers to train on, and greedy answers to other prompts. With very few prompts, all go to training."""

    def prompt_of(answer: TargetAnswer) -> bytes:
        return answer.tokens[: answer.prompt_length].numpy().tobytes()

    greedy = [answer for answer in answers if answer.greedy]
    held_out = greedy[: min(int(len(greedy) * _HELD_OUT_SHARE), _MOST_HELD_OUT)]
    reserved = {prompt_of(answer) for answer in held_out}
    return [answer for answer in answers if prompt_of(answer) not in reserved], held_out


def _check_out(out: Path) -> None:
    """An earlier head may be replaced, but nothing else."""
    if os.path.exists(out) and not out.is_dir():
        raise UserError(f"--out {out} is a file, and a head is a folder")
    nearest = next(folder for folder in (out.absolute(), *out.absolute().parents) if os.path.exists(folder))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise UserError(f"cannot write to --out {out}: {nearest} is not a writable folder")
    occupied = os.path.exists(out / "config.json") or (nearest == out.absolute() and any(out.glob("*.safetensors")))
    if occupied and not {"target", "training"} <= read_config(out / "config.json").keys():
        raise UserError(f"--out {out} holds a model that this command did not make: choose another folder")


def _device(options: TrainOptions) -> torch.device:
    if options.device == "cuda" and not torch.cuda.is_available():
        raise UserError("--device cuda was asked for, but torch finds no GPU")
    return torch.device("cuda" if options.device != "cpu" and torch.cuda.is_available() else "cpu")


def _model_name(options: TrainOptions, checkpoint: Checkpoint) -> str:
    """A head is shared, so it names a local model without its path."""
    return checkpoint.folder.name if os.path.isdir(os.path.expanduser(options.model)) else options.model
