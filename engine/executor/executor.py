"""The first rank: a `Runner` to the engine, whose calls the other ranks repeat."""

import dataclasses
import itertools
import os
import tempfile
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor

from twostroke.checkpoint.config import Checkpoint
from twostroke.cluster.errors import UserError
from twostroke.cluster.sampling import SamplingParams
from twostroke.cluster.settings import Settings
from twostroke.engine.distributed.collectives import Ranks, init_group
from twostroke.engine.executor.processes import Crew
from twostroke.engine.loader.model_config import read_model_config
from twostroke.engine.loader.runner_loader import load_rank, uses_gpu
from twostroke.engine.runner.plan import Logits, PendingStep, Plan, PlanEntry
from twostroke.engine.runner.runner import Runner

if TYPE_CHECKING:
    from twostroke.cluster.kv_transfer.connector import Links
    from twostroke.cluster.network import Network

# All that the device reads of a request's parameters. The rest is for the hooks, which run on this rank alone.
DEVICE_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "seed", "choice")
ENTRY_FIELDS = [field.name for field in dataclasses.fields(PlanEntry)]
LOCAL_METHODS = ("read_tokens", "features")  # every rank would give the same answer


def start(settings: Settings) -> Runner:
    """Start the other ranks, and load the model on all of them."""
    read_model_config(settings, Checkpoint.open(settings.model, weights=settings.load_format != "dummy"))
    on_gpu = uses_gpu(settings)
    if on_gpu and (found := torch.cuda.device_count()) < settings.tp:
        raise UserError(f"--tp {settings.tp} needs as many GPUs for each worker, but this one has {found}")
    crew = Crew(settings.tp)
    try:
        with tempfile.TemporaryDirectory(prefix="twostroke-ranks-") as folder:
            place = os.path.join(folder, "store")
            crew.tell("start", dataclasses.asdict(settings), place)
            ranks = init_group(settings, 0, place, on_gpu)
        runner = load_rank(settings, ranks)
        crew.replies()
    except BaseException as error:
        crew.close()
        if crew.refusal and isinstance(error, RuntimeError):  # a collective found that rank gone
            raise UserError(crew.refusal) from None
        raise
    return cast(Runner, Leader(runner, ranks, crew))


class Shares:
    """A payload on this rank stands for one on every rank. The others keep theirs, by ticket, while it lives."""

    def __init__(self, crew: Crew) -> None:
        self._crew = crew
        self._tickets: dict[int, list[int]] = {}
        self._dropped: deque[list[int]] = deque()

    def tie(self, payload: Tensor, tickets: list[int]) -> None:
        self._tickets[id(payload)] = tickets
        weakref.finalize(payload, self._untie, id(payload))

    def tell(self, payload: Tensor, *message: Any) -> None:
        """Send the message to each rank, with its ticket at the end."""
        self._tell(self._tickets[id(payload)], *message)

    def release(self) -> None:
        while self._dropped:
            self._tell(self._dropped.popleft(), "release")

    def _tell(self, tickets: list[int], *message: Any) -> None:
        for rank, ticket in enumerate(tickets, start=1):
            self._crew.tell_one(rank, *message, ticket)

    def _untie(self, identity: int) -> None:
        self._dropped.append(self._tickets.pop(identity))  # any thread may get here, holding any lock


class Leader:
    def __init__(self, runner: Runner, ranks: Ranks, crew: Crew) -> None:
        self._runner, self._ranks, self.crew = runner, ranks, crew
        self._shares = Shares(crew)
        self._exports = itertools.count()

    def __getattr__(self, name: str) -> Any:
        if callable(getattr(Runner, name, None)) and name not in LOCAL_METHODS:
            raise AttributeError(f"Runner.{name} is not repeated on the other ranks")
        return getattr(self._runner, name)

    def open(
        self, slot: int, tokens: Sequence[int], sampling: SamplingParams, length: int = 0, write_from: int = 0
    ) -> None:
        self._runner.open(slot, tokens, sampling, length, write_from)
        parameters = {name: getattr(sampling, name) for name in DEVICE_SAMPLING}
        self.crew.tell("open", slot, _plain(tokens), parameters, length, write_from)

    def map_pages(self, slot: int, first: int, pages: Sequence[int]) -> None:
        self._runner.map_pages(slot, first, pages)
        self.crew.tell("map_pages", slot, first, _plain(pages))

    def write_tokens(self, slot: int, position: int, tokens: Sequence[int]) -> None:
        self._runner.write_tokens(slot, position, tokens)
        self.crew.tell("write_tokens", slot, position, _plain(tokens))

    def propose(self, slots: Sequence[int], depth: int) -> list[float]:
        self.crew.tell("propose", _plain(slots), depth)
        return self._runner.propose(slots, depth)

    def step(self, plan: Plan) -> PendingStep:
        """Every rank samples from the same logits. But when a hook changes them, this rank's choice is handed round."""
        self._shares.release()
        entries = [[getattr(entry, name) for name in ENTRY_FIELDS] for entry in plan.entries]
        hooked = bool(plan.before_sampling or plan.after_sampling)
        self.crew.tell("step", entries, _plain(plan.drafting), plan.depth, hooked)

        def hand_round(logits: Logits) -> None:
            if plan.after_sampling:
                plan.after_sampling(logits)
            self._ranks.broadcast(logits.chosen)

        return self._runner.step(dataclasses.replace(plan, after_sampling=hand_round) if hooked else plan)

    def export_parcel(self, pages: Sequence[int], slot: int | None) -> Tensor:
        ticket = next(self._exports)
        self.crew.tell("export_parcel", _plain(pages), slot, ticket)
        payload = self._runner.export_parcel(pages, slot)
        self._shares.tie(payload, [ticket] * (self._ranks.size - 1))
        return payload

    def import_pages(self, pages: Sequence[int], payload: Tensor) -> None:
        self._shares.tell(payload, "import_pages", _plain(pages))
        self._runner.import_pages(pages, payload)

    def import_hidden(self, slot: int, payload: Tensor) -> None:
        self._shares.tell(payload, "import_hidden", slot)
        self._runner.import_hidden(slot, payload)

    def open_links(self, settings: Settings, network: "Network", wake: Callable[[], None]) -> "Links":
        from twostroke.engine.executor.connector import RankLinks, open_link_end  # they need pyzmq

        return RankLinks(open_link_end(settings, network, self._runner, wake), self.crew, self._shares, wake)

    def close(self) -> None:
        self.crew.close()


def _plain(values: Sequence[int]) -> list[int]:
    return [int(value) for value in values]
