"""The engine's two ends of a hand-off: pages copied out on a prefill worker, and copied in on a decode worker."""

from collections.abc import Iterator

from torch import Tensor

from twostroke.cluster.pages import PAGE_TOKENS
from twostroke.engine.events import Handoff
from twostroke.engine.request import Request
from twostroke.engine.runner.runner import Runner
from twostroke.engine.scheduler import pages_for

PIECE_BYTES = 32 * 2**20  # a long cached prefix goes in pieces, so that the receiver's staging buffer stays small


def payload_bytes(runner: Runner, page_count: int, last: bool) -> int:
    return page_count * runner.page_bytes + (runner.hidden_bytes if last else 0)


def export(runner: Runner, request: Request, computed: int, first_token: int | None) -> Iterator[Handoff]:
    """The pages within `computed` tokens that have not gone yet; a partial one only with the first token."""
    assert request.next_export is not None
    end = computed // PAGE_TOKENS if first_token is None else pages_for(computed)
    piece = max(1, PIECE_BYTES // runner.page_bytes)
    while True:
        first = request.next_export
        pages = request.pages[first : min(first + piece, end)]
        request.next_export += len(pages)
        if first_token is not None and request.next_export >= end:
            yield Handoff(request.key, first, len(pages), runner.export_parcel(pages, request.slot), first_token)
            return
        if not pages:
            return
        yield Handoff(request.key, first, len(pages), runner.export_parcel(pages, None))


def fits(runner: Runner, request: Request, first_page: int, page_count: int, payload: Tensor, last: bool) -> bool:
    """Whether this is the piece that a reservation expects next."""
    if first_page != request.filled or page_count < 0 or payload.numel() != payload_bytes(runner, page_count, last):
        return False
    if last:
        return first_page + page_count == pages_for(len(request.tokens))
    return first_page + page_count <= len(request.tokens) // PAGE_TOKENS
