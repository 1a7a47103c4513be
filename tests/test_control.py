"""Variables, while, early exits, ranges, and scalars that come from tiles."""
import numpy as np
import pytest

import tinytk as tk

from .support import F32, computed, randn

# isort: split
from tinygrad import dtypes

I32 = dtypes.int32


def test_while_carries_variables(target):
    def collatz(ker, steps, starts):
        for job in ker.work(starts.shape[0]):
            n, count = ker.variable(starts[job].item()), ker.variable(0)
            for _ in ker.while_(lambda: n != 1):
                n.assign(tk.where(n % 2 == 0, n // 2, 3 * n + 1))
                count += 1
            steps[job] = count

    assert computed(collatz, ((5,), I32), np.array([1, 2, 3, 6, 7], np.int32), compiles=True).tolist() == [0, 1, 7, 8, 16]


def test_an_expression_keeps_the_value_that_its_variable_had(main_target):
    def earlier(ker, out, x):
        at = ker.variable(2)
        doubled, span, window, steps, loop = at * 2, tk.Span(at, 1), x[at], tk.blocks(at + 1, 1, at), ker.range(at)
        at += 3
        out[0], out[1], out[2], out[3], out[4] = doubled, x[span], window, x[steps[0]], at
        for _ in loop:
            at *= 2
        out[5] = at

    assert computed(earlier, ((6,), I32), np.arange(10, 20, dtype=np.int32)).tolist() == [4, 12, 12, 12, 5, 20]


@pytest.mark.parametrize("bounds", [(2, 9), (9, 2), (-3, 8, 4), (8, -3, -3), (1, 2, 5)], ids=str)
def test_range_is_pythons(main_target, bounds):
    def digits(ker, out, *given):
        for place, arguments in enumerate([bounds, given]):
            number = ker.variable(0, dtypes.int64)
            for i in ker.range(*arguments):
                number.assign(number * 20 + (i + 5))
            out[place] = number

    want = sum((i + 5) * 20**place for place, i in enumerate(reversed(range(*bounds))))
    assert computed(digits, ((2,), dtypes.int64), *bounds).tolist() == [want] * 2


def test_break_and_continue_leave_the_innermost_loop(target):
    def exits(ker, out, limits):
        for job in ker.work(limits.shape[0]):
            limit, total = limits[job].item(), ker.zeros(1, 1)
            ker.continue_(limit < 0)
            for i in ker.range(10):
                with ker.when(i % 2 == 1):
                    ker.continue_(i == 3)
                    total += 1000
                for j in ker.range(10):
                    ker.break_(j > i)
                    total += 1
                ker.break_(i >= limit)
                total += 100
            out[job] = total

    def wanted(limit):
        last = next((i for i in range(10) if i >= limit and i != 3), 10)
        return sum(1000 * (i % 2) + i + 1 + 100 * (i < last) for i in range(min(last + 1, 10)) if i != 3)

    assert computed(exits, np.full(5, -1, np.float32), np.array([0, 3, -1, 6, 99], np.int32)).tolist() == [wanted(0), wanted(3), -1, wanted(6), wanted(99)]


def test_exits_from_pipelines_fetches_and_turns(target):
    def until_large(ker, out, x):
        ker.launch(8)
        for job in ker.work(x.shape[0]):
            total = ker.zeros(16, 16)
            for _, (tile,) in ker.pipeline(x.shape[1], x[job]):
                largest = ker.load(tile).max(1).max(0).item()
                ker.continue_(largest < 0)
                ker.break_(largest > 50)
                total += tile
            for step in ker.range(x.shape[1]):
                with ker.fetch(x[job, step]) as tile:
                    first = tile[0, 0].item()
                    with ker.turn():
                        ker.break_(first > 50)
                    total += tile
            out[job] = total

    x = np.ones((5, 4, 16, 16)) * np.array([[1, 2, 3, 4], [1, 99, 3, 4], [99, 1, 1, 1], [-1, 2, -3, 99], [5, 5, 5, 5]])[..., None, None]
    assert computed(until_large, ((5, 16, 16), F32), x, compiles=True)[:, 3, 3].tolist() == [20, 2, 0, 0, 40]


@pytest.mark.parametrize("scope", ["warp", "warpgroup"])
def test_each_scope_reads_its_own_tiles_element_and_stops_in_its_own_time(target, scope):
    def halvings(ker, out, x):
        ker.launch(8)
        group = ker.warp if scope == "warp" or not ker.target.overlaps_products else ker.warpgroup  # only Hopper's groups have barriers
        for row in ker.range(group.index, x.shape[0], group.count):
            tile, count = group.load(x[row, None], wide=True), ker.variable(0)
            for _ in ker.while_(lambda: tile.max(1).item() >= 1):
                tile *= 0.5
                count += 1
            out[row] = group.full(1, 1, count, I32)

    x = np.abs(randn(9, 64)) * 2.0 ** np.arange(9)[:, None]
    assert np.array_equal(computed(halvings, ((9,), I32), x), np.floor(np.log2(x.max(1))) + 1)


def test_a_tiles_element_can_steer_a_stream(target):
    def best_page(ker, out, counts, scores, pages):
        for job in ker.work(scores.shape[0]):
            page, total = scores[job, None].argmax(1).item(), ker.zeros(16, 16)
            for _, (tile,) in ker.pipeline(counts[job].item() + page % 2, lambda step: pages[page + step]):
                total += tile
            out[job], counts[job] = total, page

    scores, pages, counts = randn(5, 6), randn(8, 16, 16).astype(np.float32), np.array([1, 0, 2, 1, 1], np.int32)
    out, chosen = computed(best_page, [((5, 16, 16), F32), counts], scores, pages, compiles=True)
    assert np.array_equal(chosen, scores.argmax(1))
    np.testing.assert_allclose(out, [pages[page : page + count + page % 2].sum(0) for page, count in zip(chosen, counts, strict=True)], atol=1e-6)


def test_jobs_that_share_a_variable_run_in_order(simulated):
    def numbered(ker, out, sizes):
        start = ker.variable(0)
        for job in ker.work(sizes.shape[0]):
            out[job] = start
            start += sizes[job].item()

    with pytest.warns(UserWarning, match="variable that was made before the jobs"):
        assert computed(numbered, ((4,), I32), np.array([3, 1, 4, 1], np.int32)).tolist() == [0, 3, 4, 8]


def test_the_device_can_decide_how_many_jobs_there_are(target):
    def counted(ker, out, flags):
        count = ker.variable(1)
        count += flags[None].sum(1).item()
        for job in ker.work(count):
            out[job] = job + 1

    assert computed(counted, ((8,), I32, True), np.array([1, 0, 1, 1, 1], np.int32)).tolist() == [1, 2, 3, 4, 5, 0, 0, 0]


def test_a_place_that_depends_on_a_scopes_index_is_that_scopes(target):
    def own(ker, out, ids, x):
        ker.launch(8)
        with ker.fetch(ids) as shared:
            for row in ker.range(ker.warp.index, 16, ker.warp.count):
                out[0, row] = shared[row].item() + tk.Span(row, 1).indices.item()
            rows = ker.warpgroup.part(tk.Span(0, 16))
            out[1, rows] = x[shared[rows]] * 2

    ids, x = np.arange(16, dtype=np.int32)[::-1] * 2, np.arange(32, dtype=np.int32) ** 2
    assert np.array_equal(computed(own, ((2, 16), I32), ids, x), [ids + np.arange(16), x[ids] * 2])


def test_a_blocks_tile_takes_no_index_that_differs_by_warp(simulated):
    with pytest.raises(tk.KernelError, match="differs among the warps"):
        computed(lambda ker, out: out.store(ker.zeros(16, 16)[ker.warp.index]), ((1, 16), F32))
