"""`--draft-length auto` against fixed lengths, and with a useless head against no draft at all, over HTTP.

In each round every arm answers the same prompts, one arm after another. The figures are medians over the rounds of each
arm's output tokens a second, and of auto's ratio to that arm within the round. Every text must be the same.
A first round warms up and is not counted. Fixed lengths far behind in it run no further, and are shown as a dash.
"""

import argparse
import dataclasses
import shutil
import statistics
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from twostroke.bench.harness import temporary_cluster
from twostroke.bench.load.measure import measure
from twostroke.bench.load.options import BenchOptions
from twostroke.checkpoint.config import Checkpoint
from twostroke.cluster.errors import UserError
from twostroke.cluster.settings import Settings

TARGET = 0.97
FEWEST_PROMPTS = 2
FAR_BEHIND = 0.8  # of the best fixed length


@dataclass(frozen=True)
class Variant:
    url: str
    draft_length: int | None = None


@dataclass
class Trial:
    """What all comparisons share. `texts` remembers the first answers to each set of prompts."""

    base: BenchOptions
    concurrencies: Sequence[int]
    rounds: int
    texts: dict[tuple[int, int], list[str]] = dataclasses.field(default_factory=dict)

    def compare(self, title: str, arms: Mapping[str, Variant]) -> bool:
        """Print a table. True if the arm named auto reaches the target against each of the others."""
        print(f"\n{title}\nrequests" + "".join(f"{name:>8}" for name in arms) + "  auto/best", flush=True)
        ratios = []
        for concurrency in self.concurrencies:
            first = self._round(arms, concurrency, 0)
            first.pop("auto")
            others = [name for name, rate in first.items() if rate >= FAR_BEHIND * max(first.values())]
            kept = {name: arm for name, arm in arms.items() if name == "auto" or name in others}
            rounds = [self._round(kept, concurrency, 1 + index) for index in range(self.rounds)]
            ratios.append(min(statistics.median(rates["auto"] / rates[name] for rates in rounds) for name in others))
            medians = {name: f"{statistics.median(rates[name] for rates in rounds):.0f}" for name in kept}
            cells = "".join(f"{medians.get(name, '-'):>8}" for name in arms)
            print(f"{concurrency:8}{cells}{ratios[-1]:11.2f}", flush=True)
        return min(ratios) >= TARGET

    def _round(self, arms: Mapping[str, Variant], concurrency: int, index: int) -> dict[str, float]:
        count = max(concurrency, FEWEST_PROMPTS)
        # Once the prompts run out they come again under a number, so that the rounds of a row all differ.
        options = dataclasses.replace(self.base, num_prompts=count, max_concurrency=concurrency, skip=index * count)
        for url in {arm.url for arm in arms.values()}:  # every arm finds the prompts cached
            measure(url, dataclasses.replace(options, output_len=2, max_concurrency=count))
        names = list(arms)[:: -1 if index % 2 else 1]
        rates = {}
        for name in names:
            length = arms[name].draft_length
            body = {} if length is None else {"draft_length": length}
            result = measure(arms[name].url, dataclasses.replace(options, extra_body=body), detailed=True)
            if result["failed"]:
                raise UserError(f"{result['failed']} requests failed: {next(iter(result['failures']))}")
            texts = sorted(result["generated_texts"])
            if texts != self.texts.setdefault((concurrency, index), texts):
                raise UserError(f"the text changed with {name}, at {concurrency} requests")
            rates[name] = result["output_throughput"]
        return rates


def write_useless_head(settings: Settings, folder: Path) -> None:
    """The launch's own head with the numbers of each matrix shuffled: the same work, and no draft right."""
    import torch
    from safetensors.torch import load_file, save_file

    from twostroke.engine.loader.model_config import read_model_config

    checkpoint = Checkpoint.open(settings.model)
    head = read_model_config(settings, checkpoint).draft
    if head is None or head.folder == checkpoint.folder:
        raise UserError("this benchmark needs a draft head in a folder of its own: see --draft")
    shutil.copyfile(head.folder / "config.json", folder / "config.json")
    tensors = load_file(head.folder / "model.safetensors")
    generator = torch.Generator().manual_seed(0)
    for name, tensor in tensors.items():
        if tensor.dim() == 2:
            tensors[name] = tensor.flatten()[torch.randperm(tensor.numel(), generator=generator)].view_as(tensor)
    save_file(tensors, folder / "model.safetensors")


def _numbers(text: str) -> list[int]:
    return [int(part) for part in text.split(",")]


def run(arguments: argparse.Namespace) -> bool:
    settings = Settings(model=arguments.model, draft=arguments.draft)
    base = BenchOptions(
        arguments.workload, output_len=arguments.output_len, warmup=0, temperature=arguments.temperature
    )
    trial = Trial(base, arguments.concurrency, arguments.rounds)
    with tempfile.TemporaryDirectory() as folder:
        write_useless_head(settings, Path(folder))
        with temporary_cluster(settings) as url:
            fixed = {f"K={length}": Variant(url, length) for length in arguments.lengths}
            names = list(fixed)
            names.insert(len(names) // 2, "auto")  # in the middle, it runs close in time to all the others
            met = trial.compare("The trained head", {name: fixed.get(name, Variant(url)) for name in names})
        with (
            temporary_cluster(dataclasses.replace(settings, draft="none")) as plain,
            temporary_cluster(dataclasses.replace(settings, draft=folder)) as useless,
        ):
            return trial.compare("A head of random weights", {"none": Variant(plain), "auto": Variant(useless)}) and met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--draft", default="auto")
    parser.add_argument("--concurrency", type=_numbers, default=[1, 4, 16, 32])
    parser.add_argument("--lengths", type=_numbers, default=[0, 1, 2, 3, 5])
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--workload", default="chat", help="a built-in workload or a file, as for `twostroke bench`")
    parser.add_argument("--output-len", type=int, default=64)
    parser.add_argument("--temperature", type=float, default=0.0)
    try:
        met = run(parser.parse_args())
    except UserError as error:
        sys.exit(str(error))
    print(f"\nThe text was the same throughout. auto {'reached' if met else 'MISSED'} {TARGET:.0%} of the best.")
    sys.exit(not met)


if __name__ == "__main__":
    main()
