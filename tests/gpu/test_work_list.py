"""How attention's keys are shared out, at real lengths and for an H100's processors. Only the lists are made."""

from dataclasses import replace

import pytest
import torch

from tests.gpu.dry import CHIPS, Dry
from tests.gpu.pairs import Pair, ints, ragged
from twostroke.kernels.gpu import GpuKernels, work_list
from twostroke.kernels.gpu.attention import Problem, plan_launches
from twostroke.kernels.interface import Heads, Rows

LLAMA, LLAMA_SHARD = Problem(32, 8, 128, 1.0, 0), Problem(4, 1, 128, 1.0, 0)
MLA_SHARD = Problem(16, 1, 512, 1.0, 0, rotated=64)


def launches(pair, problem, runs, reproducible=False):
    """For each launch, every item's rows and its segments of keys."""
    positions = torch.cat([torch.arange(before, before + new) for before, new in runs]).int()
    starts = ints([0] + [new for _, new in runs]).cumsum(0).int()
    rows = Rows(None, positions, starts, max(new for _, new in runs), positions, positions, None, None)
    for work in plan_launches(CHIPS["sm_90"], problem, rows, 2, reproducible):
        listed = pair.gpu.work_lists.get(work, pair.move(rows), problem.window, 0)
        records, found, parts = listed.records.view(-1, work_list.RECORD.value).tolist(), [], [0]
        for item, tile in enumerate(listed.items[: listed.counts[0]].tolist()):
            first_lane, count, splits, first_item, first_part = records[tile]
            own = range(first_lane // work.group, (first_lane + count - 1) // work.group + 1)
            low = max(int(positions[own[0]]) + 1 - problem.window, 0) if problem.window else 0
            segments = range(low // work.segment, int(positions[own[-1]]) // work.segment + 1)
            found.append((own, [each for each in segments if each % splits == item - first_item]))
            parts.append((first_part + count * splits) * (splits > 1))
        assert listed.counts[0] <= work.most_items(len(runs)) and max(parts) <= work.most_parts
        yield found


def longest_over_mean(items):
    sizes = [len(segments) for _, segments in items]
    return max(sizes) * len(sizes) / sum(sizes)


@pytest.mark.parametrize("problem", [LLAMA, LLAMA_SHARD, MLA_SHARD], ids=["llama", "one KV head", "mla"])
@pytest.mark.parametrize("short", [20, 200, 1000])
def test_one_long_request_among_100_short_ones_is_shared_out(one_pair, problem, short):
    runs = [(short * (50 + index) // 100, 1) for index in range(100)]
    [items] = launches(one_pair, problem, [*runs[:40], (32_000, 1), *runs[40:]])
    assert longest_over_mean(items) <= 2
    assert sorted(each for own, segments in items if 40 in own for each in segments) == list(range(501))


def test_a_prompt_is_launched_apart_and_takes_no_split_from_decoding(one_pair):
    prompts, decoding = launches(one_pair, LLAMA, [(32_000, 4), *[(200, 4)] * 100, (0, 2048)])
    assert {row for own, _ in prompts for row in own} == set(range(404, 2452))
    assert {row for own, _ in decoding for row in own} == set(range(404))
    assert longest_over_mean(decoding) <= 2 and longest_over_mean(prompts) <= 2


def test_keys_behind_a_window_count_for_nothing(one_pair):
    [items] = launches(one_pair, replace(LLAMA, window=128), [(32_000, 1), *[(500, 1)] * 100])
    assert len(items) == 101


def test_reproducible_splits_depend_on_a_rows_position_alone(one_pair):
    def splits_of_first_row(runs):
        return [segments for own, segments in next(launches(one_pair, LLAMA, runs, reproducible=True)) if 0 in own]

    alone = splits_of_first_row([(32_000, 1)])
    assert len(alone) == 32
    assert splits_of_first_row([(32_000, 4), *[(900, 1)] * 100, (50, 700)]) == alone


@pytest.mark.parametrize("runs", [[(1_000_000, 1)], [(65 * 64, 4)] * 300 + [(0, 1)] * 400, [(100_000, 300), (0, 17)]])
def test_the_room_for_items_and_partial_results_suffices(one_pair, runs):
    covered = {row for items in launches(one_pair, LLAMA, runs) for own, _ in items for row in own}
    assert covered == set(range(sum(new for _, new in runs)))


def test_the_layers_of_a_graph_share_a_list_until_the_rows_change():
    kernels = GpuKernels(Dry(), torch.bfloat16)
    rows, heads = Pair(kernels).move(ragged([(5, 1)])[0]), Heads(1, 1, 16, 1.0, None)
    x, cache = kernels.zeros(1, 16, dtype=kernels.dtype), kernels.cache(3, 1, 16)

    def lists_made(*windows):
        before = kernels.gpu.launches
        for window in windows:
            kernels.attention(x, rows, replace(heads, window=window), cache, x)
        return kernels.gpu.launches - before - 2 * len(windows)

    def step():
        assert lists_made(0, 8, 0, 8) == 2
        kernels.lay_out(rows, rows.slots)
        assert lists_made(0, 0) == 1

    kernels.replay("first", step)
    kernels.replay("second", step)
    assert lists_made(0, 0) == 2
