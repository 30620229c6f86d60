"""Repeats the first rank's calls on another rank's runner."""

from typing import TYPE_CHECKING

from torch import Tensor

from twostroke.cluster.sampling import SamplingParams
from twostroke.cluster.settings import Settings
from twostroke.engine.distributed.collectives import init_group
from twostroke.engine.executor.channel import Channel, Message
from twostroke.engine.loader.runner_loader import load_rank, uses_gpu
from twostroke.engine.runner.plan import Logits, Plan, PlanEntry

if TYPE_CHECKING:
    from twostroke.engine.executor.connector import FollowerLinks


class Mirror:
    def __init__(self, settings: Settings, rank: int, place: str, channel: Channel) -> None:
        self._settings, self._channel = settings, channel
        self._ranks = init_group(settings, rank, place, uses_gpu(settings))
        self._runner = load_rank(settings, self._ranks)
        self._payloads: dict[int, Tensor] = {}  # by ticket
        self._links: FollowerLinks | None = None

    def repeat(self, message: Message) -> None:
        runner = self._runner
        match message:
            case ["step", entries, drafting, depth, hooked]:
                plan = Plan([PlanEntry(*entry) for entry in entries], drafting, depth)
                plan.after_sampling = self._take_choice if hooked else None
                runner.step(plan)
            case ["propose", slots, depth]:
                runner.propose(slots, depth)
            case ["open", slot, tokens, sampling, length, write_from]:
                runner.open(slot, tokens, SamplingParams(**sampling), length, write_from)
            case ["map_pages", slot, first, pages]:
                runner.map_pages(slot, first, pages)
            case ["write_tokens", slot, position, tokens]:
                runner.write_tokens(slot, position, tokens)
            case ["export_parcel", pages, slot, ticket]:
                self._payloads[ticket] = runner.export_parcel(pages, slot)
            case ["import_pages", pages, ticket]:
                runner.import_pages(pages, self._payloads[ticket])
            case ["import_hidden", slot, ticket]:
                runner.import_hidden(slot, self._payloads[ticket])
            case ["release", ticket]:
                del self._payloads[ticket]
            case ["open_links"]:
                from twostroke.engine.executor.connector import FollowerLinks  # it needs pyzmq

                self._links = FollowerLinks(self._settings, runner, self._ranks.rank, self._channel, self._payloads)
            case ["links", *order] if self._links:
                self._links.repeat(order)
            case _:
                raise ValueError(f"the first rank sent {message[0]!r}, which this rank does not know")

    def _take_choice(self, logits: Logits) -> None:
        self._ranks.broadcast(logits.chosen)
