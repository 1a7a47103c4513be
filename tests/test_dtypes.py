"""Integers of every width, fp8, bitcasts and the element-wise functions, against numpy and tinygrad."""
import math
import operator

import numpy as np
import pytest

import tinytk as tk

from .support import BF16, F16, F32, computed, exactly, randn

# isort: split
from tinygrad import dtypes
from tinygrad.dtype import float_to_fp8, fp8_to_float
from tinygrad.uop.ops import GroupOp

INTEGERS = {np.int8: dtypes.int8, np.uint8: dtypes.uint8, np.int16: dtypes.int16, np.uint16: dtypes.uint16, np.int32: dtypes.int32,
            np.uint32: dtypes.uint32, np.int64: dtypes.int64, np.uint64: dtypes.uint64}
FP8 = [dtypes.fp8e4m3, dtypes.fp8e5m2]


def integers(kind, shape, seed=0):
    """A third from the whole range, a third small, and a third at the edges."""
    random, limits = np.random.default_rng(seed), np.iinfo(kind)
    edges = np.array([limits.min, limits.min + 1, limits.max, 0, 1, -1 if limits.min else 2], kind)
    choices = random.integers(limits.min, limits.max, shape, kind, endpoint=True), random.integers(max(limits.min, -9), 70, shape, kind), random.choice(edges, shape)
    return np.choose(random.integers(0, 3, shape), choices)


