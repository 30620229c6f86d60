import tracemalloc
from collections import Counter

import pytest

from twostroke.cluster import messages as m
from twostroke.cluster.pages import PageHashes, hash_seed
from twostroke.cluster.sampling import SamplingParams
from twostroke.router.core.journal import JournalEntry
from twostroke.router.core.membership import Member
from twostroke.router.core.placement import Placement
from twostroke.router.core.sequence import SequenceRequest


def workers(placement, role, count, **more):
    join = m.Join(m.PROTOCOL, role, role, 1, "", m.Fingerprint({}), ("address",), 10_000, 1000, **more)
    members = [Member(f"{role}-{index}", join, 0, 0) for index in range(count)]
    for member in members:
        placement.add(member)
    return members


def entry(*parts):
    """A prompt made of (token, length) runs."""
    return JournalEntry(
        SequenceRequest("r", [token for token, length in parts for _ in range(length)], SamplingParams()), 0
    )


def pages(*parts, start=0):
    tokens = entry(*parts).request.prompt
    return b"".join(PageHashes(hash_seed(m.Fingerprint({})), "").extend(tokens, len(tokens))[start // 16 :])


def test_a_conversation_returns_to_its_decode_worker():
    placement = Placement(64)
    members = workers(placement, "decode", 4)
    homes = [placement.choose_decode(entry((0, 32), (user, 100)), members) for user in range(1, 9)]
    assert Counter(homes) == dict.fromkeys(members, 2)
    for user in (7, 2, 3):
        assert placement.choose_decode(entry((0, 32), (user, 100), (99, 50)), members) is homes[user - 1]


def test_a_prefix_draws_only_requests_with_its_salt():
    placement = Placement(64)
    members = workers(placement, "decode", 2)

    def place(salt):
        request = SequenceRequest("r", [1] * 200, SamplingParams(), cache_salt=salt)
        return placement.choose_decode(JournalEntry(request, 0), members)

    assert [place(salt) for salt in "abbaab"] == [members[index] for index in (0, 1, 1, 0, 0, 1)]


def test_a_popular_prefix_spills_over_to_other_workers():
    placement = Placement(64)
    members = workers(placement, "decode", 4)
    for user in range(1, 41):
        placement.choose_decode(entry((0, 2000), (user, 20)), members).requests.add(str(user))
    assert [len(member.requests) for member in members] == [10] * 4


def test_a_prefix_that_a_prefill_worker_holds_leaves_no_decode_worker_idle():
    placement = Placement(64)
    members, prefills = workers(placement, "decode", 4), workers(placement, "prefill", 1)
    for user in range(1, 5):
        request = entry((0, 2000), (user, 20))
        placement.choose_decode(request, members).requests.add(str(user))
        placement.choose_prefill(request, prefills, 0, 0)
    assert [len(member.requests) for member in members] == [1] * 4


def home(placement, members, *parts):
    """Where the prompt goes every time, or None if the workers take turns."""
    chosen = set()
    for _ in members:
        request = entry(*parts)
        request.decode = placement.choose_decode(request, members)
        placement.decode_ended(request)
        chosen.add(request.decode)
    return chosen.pop() if len(chosen) == 1 else None


def test_a_prefix_draws_requests_from_when_it_is_reported_until_it_is_evicted():
    placement = Placement(64)
    members = workers(placement, "decode", 2)
    assert home(placement, members, (1, 170)) is None  # having been sent there is not enough
    assert placement.take_report(members[1], m.CacheReport(1, pages((1, 160))))
    assert home(placement, members, (1, 170)) is members[1]
    assert placement.take_report(members[1], m.CacheReport(2, evicted=pages((1, 160), start=32)))
    assert placement.take_report(members[1], m.CacheReport(1, pages((1, 160))))  # repeated
    assert home(placement, members, (1, 170)) is None


def test_after_a_lost_report_only_a_whole_one_is_taken():
    placement = Placement(64)
    members = workers(placement, "decode", 2)
    placement.take_report(members[0], m.CacheReport(1, pages((1, 160))))
    assert not placement.take_report(members[0], m.CacheReport(3, pages((2, 160))))
    assert placement.take_report(members[0], m.CacheReport(4, pages((2, 160)), whole=True))
    assert [home(placement, members, (token, 170)) for token in (1, 2)] == [None, members[0]]


def test_a_window_draws_requests_without_the_pages_before_it():
    placement = Placement(64)
    members = workers(placement, "decode", 2, sparse_cache=True)
    placement.take_report(members[1], m.CacheReport(1, pages((1, 1600), start=1568)))
    assert home(placement, members, (1, 1700)) is members[1]


@pytest.mark.parametrize("has_store", [False, True])
def test_with_a_store_a_long_prefix_leaves_its_busy_prefill_worker(has_store):
    placement = Placement(64)
    busy, free = members = workers(placement, "prefill", 2, has_store=has_store)
    placement.take_report(busy, m.CacheReport(1, pages((1, 8000))))
    placement.choose_prefill(entry((2, 1000)), [busy], 0, 0)
    assert placement.choose_prefill(entry((1, 8000), (3, 100)), members, 0, 0) is (free if has_store else busy)


def test_the_routers_memory_grows_with_the_pages_held_and_not_with_those_seen():
    def memory(held, seen):
        tracemalloc.start()
        placement = Placement(64)
        (member,) = workers(placement, "decode", 1, has_store=True)
        for token in range(seen):
            evicted = pages((token - held, 800)) if token >= held else b""
            placement.take_report(member, m.CacheReport(token + 1, pages((token, 800)), evicted))
            assert home(placement, [member], (token, 800))
        size = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        return size

    few = memory(15, 30)
    assert memory(15, 300) < 1.5 * few and memory(150, 300) < 11 * few


def test_prefill_goes_where_it_is_done_soonest():
    placement = Placement(64)
    members = workers(placement, "prefill", 2)
    long = entry((1, 4000))
    long.prefill = placement.choose_prefill(long, members, 0, 0)
    assert placement.choose_prefill(entry((1, 320), (2, 10)), members, 0, 0) is not long.prefill
    placement.take_report(long.prefill, m.CacheReport(1, pages((1, 4000))))
    placement.prefill_ended(long)
    assert placement.choose_prefill(entry((1, 3000), (2, 10)), members, 0, 0) is long.prefill
    assert placement.choose_prefill(entry((3, 10_000)), members, 0, 0) is None  # it fits neither


def test_only_a_short_rest_after_a_generated_history_stays_on_the_decode_worker():
    placement = Placement(64)
    members = workers(placement, "prefill", 1)
    assert placement.choose_prefill(entry((1, 10)), members, 0, 0)
    assert placement.choose_prefill(entry((1, 96)), members, 0, 0)
    assert placement.choose_prefill(entry((1, 96)), members, 96, 0)
    assert placement.choose_prefill(entry((1, 96), (2, 64), (3, 64)), members, 160, 0) is None
    assert placement.choose_prefill(entry((1, 96), (2, 64), (3, 65)), members, 160, 0)


def test_a_link_that_keeps_breaking_is_tried_less_and_less_often():
    placement = Placement(64)
    (prefill,), (decode,) = workers(placement, "prefill", 1), workers(placement, "decode", 1)
    request, tried = entry((1, 500)), []
    request.decode = decode
    for now in range(200):
        if placement.choose_prefill(request, [prefill], 0, now):
            tried.append(now)
            for _ in range(3):  # one break fails several requests
                placement.link_broke(prefill, decode, now)
    assert tried == [0, 10, 30, 70, 150]
    placement.link_worked(prefill, decode)
    placement.link_broke(prefill, decode, 400)
    assert placement.choose_prefill(request, [prefill], 0, 410)
