"""Every tile op, on every target, against numpy."""
import math
import re

import numpy as np
import pytest

import tinytk as tk

from .support import BF16, F16, F32, array, error, randn, rounded, running_on, tensor

# isort: split
from tinygrad import dtypes


def run(function, shape, *inputs, dtype=F32, zeroed=False, **options):
    tensors = [tensor(x) if isinstance(x, np.ndarray) else x for x in inputs]
    return array(tk.kernel(function)(tk.Output(shape, dtype, zeroed), *tensors, **options)[0])


def scope_of(ker, name):
    ker.launch(8)
    return ker if name == "block" else getattr(ker, name)


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("shape, given, stored", [((70, 72), BF16, F32), ((33, 47), F16, BF16), ((65, 34), F32, F16)], ids=str)
def test_loads_and_stores_at_ragged_edges(target, shape, given, stored, wide):
    def through_registers_and_shared(ker, out, x):
        staged = ker.shared(64, 32, x.dtype)
        for rows, cols in ker.work(tk.blocks(x.shape[0], 64), tk.blocks(x.shape[1], 32)):
            ker.sync()
            staged.store(ker.load(x[rows, cols], wide=wide))
            ker.sync()
            out[rows, cols] = ker.load(staged, wide=not wide)

    x = rounded(randn(*shape), given)
    assert np.array_equal(run(through_registers_and_shared, shape, tensor(x, given), dtype=stored), rounded(x, stored))


def test_rescale_is_a_product_that_skips_ones(target):
    def rescaled(ker, out, x, factors):
        for index, wide in enumerate((False, True)):
            out[index] = ker.load(x, wide=wide).rescale(factors if wide else ker.load(factors))

    x, factors = rounded(randn(64, 32), F32), np.ones(64)
    factors[[3, 40, 41, 63]] = 0.5, 0, -2, 4
    assert np.array_equal(run(rescaled, (2, 64, 32), x, factors), [x * factors[:, None]] * 2)


def test_what_overhangs_a_tensor_or_a_slice_loads_as_zero(target):
    def windows(ker, out, x, bounds):
        start, stop = bounds[0].item(), bounds[1].item()
        out[0] = x[tk.Span(-3, 16), tk.Span(8, 16)]
        out[1] = x[start:stop][tk.Span(0, 16), tk.Span(0, 16)]
        with ker.fetch(x[start:stop][tk.Span(0, 16), tk.Span(0, 16)], x[:, :5][tk.Span(2, 16), tk.Span(0, 16)]) as (sliced, narrow):
            out[2], out[3] = sliced, narrow
        out[4] = x[stop + 100, None, tk.Span(0, 16)]

    x, want = randn(12, 20).astype(np.float32), np.zeros((5, 16, 16))
    want[0, 3:15, :12], want[1:3, :5], want[3, :10, :5] = x[:, 8:], x[2:7, :16], x[2:, :5]
    assert np.array_equal(run(windows, want.shape, x, np.array([2, 7])), want)


@pytest.mark.parametrize("unit", [16, 1], ids=["whole fragments", "any rows"])
def test_a_span_has_nothing_below_its_low(target, unit):
    def overlapping(ker, out, x, lows):
        for job in ker.work(4):
            rows = tk.Span(16, 64, low=lows[job].item() * unit)
            out[job, 0, 16:][rows] = ker.full(64, 32, 1.0)
            with ker.fetch(x[16:][rows]) as tile:
                out[job, 1, 32:96] = tile

    def stored_once(ker, out, lows):  # which Hopper's copy engine then does
        for job in ker.work(4):
            out[job, tk.Span(32, 64, low=16 + lows[job].item() * unit)] = ker.full(64, 32, 1.0)

    x, lows = rounded(randn(90, 32), F32), np.array([-1, 2, 5, 3] if unit == 16 else [-1, 17, 80, 53], np.int32)
    want = np.zeros((4, 2, 90, 32))
    for job, first in enumerate(np.maximum(16 + lows * unit, 32)):
        want[job, 0, first:], want[job, 1, first:] = 1, x[first:]
    assert np.array_equal(run(overlapping, want.shape, x, lows, zeroed=True), want)
    assert np.array_equal(run(stored_once, want[:, 0].shape, lows, zeroed=True), want[:, 0])