def integer_results(functions, a, b):
    ops = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, operator.and_, operator.or_, operator.xor, operator.lshift,
           operator.rshift, operator.lt, operator.ge, operator.eq, operator.ne, functions.maximum, functions.minimum, functions.fmod]
    return [*(op(a, b) for op in ops), -a, ~a, abs(a), a // 7, a % 7, a >> 3, a << 3, 5 - a, a**2, functions.where(a < 3, b, 9)]


@pytest.mark.parametrize("kind", INTEGERS)
def test_integer_arithmetic_is_numpys(main_target, kind):
    def arithmetic(ker, out, a, b):
        for index, result in enumerate(integer_results(tk, ker.load(a), ker.load(b))):
            assert result.dtype in (a.dtype, dtypes.bool)
            out[index] = result

    a, b = integers(kind, (16, 32)), integers(kind, (16, 32), seed=1)
    with np.errstate(all="ignore"):
        want = np.array([x.astype(kind) for x in integer_results(np, a, b)])
    got = computed(arithmetic, (want.shape, INTEGERS[kind]), a, b)
    assert [index for index in range(len(want)) if not np.array_equal(got[index], want[index])] == []


@pytest.mark.parametrize("kind", [np.int8, np.uint16, np.int64, np.uint64])
def test_integers_load_move_reduce_and_store(target, kind):
    def moved(ker, out, sums, x):
        for rows, (tile,) in ker.pipeline(tk.blocks(x.shape[0], 16), lambda rows: x[rows, tk.Span(0, 64)]):
            held = ker.load(tile, wide=True)
            out[rows, tk.Span(0, 64)] = ker.load(ker.share(held.T).T) ^ 1
            sums[rows, 0], sums[rows, 1], sums[rows, 2] = held.sum(1), held.max(1), held.cumsum(1)[:, 20]

    x, wide = integers(kind, (40, 48)), np.uint64 if kind == np.uint64 else np.int64
    out, sums = computed(moved, [(x.shape, INTEGERS[kind]), ((40, 3), INTEGERS[wide])], x, compiles=kind in (np.int8, np.uint64))
    assert np.array_equal(out, x ^ kind(1))
    assert np.array_equal(sums.T, [x.sum(1, wide), x.max(1, initial=0), x[:, :21].sum(1, wide)])


def test_mixed_integers_promote_and_an_index_takes_the_tiles_dtype(cpu):
    def mixed(ker, out, small, signed, unsigned, big, stop):
        results = [small + signed, small + small.cast(dtypes.int8), signed + unsigned, tk.apply(lambda a, b: (a + 1) * b, signed, small)]
        assert [x.dtype for x in results] == [dtypes.int32, dtypes.int16, dtypes.int64, dtypes.int32]
        for i in ker.range(300, stop):
            assert (small + i).dtype == dtypes.uint8
            for index, result in enumerate([*results, small + i, small < i, big > -i, big < signed, tk.Span(2**40, 1).indices + i]):
                out[index] = result

    given = [np.array([x], kind) for x, kind in ((200, np.uint8), (-7, np.int32), (2**32 - 1, np.uint32), (2**63 + 1, np.uint64))]
    assert computed(mixed, ((9, 1), dtypes.int64), *given, 301).ravel().tolist() == [193, 144, 2**32 - 8, -1200, 244, 1, 1, 0, 2**40 + 300]


@pytest.mark.parametrize("dtype", FP8, ids=str)
def test_fp8_converts_as_tinygrad_does(target, dtype):
    def convert(ker, widened, stored, held, bits, x):
        widened[:] = bits
        stored[:], held[:] = x, ker.load(x).cast(dtype).bitcast(dtypes.uint8)

    codes = np.arange(256, dtype=np.uint8).reshape(16, 16)
    values = np.array([fp8_to_float(int(code), dtype) for code in codes.ravel()], np.float32)
    finite = np.unique(values[np.isfinite(values)])
    ties = (finite[1:] + finite[:-1]) / 2
    x = np.resize(np.concatenate([[np.inf, -np.inf, np.nan, 1e9, -1e9, 1e-30], finite, ties, np.nextafter(ties, 0), ties * 1.001]), (32, 32)).astype(np.float32)
    widened, stored, held = tk.kernel(convert)(
        tk.Output((16, 16), F32), tk.Output(x.shape, dtype), tk.Output(x.shape, dtypes.uint8), exactly(codes).bitcast(dtype).contiguous(), exactly(x))
    want = values[[float_to_fp8(float(value), dtype) for value in x.ravel()]]
    assert np.array_equal(widened.numpy().ravel(), values, equal_nan=True)
    for got in np.frombuffer(stored._buffer().as_memoryview(), np.uint8), held.numpy().ravel():
        assert np.array_equal(values[got], want, equal_nan=True)


def test_bitcasts_and_casts(target):
    def casts(ker, out, x):
        tile = ker.load(x)
        bits = tile.bitcast(dtypes.int32)
        out[0], out[1], out[2] = bits, tile.cast(F16).bitcast(dtypes.int16), (bits >> 16).cast(dtypes.uint16).bitcast(BF16).cast(F32).bitcast(dtypes.int32)
        out[3], out[4], out[5] = (tile * 100).cast(dtypes.int8), bits.cast(dtypes.uint8), x[0, 0].item().bitcast(dtypes.uint32) >> 8

    x = randn(16, 16).astype(np.float32)
    bits = x.view(np.int32)
    want = [bits, x.astype(np.float16).view(np.int16), bits >> 16 << 16, (x * 100).astype(np.int32).astype(np.int8), bits & 255,
            np.full(x.shape, x.view(np.uint32)[0, 0] >> 8)]
    assert np.array_equal(computed(casts, ((6, 16, 16), dtypes.int32), x, compiles=True), want)


def test_functions_of_floats(target):
    def functions(ker, out, angles, x):
        out[0], out[1], out[2], out[3], out[4] = tk.sin(angles), tk.cos(angles), tk.erf(x), tk.rsqrt(tk.abs(x)), tk.trunc(x)
        out[5], out[6], out[7] = abs(x) ** 0.3, x ** tk.floor(x), 0.999 ** (x * 100)

    angles = (randn(16, 32) * np.logspace(-20, 36, 32)).astype(np.float32)
    angles[0, :6], x = [0, np.inf, np.nan, np.pi, np.pi / 4, -np.pi / 2], (randn(16, 32) * np.logspace(-6, 0.5, 32)).astype(np.float32)
    got, a, y = computed(functions, ((8, 16, 32), F32), angles, x, compiles=True), angles.astype(np.float64), x.astype(np.float64)
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(got[:2], [np.sin(a), np.cos(a)], rtol=5e-7, atol=1e-11)
    want = [np.vectorize(math.erf)(y), abs(y) ** -0.5, np.trunc(y), abs(y) ** 0.3, y ** np.floor(y), float(np.float32(0.999)) ** (y * 100)]
    np.testing.assert_allclose(got[2:], want, rtol=4e-6)


def test_powers_at_their_special_values(main_target):
    def powers(ker, out, whole, a, b, i, j):
        out[:], whole[:] = a ** b.T, i ** j.T

    x = np.array([0, -0.0, 1, -1, 2, -2, 0.5, -0.5, 3, -3, np.inf, -np.inf, np.nan], np.float32)
    i, j = np.array([-3, -1, 0, 1, 2, 5], np.int32), np.array([0, 1, 2, 3, 13], np.int32)
    out, whole = computed(powers, [((13, 13), F32), ((6, 5), dtypes.int32)], x, x, i, j)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(out, x[:, None] ** x, rtol=2e-6)
    assert np.array_equal(whole, i[:, None] ** j)


def test_threefry_draws_tinygrads_bits(target):
    def draw(ker, out, counter, key):
        out[:] = tk.threefry(counter, key)

    counter, key = integers(np.uint64, (4, 8)), integers(np.uint64, (4, 8), seed=1)
    assert np.array_equal(computed(draw, ((4, 8), dtypes.uint64), counter, key), exactly(counter).threefry(exactly(key)).numpy())


def test_no_elementwise_uop_of_tinygrads_is_missing():
    """The tests above cover these. A release of tinygrad that adds one fails here."""
    covered = """ADD AND BITCAST CAST CDIV CMOD CMPEQ CMPLT CMPNE EXP2 FDIV FLOORDIV FLOORMOD LOG2 MAX MUL MULACC NEG OR POW RECIPROCAL SHL SHR SIN SQRT
    SUB THREEFRY TRUNC WHERE XOR"""
    assert {op.name for op in GroupOp.Elementwise} == set(covered.split())


def test_what_wraps_and_what_promotes(main_target):
    def edges(ker, out, small, whole):
        tile = ker.load(whole)
        assert tk.concatenate([tile, tile.cast(dtypes.fp8e4m3)]).dtype == F32
        out[0], out[1], out[2] = small ** small.cast(dtypes.uint8), tile * 2654435761, tile & 0xFFFFFFFF
        out[3] = tk.where(~tk.reduce(lambda a, b: a & b, tile > 0, True, 0), 5, 6)

    small, whole = np.array([191, 3], np.uint8), np.array([-7, 100_000], np.int32)
    want = [small**small, whole * np.uint32(2654435761).view(np.int32), whole, [5, 5]]
    assert np.array_equal(computed(edges, ((4, 2), dtypes.int32), small, whole), want)


def test_round_sends_ties_to_even(target):
    x = np.array([0.5, 1.5, 2.5, -0.5, -3.5, 0.49999997, -7.6, 2**23 - 0.5, 2**24 + 2, np.inf], np.float32)
    assert np.array_equal(computed(lambda ker, out, x: out.store(tk.round(x * 1.0)), ((10,), F32), x), x.round())
