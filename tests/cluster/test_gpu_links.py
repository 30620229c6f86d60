"""The links between GPUs, on stand-ins for NCCL and CUDA IPC: a peer that is lost at any point costs one timeout."""

import contextlib
import ctypes
import itertools
import threading
import time
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.cluster.links import PAGE_BYTES, assert_crosses, chunk, collect, link_threads, open_end
from tests.support.clusters import wait_for
from twostroke.cluster.kv_transfer import ipc, link, nccl, process_group
from twostroke.cluster.kv_transfer.connector import Broken, Received

TIMEOUT = 0.15
REMOTE_ERROR = 6


class Nccl:
    """Holds its caller to the rules of a non-blocking communicator. Nothing ends unless both ranks go on polling."""

    def __init__(self, site):
        self.site, self.open, self.numbers = site, {}, itertools.count(1)
        self.fails = False

    def ncclGetErrorString(self, result):
        return b"remote process exited"

    def ncclGetUniqueId(self, unique):
        self.site.act()
        unique._obj.internal[5] = next(self.numbers)
        return 0

    def ncclCommInitRankConfig(self, handle, ranks, unique, rank, config):
        self.site.act()
        assert (ranks, config._obj.blocking) == (2, 0), "a blocking communicator can't be aborted"
        number = handle._obj.value = next(self.numbers)
        self.open[number] = own = SimpleNamespace(key=(bytes(unique), rank), peer=None, call=None, kernel=None)
        self.site.stream().communicator = own
        return nccl.IN_PROGRESS

    def ncclSend(self, address, count, kind, peer, handle, stream):
        self.site.act()
        own = self.open[handle.value]
        assert own.peer and not own.call and not own.kernel, "the call before has not ended"
        assert (kind, peer, stream) == (1, 1 - own.key[1], self.site.stream().cuda_stream)
        own.call = address, count
        return nccl.IN_PROGRESS

    ncclRecv = ncclSend

    def ncclCommGetAsyncError(self, handle, state):
        own, busy = self.open[handle.value], True
        if not own.peer:
            wanted = own.key[0], 1 - own.key[1]
            if peer := next((each for each in list(self.open.values()) if each.key == wanted), None):
                self.site.act()
                own.peer = peer
        elif own.call:
            self.site.act()
            own.kernel, own.call = own.call, None
        else:
            busy = False
            if own.key[1] and own.kernel and (source := own.peer.kernel):
                self.site.act()
                if own.peer.kernel and not self.fails:
                    assert source[1] == own.kernel[1]
                    ctypes.memmove(own.kernel[0], *source)
                    own.kernel = own.peer.kernel = None
        state._obj.value = REMOTE_ERROR if self.fails and own.kernel else nccl.IN_PROGRESS if busy else 0
        return 0

    def ncclCommAbort(self, handle):
        self.open.pop(handle.value).kernel = None


class Site:
    """Two link ends that take themselves for GPU workers. One can be frozen just before its nth act."""

    def __init__(self, hosts, gpus, timeout=60.0):
        self.sender, self.receiver = self.ends = [open_end(transfer_timeout=timeout) for _ in range(2)]
        self.hosts, self.gpus, self.nccl = hosts, gpus, Nccl(self)
        self.acts, self.lost_at = [0, 0], None
        self.frozen, self.thawed = threading.Event(), threading.Event()
        self.memory, self.buffers, self.groups = {}, [[], []], set()
        self._local = threading.local()

    def side(self):
        return int(self.sender.addresses[0] in threading.current_thread().name)  # a link is named for its peer

    def act(self):
        side = self.side()
        self.acts[side] += 1
        if self.lost_at == (side, self.acts[side]):
            self.frozen.set()
            self.thawed.wait()

    def stream(self, device=None):
        if not hasattr(self._local, "stream"):
            own = self._local.stream = SimpleNamespace(cuda_stream=threading.get_ident(), communicator=None)
            own.query = lambda: not (own.communicator and own.communicator.kernel)
        return self._local.stream

    def share(self, window):
        self.act()
        handle = str(len(self.memory)).encode()
        self.memory[handle] = memory = window.detach()
        self.buffers[0].append(weakref.ref(window))
        weakref.finalize(window, memory.zero_)  # as the allocator would hand it to another use
        return handle, len(window), 0

    def attach(self, device, handle, size, offset):
        self.act()
        window = self.memory[handle].detach()
        self.buffers[1].append(weakref.ref(window))
        return window

    @contextlib.contextmanager
    def standing_in(self):
        send, form_group, empty = link.send, link.form_group, torch.empty

        def form(*arguments):
            group = form_group(*arguments)
            self.groups.add(group.name)
            return group

        def allocate(*arguments, **options):
            tensor = empty(*arguments, **options)
            self.buffers[self.side()].append(weakref.ref(tensor))
            return tensor

        with (
            mock.patch.multiple(link, send=lambda *message: (self.act(), send(*message)), form_group=form),
            mock.patch.multiple(ipc, share=self.share, attach=self.attach, WINDOW_BYTES=PAGE_BYTES),
            mock.patch.multiple(torch.cuda, current_stream=self.stream, ipc_collect=lambda: None),
            mock.patch.object(torch, "empty", allocate),
            mock.patch.object(nccl, "library", lambda: self.nccl),
            mock.patch.object(process_group, "location", lambda _: (self.hosts[self.side()], self.gpus[self.side()])),
        ):
            try:
                yield self
            finally:
                self.lost_at = None
                self.thawed.set()
                for end, other in (self.ends, self.ends[::-1]):
                    end.disconnect(other.addresses)
                wait_for(lambda: not link_threads(*self.ends), "the links' threads to end", interval=0.002)

    def holds_nothing(self, side):
        communicators = [each for each in list(self.nccl.open.values()) if each.key[1] == side]
        return not (
            communicators or link_threads(self.ends[1 - side]) or any(held() is not None for held in self.buffers[side])
        )