def test_a_spans_low_counts_in_comparisons_and_parts(cpu):
    def compared(ker, out, x):
        rows = tk.Span(0, 4, low=x[2].item().cast(dtypes.int32))
        out[:4] = x[ker.warp.part(rows)]
        out[4], out[5], out[6] = rows == tk.Span(0, 4, low=3), rows != tk.Span(0, 4, low=3), rows != tk.Span(0, 4)

    assert run(compared, (7,), np.arange(1.0, 5.0)).tolist() == [0, 0, 0, 4, 1, 0, 1]
    assert (tk.Span(1, 4) == tk.Span(1, 4)) is True and (tk.Span(1, 4) != tk.Span(1, 4)) is False


@pytest.mark.parametrize("kind", ["zeros", "shared"])
def test_a_span_with_a_low_does_not_index_a_tile(cpu, kind):
    def indexed(ker, out):
        out[:] = getattr(ker, kind)(16, 16, F32)[tk.Span(0, 8, low=2)]

    with pytest.raises(tk.KernelError, match="global memory only"):
        run(indexed, (8, 16))


@pytest.mark.parametrize("stages", [2, 3, 5])
def test_a_pipeline_that_only_sums_at_any_count(target, stages):
    def sums(ker, out, a, b, counts):
        for job in ker.work(counts.shape[0]):
            total, steps = ker.full(64, 32, 1.0), tk.blocks(counts[job].item() * 16, 16)
            for _, (left, right) in ker.pipeline(steps, lambda span: (a[:, span].cast(BF16), b[span].cast(BF16)), stages=stages):
                ker.mma(left, right, into=total)
            out[job] = total

    a, b, counts = np.round(randn(64, 112)), np.round(randn(112, 32)), [0, 1, 7, 2, 0, 3, 1, 0, 6]
    want = np.stack([1 + a[:, :16 * count] @ b[:16 * count] for count in counts])
    assert np.array_equal(run(sums, want.shape, tensor(a, BF16), tensor(b, BF16), np.array(counts)), want)


def test_a_store_may_start_before_its_tensor(target):
    def double(ker, out, x):
        for rows in ker.work(tk.blocks(128, 64, start=-8)):
            out[rows] = x[rows] * 2

    x = rounded(randn(128, 32), F32)
    assert np.array_equal(run(double, x.shape, x), 2 * x)


def test_a_clamped_scalar_compares_with_its_bound(target):
    def at_limit(ker, out, x):
        for i in ker.work(x.shape[0]):
            clamped = ker.let(tk.maximum(tk.minimum(x[i].item(), 40), 0))
            out[i] = tk.where(clamped == 40, -1, clamped)

    assert run(at_limit, (5,), np.array([-3, 0, 33, 40, 99])).tolist() == [0, 0, 33, -1, -1]


def test_a_store_stops_at_a_run_time_edge(target):
    def fill(ker, out, bounds):
        for job in ker.work(2):
            out[job, bounds[job].item():bounds[job + 1].item()][tk.Span(0, 64)] = ker.full(64, 32, 1.0)

    want = np.zeros((2, 100, 32))
    want[0, 3:20] = want[1, 20:84] = 1
    assert np.array_equal(run(fill, want.shape, np.array([3, 20, 99]), dtype=BF16, zeroed=True), want)


@pytest.mark.parametrize("scope", ["block", "warpgroup", "warp"])
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_mma_in_its_four_transposes(target, scope, dtype):
    def products(ker, out, a, a_t, b, b_t):
        group = scope_of(ker, scope)
        tiles = [ker.shared(*x.shape, dtype) for x in (a, a_t, b, b_t)]
        for tile, source in zip(tiles, (a, a_t, b, b_t), strict=True):
            tile.store(source)
        ker.sync()
        lefts, rights = (group.part(tiles[0]), group.part(tiles[1].T), group.load(group.part(a))), (tiles[2], tiles[3].T)
        for i, (left, right) in enumerate((left, right) for left in lefts for right in rights):
            group.part(out[i]).store(group.mma(left, right, into=group.mma(left, right)))

    a, b = rounded(randn(128, 32), dtype), rounded(randn(32, 48), dtype)
    got = run(products, (6, 128, 48), *(tensor(x, dtype) for x in (a, a.T, b, b.T)))
    assert error(got, np.stack([2 * a @ b] * 6)) < 1e-6


@pytest.mark.parametrize("m, n, warps", [(16, 64, 4), (64, 96, 8), (48, 16, 2), (128, 32, 4)])
def test_mma_of_register_tiles_in_any_arrangement_of_warps(target, m, n, warps):
    def chain(ker, out, a, b):
        ker.launch(warps)
        first = ker.mma(ker.load(a), ker.load(b.T, wide=True).T).cast(BF16)
        out[:] = ker.mma(first, first.T, into=ker.full(m, m, 1, wide=m < 128))

    a, b = rounded(randn(m, 32), BF16), rounded(randn(32, n), BF16)
    first = rounded(a @ b, BF16)
    assert error(run(chain, (m, m), tensor(a, BF16), tensor(b, BF16)), 1 + first @ first.T) < 1e-3


