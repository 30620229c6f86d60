"""Two real link ends in one process, over Gloo."""

import threading
import time
import weakref

import psutil
import pytest
import zmq

from tests.cluster.links import PAGE_BYTES, assert_crosses, chunk, collect, link_threads, open_end
from tests.support.clusters import wait_for
from twostroke.cluster.kv_transfer import link
from twostroke.cluster.kv_transfer.connector import Broken, Sent
from twostroke.cluster.messages import Announcement
from twostroke.cluster.wire import send


@pytest.mark.parametrize("settings", [{}, {"advertise": "::1"}, {"secret": "shared", "port_range": "29310-29390"}])
def test_chunks_cross_intact(settings):
    if settings.get("advertise") and not has_ipv6():
        pytest.skip("this host has no IPv6 loopback")
    sender, receiver = open_end(**settings), open_end(**settings)
    for pages in (1, 0, 2000, 3):
        assert_crosses(sender, receiver, chunk(f"r{pages}", pages))


def has_ipv6():
    return any(entry.address == "::1" for entries in psutil.net_if_addrs().values() for entry in entries)


def test_every_pair_has_its_own_link_and_order():
    senders, receivers = [open_end(), open_end()], [open_end(), open_end()]
    for number in range(10):
        for index, sender in enumerate(senders):
            for receiver in receivers:
                sender.save(receiver.addresses, *chunk(f"{index}-{number}"))
    for receiver in receivers:
        names = [event.chunk.request for event in collect(receiver, 20)]
        for index in "01":
            assert [name for name in names if name[0] == index] == [f"{index}-{number}" for number in range(10)]


def test_an_idle_link_does_not_time_out():
    sender, receiver = open_end(transfer_timeout=1.0), open_end(transfer_timeout=1.0)
    assert_crosses(sender, receiver, chunk("before"))
    time.sleep(2.5)
    assert_crosses(sender, receiver, chunk("after"))


def test_a_silent_peer_breaks_its_own_link_and_no_other():
    sender, receiver = open_end(transfer_timeout=600), open_end()
    with sender.network.socket(zmq.PULL) as deaf:
        address = sender.network.bind(deaf)
        sender.save((address,), *chunk("first"))
        sender.save((address,), *chunk("second"))
        assert_crosses(sender, receiver, chunk("other"))
        sender.disconnect([address])
        assert set(collect(sender, 2)) == {Broken(("first", 0)), Broken(("second", 0))}


def test_a_link_that_one_end_gave_up_is_formed_again():
    sender, receiver = open_end(), open_end()
    assert_crosses(sender, receiver, chunk("before"))
    receiver.disconnect(sender.addresses)
    wait_for(lambda: not link_threads(sender, receiver), "both ends to let the link go")
    assert_crosses(sender, receiver, chunk("after"))


def test_a_link_that_one_end_gave_up_without_a_word_loses_one_chunk(monkeypatch):
    sender, receiver = open_end(), open_end()
    assert_crosses(sender, receiver, chunk("before"))
    with monkeypatch.context() as patch:
        patch.setattr(link, "send", lambda *_: None)
        receiver.disconnect(sender.addresses)
        wait_for(lambda: not link_threads(sender), "the receiver to let the link go")
    sender.save(receiver.addresses, *chunk("lost"))
    assert collect(sender) == [Broken(("lost", 0))]
    assert collect(receiver) == [Broken(("lost", 0))]
    assert_crosses(sender, receiver, chunk("after"))


def test_a_payload_of_another_size_is_refused_before_it_is_received():
    sender, receiver = open_end(transfer_timeout=0.5), open_end(page_bytes=PAGE_BYTES // 2)
    sender.save(receiver.addresses, *chunk("large"))
    assert collect(receiver) == [Broken(("large", 0))]
    assert collect(sender) == [Broken(("large", 0))]


def test_an_announcement_with_no_payload_times_out_and_leaves_no_thread():
    receiver = open_end(transfer_timeout=0.2)
    network = receiver.network
    with network.connect(network.socket(zmq.PUSH), receiver.addresses[0]) as socket, network.socket(zmq.PULL) as mute:
        address = network.bind(mute)
        send(socket, [Announcement("link", address, 0, PAGE_BYTES, chunk("r", 1)[0])])
        assert collect(receiver) == [Broken(("r", 0))]
    wait_for(lambda: all(address not in thread.name for thread in threading.enumerate()), "the link's thread to end")


def test_a_receiver_that_does_not_poll_holds_its_sender_up():
    sender, receiver = open_end(), open_end(capacity=4 * PAGE_BYTES)
    for number in range(6):
        sender.save(receiver.addresses, *chunk(f"r{number}"))
    assert len(collect(sender, 2)) == 2
    time.sleep(0.3)
    assert sender.poll() == []
    assert [event.chunk.request for event in receiver.poll()] == ["r0", "r1"]
    assert [event.chunk.request for event in collect(receiver, 4)] == ["r2", "r3", "r4", "r5"]


def test_a_cancelled_chunk_is_let_go_even_while_its_link_is_stuck():
    sender = open_end(transfer_timeout=600)
    with sender.network.socket(zmq.PULL) as deaf:
        address = sender.network.bind(deaf)
        sender.save((address,), *chunk("stuck"))
        described, payload = chunk("cancelled")
        sender.save((address,), described, payload)
        alive = weakref.ref(payload)
        del payload
        assert alive() is not None
        sender.cancel(("cancelled", 0))
        assert alive() is None
        sender.disconnect([address])
        assert collect(sender) == [Broken(("stuck", 0))]


def test_abandoning_a_link_lets_its_queue_go_while_its_thread_is_stuck():
    sender, receiver = open_end(transfer_timeout=600), open_end(capacity=PAGE_BYTES)
    sender.save(receiver.addresses, *chunk("unread"))
    assert isinstance(collect(sender)[0], Sent)
    sender.save(receiver.addresses, *chunk("stuck"))
    described, payload = chunk("queued")
    sender.save(receiver.addresses, described, payload)
    alive = weakref.ref(payload)
    del payload
    sender.disconnect(receiver.addresses)
    assert alive() is None and Broken(("queued", 0)) in sender.poll()
    receiver.disconnect(sender.addresses)
    wait_for(lambda: not link_threads(sender, receiver), "both ends to let the link go")
