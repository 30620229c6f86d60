import random

import pytest

from twostroke.engine.drafts.lookup import LONGEST_MATCH, Lookup, LookupRecord


class CountingList(list):
    reads = 0

    def __getitem__(self, index):
        found = super().__getitem__(index)
        self.reads += len(found) if isinstance(index, slice) else 1
        return found


def test_it_copies_what_followed_the_match():
    lookup = Lookup([1, 2, 3, 4, 5, 6, 9, 1, 2, 3], LookupRecord())
    assert (lookup.matched, lookup.propose(3)) == (3, [4, 5, 6])


def test_a_longer_match_beats_a_later_one():
    assert Lookup([1, 2, 3, 4, 7, 0, 3, 4, 8, 1, 2, 3, 4], LookupRecord()).propose(1) == [7]


def test_a_repeating_text_is_continued_past_its_end():
    assert Lookup([9, 1, 2, 1, 2], LookupRecord()).propose(5) == [1, 2, 1, 2, 1]


@pytest.mark.parametrize("tokens", [[5], [5, 5], [1, 2, 3, 4, 5]])
def test_no_match_is_no_draft(tokens):
    assert Lookup(tokens, LookupRecord()).propose(4) == []


@pytest.mark.parametrize("seed", range(5))
def test_a_proposal_follows_a_real_match_whenever_there_is_one(seed):
    rng, tokens = random.Random(seed), [0]
    lookup = Lookup(tokens, LookupRecord())
    for _ in range(150):
        tokens += rng.choices(range(5), k=rng.randint(1, 4))
        lookup.catch_up()
        earlier = bytes(tokens[:-1])
        assert bool(lookup.matched) == (bytes(tokens[-2:]) in earlier)
        assert (lookup.matched >= 4) == (bytes(tokens[-4:]) in earlier)
        if lookup.matched:
            assert bytes(tokens[-lookup.matched :] + lookup.propose(1)) in bytes(tokens)


def test_work_for_each_token_does_not_grow_with_the_text():
    rng, tokens = random.Random(0), CountingList([0])
    lookup = Lookup(tokens, LookupRecord())
    for _ in range(20_000):
        tokens.append(rng.randrange(3))
        tokens.reads = 0
        lookup.catch_up()
        assert tokens.reads <= 8 + 4 * LONGEST_MATCH
