"""Slicing and joining register tiles, and choosing among their elements."""
import math

import numpy as np
import pytest

import tinytk as tk

from .support import BF16, F32, computed, randn, rounded, running_on, tensor

# isort: split
from tinygrad import dtypes

KEYS = [np.s_[:, :32], np.s_[:, 32:], np.s_[:, 1::2], np.s_[16:48], np.s_[::-1, 5:40:3], np.s_[3:4, -8:], np.s_[..., 16:32], np.s_[64:, ::4]]


@pytest.mark.parametrize("wide, dtype", [(False, BF16), (True, F32)], ids=str)
def test_slices_are_numpys(target, wide, dtype):
    def sliced(ker, *tensors):
        *parts, changed, x = tensors
        tile = ker.load(x, wide=wide)
        for part, key in zip(parts, KEYS, strict=True):
            part[:] = tile[key]
            tile[key] *= -2
        changed[:] = tile

    x = rounded(randn(128, 64), dtype)
    *parts, changed = computed(sliced, [*((x[key].shape, dtype) for key in KEYS), (x.shape, dtype)], tensor(x, dtype), compiles=not wide)
    for part, key in zip(parts, KEYS, strict=True):
        assert np.array_equal(part, x[key]), key
        x[key] *= -2
    assert np.array_equal(changed, x)


def test_run_time_positions(target):
    def rows(ker, out, x, at):
        tile, mask = ker.load(x), ker.load(x) > 0
        out[0], out[1], out[2], out[3] = tile[at], tile[-1], tile[:1, tk.Span(at, 16)], mask[at + 100]
        out[4] = tile[at, at].item() + mask[at]
        tile[at], tile[:, tk.Span(at + 8, 8)] = 9, 8
        out[5] = tile[5] + tile[4]

    x = randn(16, 16).round(1).astype(np.float32)
    want = [x[5], x[15], np.r_[x[0, 5:], [0] * 5], x[0] * 0, x[5, 5] + (x[5] > 0).astype(np.float32), np.r_[x[4, :13] + 9, [16] * 3]]
    assert np.array_equal(computed(rows, ((6, 1, 16), F32), x, 5)[:, 0], want)


def test_halves_and_pairs_stay_in_their_threads():
    @tk.kernel
    def turned(ker, out, x):
        tile = ker.load(x)
        tile[:, ::2], tile[:, 1::2] = -tile[:, 1::2], tile[:, ::2]
        out[:] = tk.concatenate([tile[:, 64:], tile[:, :64]], 1)

    for run in "sim:sm_80", "sim:gfx942":
        with running_on(run):
            assert "shared" not in turned.source(tk.Output((64, 128), BF16), tensor(randn(64, 128), BF16)).split("tk_turned")[1]


def test_concatenate(target):
    def joined(ker, across, down, uneven, x, y):
        for _ in ker.work(1):
            a, b = ker.load(x), ker.load(y, wide=True)
            across[:], down[:] = tk.concatenate([a, b, a * 2], axis=-1), tk.concatenate([x, a])
            uneven[:] = tk.concatenate([a[:, 0], b[:, :5], tk.Span(0, 32).indices], 1)

    x, y = rounded(randn(32, 64), BF16), rounded(randn(32, 64), BF16)
    want = [np.hstack([x, y, x * 2]), np.vstack([x, x]), np.c_[x[:, 0], y[:, :5], np.arange(32)]]
    assert all(map(np.array_equal, computed(joined, [(each.shape, BF16) for each in want], tensor(x, BF16), tensor(y, BF16)), want))


