"""Two real link ends in one process, over Gloo."""

import threading
import time

import psutil
import pytest
import torch
import zmq

from tests.support.clusters import wait_for
from twostroke.cluster.kv_transfer.connector import Arrived, Broken, Delivered, Parcel
from twostroke.cluster.kv_transfer.link import LinkEnd
from twostroke.cluster.messages import Pages
from twostroke.cluster.network import Network, send
from twostroke.cluster.settings import Settings

PAGE_BYTES = 4096


def open_end(page_bytes=PAGE_BYTES, **settings):
    settings = Settings(**settings)
    return LinkEnd(
        settings, Network(settings), torch.device("cpu"), lambda pages, last: pages * page_bytes, lambda: None
    )


def parcel(request, pages=2, first_token=7):
    return Parcel((request, 0), 0, pages, torch.randint(256, (pages * PAGE_BYTES,), dtype=torch.uint8), first_token)


def collect(end, count=1):
    events = []
    wait_for(lambda: events.extend(end.events()) or len(events) >= count, "link events", interval=0.002)
    return events


def assert_crosses(sender, receiver, sent):
    sender.send(receiver.addresses, sent)
    (arrived,) = collect(receiver)
    assert isinstance(arrived, Arrived) and arrived.parcel.key == sent.key
    assert torch.equal(arrived.parcel.payload, sent.payload)
    assert collect(sender) == [Delivered(sent.key, sent.payload.numel(), last=True)]


@pytest.mark.parametrize("settings", [{}, {"advertise": "::1"}, {"secret": "shared", "port_range": "29310-29390"}])
def test_parcels_cross_intact(settings):
    if settings.get("advertise") and not has_ipv6():
        pytest.skip("this host has no IPv6 loopback")
    sender, receiver = open_end(**settings), open_end(**settings)
    for pages in (1, 0, 2000, 3):
        assert_crosses(sender, receiver, parcel(f"r{pages}", pages))


def has_ipv6():
    return any(entry.address == "::1" for entries in psutil.net_if_addrs().values() for entry in entries)


def test_every_pair_has_its_own_link_and_order():
    senders, receivers = [open_end(), open_end()], [open_end(), open_end()]
    for number in range(10):
        for index, sender in enumerate(senders):
            for receiver in receivers:
                sender.send(receiver.addresses, parcel(f"{index}-{number}"))
    for receiver in receivers:
        names = [event.parcel.key[0] for event in collect(receiver, 20)]
        for index in "01":
            assert [name for name in names if name[0] == index] == [f"{index}-{number}" for number in range(10)]


def test_an_idle_link_does_not_time_out():
    sender, receiver = open_end(transfer_timeout=1.0), open_end(transfer_timeout=1.0)
    assert_crosses(sender, receiver, parcel("before"))
    time.sleep(2.5)
    assert_crosses(sender, receiver, parcel("after"))


def test_a_silent_peer_breaks_its_own_link_and_no_other():
    sender, receiver = open_end(transfer_timeout=600), open_end()
    with sender.network.socket(zmq.PULL) as deaf:
        address = sender.network.bind(deaf)
        sender.send((address,), parcel("first"))
        sender.send((address,), parcel("second"))
        assert_crosses(sender, receiver, parcel("other"))
        sender.abandon([address])
        assert collect(sender, 2) == [Broken(("first", 0)), Broken(("second", 0))]


def test_a_link_that_one_end_gave_up_is_formed_again():
    sender, receiver = open_end(), open_end()
    assert_crosses(sender, receiver, parcel("before"))
    receiver.abandon(sender.addresses)
    sender.send(receiver.addresses, parcel("lost"))
    assert collect(sender) == [Broken(("lost", 0))]
    assert collect(receiver) == [Broken(("lost", 0))]
    assert_crosses(sender, receiver, parcel("after"))


def test_a_payload_of_another_size_is_refused_before_it_is_received():
    sender, receiver = open_end(transfer_timeout=0.5), open_end(page_bytes=PAGE_BYTES // 2)
    sender.send(receiver.addresses, parcel("large"))
    assert collect(receiver) == [Broken(("large", 0))]
    assert collect(sender) == [Broken(("large", 0))]


def test_an_announcement_with_no_payload_times_out_and_leaves_no_thread():
    receiver = open_end(transfer_timeout=0.2)
    network = receiver.network
    with network.connect(network.socket(zmq.PUSH), receiver.address) as socket, network.socket(zmq.PULL) as mute:
        address = network.bind(mute)
        send(socket, [Pages("link", address, 0, "r", 0, 0, 1, PAGE_BYTES)])
        assert collect(receiver) == [Broken(("r", 0))]
    wait_for(lambda: all(address not in thread.name for thread in threading.enumerate()), "the link's thread to end")
