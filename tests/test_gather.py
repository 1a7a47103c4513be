"""Indexing memory by tiles, and atomics."""
import numpy as np
import pytest

import tinytk as tk

from .support import BF16, F32, computed, exactly, randn, rounded, running_on, tensor

# isort: split
from tinygrad import dtypes

INDICES = np.array([3, 19, 0, -1, 20, 7, 7, 2**31 - 1, -(2**31), 11, 5], np.int32)


def taken(x, indices):
    inside = (indices >= 0) & (indices < len(x))
    return np.where(inside.reshape(inside.shape + (1,) * (x.ndim - 1)), x[np.where(inside, indices, 0)], 0)


def test_rows_are_gathered_and_those_outside_are_zeros(target):
    def gathered(ker, out, x, indices):
        rows = tk.Span(0, 16)
        out[0] = x[indices[rows]]
        out[1] = x[ker.load(indices[rows]) ^ 1]
        out[2] = x[rows.indices * 2]
        out[3] = x[indices[indices[rows]].T, tk.Span(0, 64)]
        with ker.fetch(x[indices[rows]], x[+indices[rows]][tk.Span(4, 16)]) as (in_place, from_registers):
            out[4], out[5] = in_place, from_registers

    x, padded, loaded = rounded(randn(20, 64), BF16), np.r_[INDICES, [-1] * 5], np.r_[INDICES, [0] * 5]
    twice = np.where((padded >= 0) & (padded < 11), taken(INDICES, padded), -1)
    want = [taken(x, i) for i in (padded, loaded ^ 1, np.arange(16) * 2, twice, padded, np.r_[loaded[4:], [-1] * 4])]
    assert np.array_equal(computed(gathered, ((6, 16, 64), F32), tensor(x, BF16), INDICES, compiles=True), want)


def test_index_tiles_broadcast_as_numpys_do(target):
    def picked(ker, grid, pairs, columns, lookup, one, x, i, j, codes):
        grid[:], pairs[:], columns[:], lookup[:], one[:] = x[i, j.T], x[i, j], x[:, j], x[0][codes], x[i[1]]

    x, i, j = randn(9, 12).astype(np.float32), np.array([8, 0, 3, 3], np.uint8), np.array([11, 2, 0, 5], np.int64)
    codes = np.random.default_rng(0).integers(0, 12, (16, 16), np.uint64)
    want = [x[i[:, None], j], x[i, j], x[:, j], x[0][codes], x[i[1]]]
    got = computed(picked, [(each.shape, F32) for each in want], x, i, j, codes)
    assert all(map(np.array_equal, got, want))