ONE_HOST, TWO_HOSTS = ("aa", "xy"), ("ab", "xy")


@pytest.mark.parametrize(
    ("hosts", "gpus", "group"),
    [("aa", "xx", "CUDA IPC"), (*ONE_HOST, "CUDA IPC"), (*TWO_HOSTS, "NCCL"), ("aa", ["x", ""], "Gloo")],
)
def test_chunks_cross_by_what_suits_the_two_ends(hosts, gpus, group):
    with Site(hosts, gpus).standing_in() as site:
        for pages in (1, 0, 5, 2):
            assert_crosses(site.sender, site.receiver, chunk(f"r{pages}", pages))
    assert site.groups == {group} and not site.nccl.open


def refuse(*_):
    raise RuntimeError("CUDA error: peer access is not supported between these two devices")


@pytest.mark.parametrize(("gpus", "group"), [("xy", "NCCL"), ("xx", "Gloo")])
@pytest.mark.parametrize(
    "fault",
    [{"share": refuse}, {"attach": refuse}, {"attach": lambda *_: torch.zeros(PAGE_BYTES, dtype=torch.uint8)}],
    ids=["not shared", "not opened", "reads as zeros"],
)
def test_a_window_that_cannot_be_read_is_not_used(gpus, group, fault):
    with Site("aa", gpus).standing_in() as site, mock.patch.multiple(ipc, **fault):
        assert_crosses(site.sender, site.receiver, chunk("r"))
    assert site.groups == {group}


def count_acts(places):
    with Site(*places).standing_in() as site:
        assert_crosses(site.sender, site.receiver, chunk("r"))
        return list(site.acts)


@pytest.mark.parametrize("lost", [0, 1], ids=["sender", "receiver"])
@pytest.mark.parametrize("places", [ONE_HOST, TWO_HOSTS], ids=["ipc", "nccl"])
def test_a_peer_lost_at_any_point_breaks_the_link_and_its_memory_is_freed(places, lost):
    acts, kept = count_acts(places)[lost], 1 - lost
    assert acts >= 5
    for act in range(1 + kept, acts + 1):  # a sender that is lost before its announcement was never there
        with Site(*places).standing_in() as site:
            site.lost_at = lost, act
            described, payload = chunk("r")
            expected = payload.clone()
            site.buffers[0].append(weakref.ref(payload))
            site.ends[kept].timeout = TIMEOUT
            site.sender.save(site.receiver.addresses, described, payload)
            del payload
            started = time.monotonic()
            assert collect(site.ends[kept]) == [Broken(("r", 0))], f"lost before act {act}"
            assert time.monotonic() - started < TIMEOUT + 5
            wait_for(lambda: site.holds_nothing(kept), f"memory to be freed after act {act}", 20, 0.002)

            site.thawed.set()  # it comes back to a link that is gone, and must not take a reused window for KV
            for event in collect(site.ends[lost]):
                assert not isinstance(event, Received) or torch.equal(event.payload, expected)
            del event
            wait_for(lambda: site.holds_nothing(lost), "the other end's memory to be freed", 20, 0.002)


@pytest.mark.parametrize("places", [ONE_HOST, TWO_HOSTS], ids=["ipc", "nccl"])
def test_a_link_that_is_abandoned_ends_before_its_timeout(places):
    for act in range(1, count_acts(places)[1] + 1):
        with Site(*places, timeout=600).standing_in() as site:
            site.lost_at = 1, act
            for name in "abc":
                site.sender.save(site.receiver.addresses, *chunk(name))
            assert site.frozen.wait(60)
            site.sender.disconnect(site.receiver.addresses)
            assert sorted(event.key[0] for event in collect(site.sender, 3)) == ["a", "b", "c"]
            wait_for(lambda: site.holds_nothing(0), "the sender's memory to be freed", 20, 0.002)


def test_an_error_of_nccl_breaks_the_link_and_the_next_chunk_forms_another(caplog):
    with Site(*TWO_HOSTS, timeout=600).standing_in() as site:
        site.nccl.fails = True
        site.sender.save(site.receiver.addresses, *chunk("lost"))
        assert collect(site.sender) == collect(site.receiver) == [Broken(("lost", 0))]
        assert "NCCL: remote process exited" in caplog.text
        wait_for(lambda: not site.nccl.open)
        site.nccl.fails = False
        assert_crosses(site.sender, site.receiver, chunk("after"))


def test_an_abort_that_hangs_delays_no_report_and_its_kernel_keeps_its_buffer():
    with Site(*TWO_HOSTS, timeout=600).standing_in() as site:
        site.nccl.fails, abort = True, site.nccl.ncclCommAbort
        site.nccl.ncclCommAbort = lambda handle: (site.thawed.wait(), abort(handle))
        described, payload = chunk("r")
        site.sender.save(site.receiver.addresses, described, payload)
        alive = weakref.ref(payload)
        del payload
        assert collect(site.sender) == collect(site.receiver) == [Broken(("r", 0))]
        assert alive() is not None or not any(own.kernel for own in site.nccl.open.values() if own.key[1] == 0)
        site.thawed.set()
        wait_for(lambda: alive() is None and site.holds_nothing(0) and site.holds_nothing(1), "the memory", 20, 0.002)


def test_links_reuse_their_streams():
    device, made = torch.device("cuda", 7), mock.Mock(side_effect=lambda _: object())
    with mock.patch.multiple(torch.cuda, Stream=made, set_device=mock.DEFAULT, stream=mock.MagicMock()):
        for _ in range(40):
            with process_group.own_stream(device), process_group.own_stream(device):
                pass
    assert made.call_count == 2