MAPS = [
    lambda xp, x, y: x * y + x / (y * y + 1) - 2, lambda xp, x, y: 1 - xp.exp(-x) * xp.exp2(y), lambda xp, x, y: xp.log(x * x + 1e-3),
    lambda xp, x, y: xp.log2(y * y + 1) + xp.sqrt(x**2), lambda xp, x, y: xp.tanh(x * 3) + xp.tanh(y * 1e-4) * 1e4,
    lambda xp, x, y: xp.maximum(x, y) - xp.minimum(x, 0.5), lambda xp, x, y: xp.where((x < y) & ~(x >= 1) | (y == x) ^ (x > 2), x, -y),
]


def test_maps(target):
    def maps(ker, out, x, y):
        for i, function in enumerate(MAPS):
            out[i] = function(tk, ker.load(x), y)
        out[len(MAPS)] = tk.apply(lambda a, b: tk.sigmoid(a) * b, x, y)

    x, y = rounded(randn(32, 48), F32), rounded(randn(32, 48), F32)
    want = np.stack([*(function(np, x, y) for function in MAPS), y / (1 + np.exp(-x))])
    np.testing.assert_allclose(run(maps, want.shape, x, y), want, rtol=2e-5, atol=2e-5)


def test_special_values(target):
    def special(ker, out, x):
        out[0], out[1], out[2], out[3] = tk.exp2(x), tk.log2(x), x * 0, tk.sigmoid(x)
        out[4], out[5] = ker.load(x).cast(BF16), ker.load(x).cast(F16)

    x = rounded([0, 1, -1, np.inf, -np.inf, np.nan, 200, -200, 1e6, 1 + 2**-8, 1 + 3 * 2**-8, 3.4e38], F32)
    with np.errstate(all="ignore"):
        want = rounded(np.stack([np.exp2(x), np.log2(x), x * 0, 1 / (1 + np.exp(-x)), rounded(x, BF16), rounded(x, F16)]), F32)
    np.testing.assert_allclose(run(special, want.shape, x), want, rtol=1e-6, atol=1e-6)
    assert want[4, 9:11].tolist() == [1, 1 + 2**-6]


def test_floor_of_floats_is_exact(target):
    def floors(ker, out, x):
        out[0], out[1] = tk.floor(x), tk.floor(-2.5)
        for i in ker.range(x.shape[0]):
            out[2, i] = tk.floor(x[i].item())

    sizes = [0, 1e-45, 0.3, 1 - 2**-24, 1, 1.5, 2.5, 2**23 - 0.5, 2**23 + 1, 2**31, 3e9, 2**63, 3.4e38, np.inf, np.nan]
    x = np.array([*sizes, *(-float(size) for size in sizes)], np.float32)
    got, want = run(floors, (3, x.size), x), np.stack([np.floor(x), np.full_like(x, -3), np.floor(x)])
    assert np.array_equal(got, want, equal_nan=True)
    assert np.array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]))


def test_floor_leaves_integers_as_they_are(target):
    def floors(ker, out, x):
        out[0], out[1], out[2] = tk.floor(x), tk.floor(2**24 + 1), tk.floor(x[0].item() * 2**20 + 7) % 1000
        out[3] = tk.floor(tk.Span(2**24, 4).indices)

    x = np.array([2**31 - 1, -2**31, 2**24 + 1, -3])
    want = [x, [2**24 + 1] * 4, [((2**31 - 1) * 2**20 + 7) % 1000] * 4, 2**24 + np.arange(4)]
    assert np.array_equal(run(floors, (4, 4), x, dtype=dtypes.int32), want)


def test_parentheses_hold(target):
    def grouped(ker, out, x):
        out[0] = x[0].item() + (x[1].item() + x[2].item())

    assert run(grouped, (1,), np.array([1, 1e10, -1e10])) == 1