def test_argmax_and_reductions_of_the_authors_own(target):
    def chosen(ker, along, down, x):
        tile, columns = ker.load(x), tk.Span(0, 48).indices.T
        along[0], along[1], down[0], down[1] = tile.argmax(1), x.argmin(-1), tile.argmax(0).T, tile.cast(dtypes.int8).argmin(0).T
        along[2] = tk.reduce(lambda a, b: a ^ b, tile.cast(dtypes.uint8), 0, axis=1)
        _, along[3] = tk.reduce(lambda a, b: (tk.maximum(a[0], b[0]), tk.where(b[0] >= a[0], b[1], a[1])), [tile, columns + tile.cast(dtypes.int32) * 0], [-math.inf, 0], 1)

    x = (randn(32, 48) * 2).round()
    along, down = computed(chosen, [((4, 32), dtypes.int32), ((2, 48), dtypes.int32)], x)
    assert np.array_equal(along, [x.argmax(1), x.argmin(1), np.bitwise_xor.reduce(x.astype(np.int8).view(np.uint8), 1), 47 - x[:, ::-1].argmax(1)])
    assert np.array_equal(down, [x.argmax(0), x.argmin(0)])


@pytest.mark.parametrize("kind", [np.float32, np.int16])
def test_topk_is_a_stable_sort(target, kind):
    def largest(ker, values, columns, x):
        values[:], columns[:] = tk.topk(ker.load(x, wide=True), 5)

    x = (randn(4, 128) * 2).round()
    x[1, 3:], x[2] = (np.nan, -np.inf) if kind == np.float32 else (-(2**15),) * 2
    keys = np.where(np.isnan(x), -np.inf, x)
    values, columns = computed(largest, [((4, 5), F32), ((4, 5), dtypes.int32)], x.astype(kind))
    assert np.array_equal(columns, np.argsort(-keys, 1, kind="stable")[:, :5]) and np.array_equal(values, np.take_along_axis(keys, columns, 1))


def test_tiles_of_indices_gather_from_registers(target):
    def gathered(ker, along, rows, cols, x, i):
        tile, index = ker.load(x), ker.load(i)
        along[:], rows[:], cols[:] = tile[tk.Span(0, 16).indices, index], tile[index[0]], tile[::2, index[0] + 30]

    x, i = rounded(randn(16, 32), BF16), np.random.default_rng(0).integers(0, 16, (16, 8), np.uint8)
    want = [np.take_along_axis(x, i, 1), x[i[0]], np.pad(x, ((0, 0), (0, 16)))[::2, i[0] + 30]]
    assert all(map(np.array_equal, computed(gathered, [(each.shape, F32) for each in want], tensor(x, BF16), i), want))


@pytest.mark.parametrize("wide", [False, 4])
def test_apply_rows_gives_a_function_whole_rows(target, wide):
    def unpacked(ker, out, words, scales):
        def row(own, factors, number):
            return [(word >> shift & 255).cast(F32) * factor + number[0] for word, factor in zip(own, factors, strict=True) for shift in (0, 8, 16, 24)]
        out[:] = tk.apply_rows(row, ker.load(words, wide=wide), scales.T, tk.Span(0, 48).indices)

    values, scales = np.random.default_rng(0).integers(256, size=(48, 16), dtype=np.uint8), np.array([1, 2, 4, 8], np.float32)
    (out,) = computed(unpacked, [((48, 16), F32)], tensor(values.view(np.uint32), dtypes.uint32), tensor(scales), compiles=True)
    assert np.array_equal(out, values * scales.repeat(4) + np.arange(48)[:, None])


@pytest.mark.parametrize("body, words", [
    (lambda x: tk.apply_rows(lambda a, b: a, x, x[:2]), "one height"),
    (lambda x: tk.apply_rows(lambda a: a[0], x), "must return a list"),
    (lambda x: tk.apply_rows(lambda a: [a[0], a[1] > 0], x), "one dtype"),
    (lambda x: tk.apply_rows(lambda a: a, 1.0), "one or more tiles"),
])
def test_apply_rows_refuses_what_makes_no_tile(cpu, body, words):
    with pytest.raises(tk.KernelError, match=words):
        computed(lambda ker, out, x: out.store(body(x)), [((4, 4), F32)], tensor(randn(4, 4)))
