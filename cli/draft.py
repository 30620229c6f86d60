"""`twostroke draft train`."""

import re
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from twostroke.cluster.errors import UserError
from twostroke.cluster.settings import Settings
from twostroke.distill.options import USUAL_INVENTED, Kind, TrainOptions

app = typer.Typer(no_args_is_help=True, help="Draft heads for speculative decoding.")

_MILLION = 10**6


@app.command()
def train(
    model: Annotated[str, Argument(help="A Hugging Face name or a folder.")],
    out: Annotated[Path, Option(help="The folder to write the head to.")],
    kind: Annotated[Kind, Option(case_sensitive=False, help="The head's architecture.")] = TrainOptions.kind,
    prompts: Annotated[Path | None, Option(help="Text (one a line), JSON Lines or JSON. Default: built in.")] = None,
    num_prompts: Annotated[
        int | None,
        Option(min=1, max=10 * _MILLION, help="Rounded up to a multiple of 64. Default: 4352, or all of the file's."),
    ] = None,
    max_tokens: Annotated[int, Option(min=2, max=32768, help="Most tokens in an answer.")] = TrainOptions.max_tokens,
    epochs: Annotated[int, Option(min=1, max=1000, help="Passes over the answers.")] = TrainOptions.epochs,
    batch_tokens: Annotated[
        int, Option(min=1, max=_MILLION, help="Answer tokens in a step.")
    ] = TrainOptions.batch_tokens,
    learning_rate: Annotated[float, Option(help="The peak rate.")] = TrainOptions.learning_rate,
    depth: Annotated[int, Option(min=1, max=16, help="Draft steps unrolled (mtp, eagle3).")] = TrainOptions.depth,
    draft_vocab_size: Annotated[
        int, Option(min=1, help="Tokens that the head can propose (mtp, eagle3).")
    ] = TrainOptions.draft_vocab_size,
    intermediate_size: Annotated[
        int | None, Option(min=1, max=2**17, help="Width of the head's MLP. Default: the model's.")
    ] = None,
    seed: Annotated[int, Option(min=0, max=2**31 - 1, help="Of the prompts and the training.")] = TrainOptions.seed,
    work_dir: Annotated[
        Path | None, Option(help="Keeps the answers and the training state. Default: OUT/work, deleted at the end.")
    ] = None,
    part: Annotated[str | None, Option(metavar="I/N", help="Only answer this share of the prompts.")] = None,
    device: Annotated[str, Option(help="auto, cpu or cuda.")] = TrainOptions.device,
    kernels: Annotated[str, Option(help="As for serve.")] = TrainOptions.kernels,
    threads: Annotated[int | None, Option(help="CPU threads. Default: all.")] = None,
    invented: Annotated[
        float | None, Option(help=f"Share of built-in prompts that MODEL writes itself. Default: {USUAL_INVENTED}.")
    ] = None,
    quantize: Annotated[str | None, Option(help="int8 or int4 answers faster, on a CPU.")] = None,
    start_from: Annotated[Path | None, Option(help="A head for MODEL to train further (mtp, eagle3).")] = None,
) -> None:
    """Have MODEL answer prompts, and distil a draft head from its answers. Run it again to resume."""
    Settings(device=device, kernels=kernels, threads=threads, quantize=quantize)  # type: ignore[arg-type]  # checks them
    if not 0 < learning_rate <= 1:
        raise UserError(f"--learning-rate must be above 0 and at most 1, not {learning_rate}")
    if invented is not None and not 0 <= invented <= 1:
        raise UserError(f"--invented must be from 0 to 1, not {invented}")
    options = TrainOptions(
        model=model,
        out=out.expanduser(),
        kind=kind,
        prompts=prompts,
        num_prompts=num_prompts,
        max_tokens=max_tokens,
        epochs=epochs,
        batch_tokens=batch_tokens,
        learning_rate=learning_rate,
        depth=depth,
        draft_vocab_size=draft_vocab_size,
        intermediate_size=intermediate_size,
        seed=seed,
        work_dir=work_dir and work_dir.expanduser(),
        part=None if part is None else _parse_part(part),
        device=device,
        kernels=kernels,
        threads=threads,
        invented=invented,
        quantize=quantize,
        start_from=start_from and start_from.expanduser(),
    )
    from twostroke.distill import pipeline, trainer

    try:
        trainer.reuse_freed_memory()
        pipeline.train(options)
    except KeyboardInterrupt:
        typer.echo("Stopped. The same command goes on from here.", err=True)
        raise typer.Exit(130) from None


def _parse_part(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d{1,6})\s*/\s*(\d{1,6})\s*", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise UserError(f"--part must look like 1/2 or 2/2, not {text[:80]!r}")
    return int(match[1]), int(match[2])
