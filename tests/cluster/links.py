"""Real link ends in one process, and chunks for them."""

import threading

import torch

from tests.support.clusters import wait_for
from twostroke.cluster.kv_transfer.connector import Received, Sent
from twostroke.cluster.kv_transfer.link import LinkConnector
from twostroke.cluster.messages import KVChunk, Segment
from twostroke.cluster.network import Network
from twostroke.cluster.settings import Settings

PAGE_BYTES = 4096


def open_end(page_bytes=PAGE_BYTES, capacity=2**27, **settings):
    settings = Settings(**settings)

    def payload_bytes(chunk):
        return chunk.end // 16 * page_bytes

    return LinkConnector(settings, Network(settings), torch.device("cpu"), payload_bytes, capacity, lambda: None)


def chunk(request, pages=2):
    """With its payload."""
    described = KVChunk(request, 0, 0, 16 * pages, (Segment(0, 0, 16 * pages),), 7)
    return described, torch.randint(256, (pages * PAGE_BYTES,), dtype=torch.uint8)


def collect(end, count=1):
    events = []
    wait_for(lambda: events.extend(end.poll()) or len(events) >= count, "link events", interval=0.002)
    return events


def assert_crosses(sender, receiver, sent):
    described, payload = sent
    sender.save(receiver.addresses, described, payload)
    (received,) = collect(receiver)
    assert isinstance(received, Received) and received.chunk == described
    assert torch.equal(received.payload, payload)
    assert collect(sender) == [Sent(described, payload.numel())]


def link_threads(*peers):
    """Of the links with these ends."""
    names = {f"link {peer.addresses[0]}" for peer in peers}
    return [thread for thread in threading.enumerate() if thread.name in names]