def test_broadcasts_masks_and_transposes(target):
    def combine(ker, out, x, column, row, keep):
        rows, cols = tk.Span(5, 32), tk.Span(0, 48)
        out[0] = ker.load(x) * column + ker.load(row.T, wide=True)
        out[1] = tk.where((rows.indices >= cols.indices.T) & keep, x, -math.inf)
        out[2] = ker.load(x.T).T + ker.load(column) * ker.load(row).T
        out[3] = (rows.indices - cols.indices.T) // 3 * 10 + (rows.indices - cols.indices.T) % 3

    x, column, row, keep = randn(32, 48), randn(32), randn(48), randn(32, 48) > 0
    distance = np.arange(5, 37)[:, None] - np.arange(48)
    want = [x * column[:, None] + row, np.where((distance >= 0) & keep, x, -np.inf), x + np.outer(column, row), distance // 3 * 10 + distance % 3]
    assert error(run(combine, (4, 32, 48), x, column, row, keep), np.stack(want)) < 1e-6


LAYOUTS = pytest.mark.parametrize("shape, warps, wide", ids=str, argvalues=[
    ((64, 32), 4, False), ((16, 64), 4, False), ((24, 80), 3, True), ((32, 32), 2, 2), ((2, 1024), 4, True)])


@LAYOUTS
def test_reductions(target, shape, warps, wide):
    def reductions(ker, out, x):
        ker.launch(warps)
        tile = ker.load(x, wide=wide)
        for axis in (0, 1):
            out[axis] = tile - tile.sum(axis) + 2 * tile.max(axis) + 4 * tile.min(axis) + 8 * tile.sum(axis, partial=True).sum(axis)

    x = np.round(randn(*shape) * 100)
    want = [x + 7 * x.sum(axis, keepdims=True) + 2 * x.max(axis, keepdims=True) + 4 * x.min(axis, keepdims=True) for axis in (0, 1)]
    assert np.array_equal(run(reductions, (2, *shape), x), np.stack(want))


@LAYOUTS
@pytest.mark.parametrize("axis, reverse", [(0, False), (0, True), (1, False), (1, True)])
def test_scans(target, shape, warps, wide, axis, reverse):
    def recurrence(ker, out, a, b):
        ker.launch(warps)
        tiles = ker.load(a, wide=wide), ker.load(b, wide=wide)
        (_, out[0]), (_, out[1]) = tk.scan(lambda x, y: (x[0] * y[0], x[1] * y[0] + y[1]), tiles, (1, 0), axis, reverse=reverse)
        out[2] = tiles[1].cumsum(axis, reverse=reverse)
        out[3] = tk.scan(lambda x, y: (x[0] + y[0],), tiles[1:], [0], axis, reverse=reverse, exclusive=True)[0][0]

    a, b, want = np.tanh(randn(*shape)), randn(*shape), np.zeros((4, *shape))
    state = total = 0
    for i in range(shape[axis])[::-1 if reverse else 1]:
        here = (slice(None),) * axis + (i,)
        want[0][here] = state = a[here] * state + b[here]
        want[2][here] = total = total + b[here]
    want[1], want[3] = np.expand_dims(state, axis), want[2] - b
    assert error(run(recurrence, want.shape, a, b), want) < 1e-6


def test_loops_and_branches_with_run_time_bounds(target):
    def some_rows(ker, out, x, counts):
        for job in ker.work(counts.shape[0]):
            total = ker.zeros(1, 16)
            for row in ker.range(counts[job].item()):
                with ker.when(row % 3 != 1):
                    total += x[row, None]
            out[job, None] = total

    x, counts = randn(10, 16), np.array([0, 1, 10, 5, -4])
    want = np.stack([sum((x[row] for row in range(count) if row % 3 != 1), np.zeros(16)) for count in counts])
    assert error(run(some_rows, want.shape, x, counts), want) < 1e-6


@pytest.mark.parametrize("stages, dtype, width", [(1, BF16, 32), (3, BF16, 32), (2, F32, 32), (2, F16, 27)], ids=str)
def test_pipelines(target, stages, dtype, width):
    def gram(ker, out, x, lengths):
        for job in ker.work(lengths.shape[0]):
            total, rows = ker.zeros(64, 64), x[:lengths[job].item(), tk.Span(0, 64)].cast(BF16)
            for _, (tile,) in ker.pipeline(tk.blocks(lengths[job].item(), 16), rows, stages=stages):
                ker.mma(tile.T, tile, into=total)
            out[job, tk.Span(0, 64), tk.Span(0, 64)] = total

    x, lengths = rounded(randn(100, width), BF16), np.array([100, 0, 17, 64, 1, 50, 33])
    assert error(run(gram, (7, width, width), tensor(x, dtype), lengths), np.stack([x[:n].T @ x[:n] for n in lengths])) < 1e-6


@pytest.mark.parametrize("costs", [None, "rising", "falling"])
@pytest.mark.parametrize("counts", [(3, 6), (9, 15), (7, 6), (23, 3), (1, 5), (2, 1), (0, 4), (4, 0)], ids=str)
def test_work_visits_every_job_once(main_target, costs, counts):
    def visit(ker, out):
        for i, j in ker.work(*counts, costs=costs):
            out[i, j].atomic_add(i * 100 + j + 1)

    assert np.array_equal(run(visit, counts, zeroed=True), np.arange(counts[0])[:, None] * 100 + np.arange(counts[1]) + 1)


@pytest.mark.parametrize("rows, last", [(7, 6), (8, 4), (11, 5), (13, 2)])
def test_a_triangles_jobs_are_balanced_and_those_of_a_row_run_together(capsys, rows, last):
    def visit(ker, out):
        for row, cost in ker.work(rows, last, costs="rising"):
            ker.print(row * 100 + cost, "job")
            out[row, cost] = 1.0

    with running_on("sim:sm_90"):
        run(visit, (rows, last))
    printed = np.array(re.findall(r"block (\d+)\): (\d+)", capsys.readouterr().out), int)
    of_blocks = [printed[printed[:, 0] == block, 1] for block in np.unique(printed[:, 0])]
    loads = [(jobs % 100 + 1).sum() for jobs in of_blocks]
    assert max(loads) <= np.mean(loads) + last
    assert {jobs[0] // 100 for jobs in of_blocks} == set(range(math.ceil(len(of_blocks) / math.ceil(last / 2))))


@pytest.mark.parametrize("size", [8, 16, 32], ids=["2^32", "2^31", "2^30"])
def test_a_count_of_jobs_whose_bound_is_near_32_bits(main_target, size):
    @tk.kernel(runtime=(0, 1))
    def copy(ker, out, x):
        down, across = tk.blocks(x.shape[0], size), tk.blocks(x.shape[1], 32)
        for job in ker.work(down.count * across.count):
            here = down[job // across.count], across[job % across.count]
            with ker.fetch(x[here]) as tile:
                out[here] = ker.load(tile)

    x = rounded(randn(70, 72), BF16)
    assert np.array_equal(array(copy(tk.Output(x.shape, BF16), tensor(x, BF16))[0]), x)


def test_atomic_adds_from_many_blocks(target):
    def total(ker, out, x):
        for job in ker.work(x.shape[0]):
            out[tk.Span(0, 64), tk.Span(0, 64)].atomic_add(x[job, tk.Span(0, 64), tk.Span(0, 64)])

    x = randn(5, 50, 44)
    assert error(run(total, (50, 44), x, zeroed=True), x.sum(0)) < 1e-6


def test_a_kernel_reads_back_what_it_stored(target):
    def twice(ker, out, x):
        for job in ker.work(2):
            out[job] = x
            ker.sync()
            turned = ker.load(out[job].T)
            ker.sync()
            out[job] += turned

    x = randn(64, 64)
    assert error(run(twice, (2, 64, 64), x), np.stack([x + x.T] * 2)) < 1e-6


def test_integers_and_bools_round_trip(target):
    def classify(ker, out, x):
        out[:] = (ker.load(x) % 7 == 3) | (ker.load(x.T).T < -90)

    x = np.arange(-128, 128).reshape(16, 16)
    assert np.array_equal(run(classify, x.shape, x, dtype=dtypes.bool), (x % 7 == 3) | (x < -90))


def test_scalars_widen_rather_than_overflow(target):
    def large(ker, out, x):
        out[0] = (x[0].item() * x[1].item() + 5) // 2**20 % 1000

    assert run(large, (1,), np.array([2**31 - 1, -2**30]), dtype=dtypes.int32) == ((2**31 - 1) * -2**30 + 5) // 2**20 % 1000


def test_choose_takes_the_first_candidate_that_fits(target):
    def largest(ker, out):
        rows = ker.choose(2**14, 2**12, 2**9, 2**7, 2**5)
        ker.shared(rows, 64)
        out[0] = rows

    assert run(largest, (1,)) == next(rows for rows in (2**14, 2**12, 2**9, 2**7, 2**5) if rows * 64 * 4 <= target.shared_bytes)


def test_shared_memory_is_reused_when_it_runs_short(simulated):
    def many_transposes(ker, out, x):
        tile = ker.load(x)
        for _ in ker.range(2):
            for _ in range(16):
                tile.assign(ker.share(tile).T + 1)
        out[:] = tile

    x = randn(64, 64)
    assert error(run(many_transposes, x.shape, x), x + 32) < 1e-6
