"""The cache manager alone, against a plain model of what every page holds."""

import random
from collections import Counter
from dataclasses import dataclass

import pytest

from tests.support.fake_runner import FULL, HIDDEN, MODELS, WINDOW
from twostroke.engine.kv_cache import layout, manager
from twostroke.engine.kv_cache.layout import plan_layout
from twostroke.engine.kv_cache.manager import KVCacheManager, RequestKV
from twostroke.engine.kv_cache.spec import Paged, State

ROWS = 40


@pytest.fixture(autouse=True)
def fine_grid(monkeypatch):
    for module in (layout, manager):
        monkeypatch.setattr(module, "SNAPSHOT_TOKENS", 96)


def make_cache(specs, pages, cache_pages=None, slots=4):
    return KVCacheManager(plan_layout(dict.fromkeys(specs, 8), pages, slots, ROWS, 1), cache_pages)


@dataclass(eq=False)
class Running:
    salt: str
    tokens: list
    kv: RequestKV


class Model:
    """A page's content is the salt and all tokens up to the last that was written to it."""

    def __init__(self, cache):
        self.cache, self.groups = cache, cache.layout.groups
        self.contents = [{} for _ in self.groups]
        self.running = []

    def needed(self, group, position):
        """The table entries that going on from `position` reads, worked out from the spec alone."""
        spec, size = group.spec, group.page_tokens
        if isinstance(spec, State):
            return [position // size - 1] if position else []
        first = max(position - spec.window, 0) if spec.window else 0
        return sorted({token // size for token in range(first, position)})

    def content(self, request, group, index):
        return request.salt, tuple(request.tokens[: (index + 1) * group.page_tokens])

    def longest_held(self, request):
        alignment, recurrent = self.cache.layout.alignment, self.cache.layout.recurrent
        held = [{own[page] for page in pool.by_hash.values()} for own, pool in zip(self.contents, self.cache.pools)]
        return max(
            position
            for position in range(0, len(request.tokens) + 1 - recurrent, alignment)
            if all(
                self.content(request, group, index) in found
                for group, found in zip(self.groups, held)
                for index in self.needed(group, position)
            )
        )

    def admit(self, tokens, salt=""):
        request = Running(salt, list(tokens), self.cache.new_request(salt, "family"))
        hit = self.cache.match(request.kv, tokens)
        assert hit == self.longest_held(request)
        if not self.cache.allocate(request.kv, hit, len(tokens), len(tokens), ROWS):
            assert self.running, "an empty cache must take any request that can ever fit"
            return None
        for group, table, own in zip(self.groups, request.kv.tables, self.contents):
            for index in self.needed(group, hit):
                assert own[table[index]] == self.content(request, group, index)
        self.running.append(request)
        return request

    def compute(self, request, rows):
        """False if it has no page for its next row."""
        kv, start = request.kv, request.kv.computed
        self.cache.grow(kv, min(start + rows, len(request.tokens)))
        end = min(start + rows, len(request.tokens), kv.capacity)
        for number, (group, table, own) in enumerate(zip(self.groups, kv.tables, self.contents)):
            size, holders = group.page_tokens, self.holders(number)
            for index in () if group.is_state else self.needed(group, start):
                assert own[table[index]] == (request.salt, tuple(request.tokens[: min((index + 1) * size, start)]))
            written = range(start // size, end // size if group.is_state else -(-end // size)) if end > start else ()
            for index in written:
                if table[index] or not group.is_state:
                    assert holders[table[index]] == 1
                    assert table[index] not in self.cache.pools[number].by_hash.values()
                    own[table[index]] = request.salt, tuple(request.tokens[: min((index + 1) * size, end)])
        self.cache.publish(kv, request.tokens, end)
        return end > start

    def complete(self, tokens, answer=(), salt=""):
        """Gives its hit."""
        request = self.admit(tokens, salt)
        hit = request.kv.computed
        request.tokens += answer
        while request.kv.computed < len(request.tokens):
            assert self.compute(request, ROWS)
        self.free(request)
        return hit

    def free(self, request):
        self.running.remove(request)
        self.cache.free(request.kv)

    def holders(self, number):
        return Counter(page for request in self.running for page in request.kv.tables[number] if page)

    def check_accounts(self):
        for number, pool in enumerate(self.cache.pools):
            holders = self.holders(number)
            assert pool._holders == holders
            assert sorted([*holders, *pool._cached, *pool._free]) == list(range(1, pool._touched + 1))
            assert pool._touched <= pool.total and set(pool.by_hash.values()) <= {*holders, *pool._cached}


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("seed", range(20))
def test_no_page_leaks_or_is_written_while_shared_and_a_hit_is_what_every_group_holds(model, seed):
    rng = random.Random(seed)
    cache = make_cache(MODELS[model], rng.choice([8, 20, 60]), rng.choice([None, None, 0, 6]), rng.choice([1, 4]))
    world, histories, longest = Model(cache), [[1] * 70], min(cache.layout.max_length, 300)
    for _ in range(250):
        action = rng.random()
        if action < 0.25 or not world.running:
            history = rng.choice(histories)
            tokens = history[: rng.choice([16, 64, 100, len(history)])] + rng.choices(
                range(3), k=rng.choice([0, 9, 50])
            )
            world.admit(tokens[:longest], rng.choice("aab"))
        elif action < 0.4 or len((request := rng.choice(world.running)).tokens) == longest == request.kv.computed:
            histories.append((leaving := rng.choice(world.running)).tokens)
            world.free(leaving)
        else:
            if request.kv.computed == len(request.tokens):
                request.tokens += rng.choices(range(3), k=min(rng.randint(1, 20), longest - len(request.tokens)))
            while not world.compute(request, rng.randint(1, ROWS)):
                world.free(rng.choice([other for other in world.running if other is not request]))  # a preemption
        world.check_accounts()
    for request in list(world.running):
        world.free(request)
    world.check_accounts()
    assert not any(pool.used for pool in cache.pools)


def test_a_recurrent_state_is_kept_on_the_grid_and_at_the_ends_of_the_prompt_and_the_answer():
    prompt, answer = list(range(135)), list(range(135, 250))
    hits = set()
    for length in range(10, 260, 16):
        world = Model(make_cache(MODELS["recurrent"], 60, slots=1))
        world.complete(prompt, answer)
        snapshots = world.cache.pools[1]
        snapshots.release(snapshots.allocate(snapshots.total - 5))  # others come, and leave room for five
        hits.add(world.complete([*(prompt + answer)[:length], 999]))
    assert hits == {0, 96, 112, 128, 192, 240}  # 128 is so near the prompt's end that a follow-up may lack it


def test_a_window_is_kept_longest_on_the_grid_and_at_the_ends():
    tokens = list(range(250))
    hits = set()
    for length in range(10, 260, 16):
        world = Model(make_cache([WINDOW], 60, cache_pages=8))
        world.complete(tokens[:135], tokens[135:])
        hits.add(world.complete([*tokens[:length], 999]))
    assert hits == {0, 96, 112, 128, 192, 240}  # the window before 112 lies within those before its neighbours


def test_a_window_at_which_requests_keep_branching_off_stays_cached():
    world, shared = Model(make_cache([WINDOW], 60, cache_pages=12)), list(range(48))
    world.complete([*shared, 999])
    hits = [world.complete([*shared, *[turn] * 100]) for turn in range(1000, 1006)]
    assert hits == [48] * 6


def test_a_common_prefix_that_only_full_attention_kept_is_a_hit_the_next_time():
    world, shared, hits = Model(make_cache(MODELS["recurrent"], 200, slots=1)), list(range(48)), []
    for turn in range(1000, 1005):
        hits.append(world.complete([*shared, *[turn] * 300]))
    assert hits == [0, 0, 48, 48, 48]


def test_a_hidden_state_costs_no_hit():
    world = Model(make_cache([FULL, HIDDEN], 60))
    world.complete(list(range(100)))
    assert [world.complete([*range(length), 999]) for length in range(0, 100, 16)] == list(range(0, 100, 16))


def test_salts_and_seeds_share_no_page():
    world, tokens = Model(make_cache([FULL], 60)), list(range(64))
    assert [world.complete(tokens, salt=salt) for salt in ("a", "b", "", "a", "b", "")] == [0, 0, 0, 64, 64, 64]
    other = KVCacheManager(world.cache.layout, seed=b"other weights")
    assert world.cache.match(other.new_request("a", ""), tokens) == 0


def test_a_window_beside_full_attention_gets_a_small_pool():
    full, window = Paged((8,)), Paged((8,), window=128)
    planned = plan_layout({window: 1000, full: 1000}, 100_000, 16, 256, 4)
    assert [group.spec for group in planned.groups] == [full, window]
    assert planned.groups[0].pages == 100_000 and 16 * 9 < planned.groups[1].pages < 500
    assert planned.max_length == 1_600_000


@pytest.mark.parametrize(("pages", "longest"), [(4, 64), (6, 96), (7, 2**62)])
def test_only_a_pool_that_holds_a_whole_window_lifts_the_limit_on_length(pages, longest):
    assert plan_layout({Paged((8,), window=64): 8}, pages, 1, 16, 4).max_length == longest


def test_a_long_answer_leaves_only_a_few_snapshots_of_a_recurrent_state():
    world = Model(make_cache(MODELS["recurrent"], 200, slots=8))
    world.complete(list(range(20)), list(range(300)))
    assert world.cache.pools[1].cached == len([16, 96, 192, 288, 304, 320])


def test_states_and_all_but_the_end_of_a_window_stay_out_of_the_links_cap():
    sizes = {Paged((1,), tokens_per_entry=128): 8, Paged((2,), tokens_per_entry=4): 32, WINDOW: 160, State((9,)): 10**9}
    planned = plan_layout(sizes, 1000, 4, 4096, 1)
    assert planned.groups[0].page_tokens == 16
    assert planned.crossing_bytes(4096) == 32 * 8 + 256 * 32 + (20 + 128) * 10