def test_a_pipeline_gathers_pages(target):
    def paged(ker, out, pages, table):
        for sequence in ker.work(table.shape[0]):
            def keys(span):
                return pages[table[sequence, span.indices // 8], span.indices % 8]
            for span, (tile,) in ker.pipeline(tk.blocks(out.shape[1], 32), keys):
                out[sequence, span] = tile

    pages, table = rounded(randn(30, 8, 32), BF16), np.random.default_rng(0).permutation(36).reshape(4, 9).astype(np.int32)
    assert np.array_equal(computed(paged, ((4, 72, 32), F32), tensor(pages, BF16), table), taken(pages, table).reshape(4, 72, 32))


def test_rows_move_at_full_width():
    @tk.kernel
    def rows(ker, out, x, indices):
        with ker.fetch(x[indices]) as tile:
            out[indices] = ker.load(tile, wide=True) + ker.load(x[indices], wide=True)

    for run in "sim:sm_90", "sim:sm_80":
        with running_on(run):
            source = rows.source(tk.Output((99, 64), BF16), tensor(randn(99, 64), BF16), exactly(np.arange(32, dtype=np.int32)))
        assert "cp.async.cg" in source and "(*(u32x4*)(x_" in source and "(*(u32x4*)(out_" in source and "(u16*)" not in source


def test_a_scatter_stores_nothing_outside(target):
    def scattered(ker, out, sums, x, distinct, indices):
        rows = tk.Span(0, 16)
        out[distinct[rows]] = x
        sums[indices[rows]].atomic_add(x)

    x, distinct = randn(16, 32).round(), np.where(np.arange(11) == 6, 1, INDICES).astype(np.int32)
    want, sums = np.full((2, 20, 32), 7.0)
    for row, (place, shared) in enumerate(zip(distinct, INDICES, strict=True)):
        if 0 <= place < 20:
            want[place], sums[shared] = x[row], sums[shared] + x[row]
    assert np.array_equal(computed(scattered, [np.full((20, 32), 7, np.float32)] * 2, x, distinct, INDICES), [want, sums])


@pytest.mark.parametrize("kind", [np.float32, np.int32, np.uint32, np.int64, np.uint64])
def test_atomics(target, kind):
    def combined(ker, out, x):
        for job in ker.work(x.shape[0]):
            tile = ker.load(x[job])
            out[0].atomic_add(tile), out[1].atomic_max(tile), out[2].atomic_min(tile)

    x = (randn(4, 16, 16) * 40).astype(np.int64) * (2**50 if np.dtype(kind).itemsize == 8 else 1)
    x = x.astype(kind)
    got = computed(combined, np.stack([x[0]] * 3), x[1:], compiles=kind in (np.float32, np.int64))
    assert np.array_equal(got, [x.sum(0, kind), x.max(0), x.min(0)])


def test_atomic_max_ignores_nan_as_maximum_does(main_target):
    def largest(ker, out, x):
        out.atomic_max(x)

    before, x = np.array([-np.inf, -1, 2, -3], np.float32), np.array([-5, np.nan, -np.nan, -0.0], np.float32)
    assert computed(largest, before, x).tolist() == [-5, -1, 2, 0]


def test_a_histogram(target):
    def histogram(ker, counts, values):
        for span in ker.work(tk.blocks(values.shape[0], 64)):
            counts[values[span]].atomic_add(1)

    values = np.random.default_rng(0).integers(0, 10, 200, np.int16)
    assert np.array_equal(computed(histogram, ((10,), dtypes.int32, True), values), np.bincount(values))


@pytest.mark.parametrize("rows", [4, 16])
def test_a_stream_joins_a_list_of_windows(target, rows):
    def joined(ker, out, pages, table):
        def pair(step):
            return [pages[table[2 * step + i].item()] for i in range(2)]

        for step, (tile, turned) in ker.pipeline(3, pair, lambda step: [page.T[:rows] for page in pair(step)]):
            out[0, step] = tile
            out[1, step, :, :rows] = turned
        for step, (tile,) in ker.pipeline(3, pair):
            out[2, step] = tile

    pages = rounded(randn(20, rows, 64), BF16)
    got = computed(joined, ((3, 3, 2 * rows, 64), F32), tensor(pages, BF16), INDICES)
    want = taken(pages, INDICES[:6])
    np.testing.assert_array_equal(got[::2], [want.reshape(3, -1, 64)] * 2)
    np.testing.assert_array_equal(got[1, ..., :rows], want.swapaxes(1, 2)[:, :rows].reshape(3, -1, rows))


def test_joined_windows_have_one_shape(cpu):
    def uneven(ker, out, x):
        for _, (tile,) in ker.pipeline(1, lambda _: [x[:8], x[8:]]):
            out[:] = tile

    with pytest.raises(tk.KernelError, match="must have one shape and dtype"):
        computed(uneven, ((24, 16), F32), randn(24, 16))


def test_scalars_look_values_up_in_a_table(target):
    def decoded(ker, out, codes, values):
        table = ker.table(ker.load(values) * 2)
        out[:] = tk.apply(lambda code: table[code, 0].item(), codes)

    codes, values = np.random.default_rng(0).integers(-1, 18, (32, 16)), np.arange(16.0) - 5
    (out,) = computed(decoded, [(codes.shape, dtypes.float32)], tensor(codes, dtypes.int32), tensor(values), compiles=True)
    assert np.array_equal(out, np.append(values * 2, [0, 0])[codes])
