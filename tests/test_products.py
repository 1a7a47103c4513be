"""Products of tf32, fp8 and int8 give one result, whether a target has the instruction or converts."""
import numpy as np
import pytest

import tinytk as tk

from .support import F32, GPU, RUNS, computed, exactly, randn, running_on

# isort: split
from tinygrad import dtypes
from tinygrad.dtype import fp8_to_float

E4M3, E5M2 = dtypes.fp8e4m3, dtypes.fp8e5m2
KINDS = [(F32, F32), (dtypes.int8, dtypes.int8), (E4M3, E4M3), (E5M2, E4M3)]
MORE_RUNS = ["sim:sm_89", "sim:gfx950", *["gpu:sm_89"] * ("gpu:sm_80" in GPU)]


def operand(shape, dtype, seed):
    """A tensor, and the values that a product takes from it."""
    random = np.random.default_rng(seed)
    if dtype == F32:
        x = randn(*shape, seed=seed).astype(np.float32)
        return exactly(x), (x.view(np.uint32) >> 13 << 13).view(np.float32) if tk.target_for(None).is_gpu else x
    if dtype == dtypes.int8:
        return exactly(x := random.integers(-128, 128, shape, np.int8)), x
    values = np.array([fp8_to_float(code, dtype) for code in range(256)])
    codes = random.choice(np.flatnonzero((abs(values) >= 0.5) & (abs(values) <= 4)), shape).astype(np.uint8)  # so that every sum is exact
    return exactly(codes).bitcast(dtype).contiguous(), values[codes]


@pytest.mark.parametrize("kinds", KINDS, ids=lambda kinds: "-".join(kind.name for kind in kinds))
@pytest.mark.parametrize("run", [*RUNS, *MORE_RUNS])
def test_every_operand_dtype(run, kinds):
    def products(ker, out, a, b, turned):
        total = ker.zeros(64, 32, out.dtype)
        for _, (left, right, other) in ker.pipeline(tk.blocks(a.shape[1], 32), lambda k: (a[:, k], b[:, k].T, turned[k]), stages=1):
            ker.mma(left, right, into=total)
            total += ker.load(left) @ other
        out[0] = total
        out[1, :16] = ker.load(a[:16, :32]) @ ker.load(b[:, :32]).T

    with running_on(run):
        (a, x), (b, y), (turned, z) = operand((64, 80), kinds[0], 0), operand((32, 80), kinds[1], 1), operand((80, 32), kinds[1], 2)
        got = computed(products, ((2, 64, 32), dtypes.int32 if kinds[0] == dtypes.int8 else F32), a, b, turned, compiles=True)
    x, y, z = (each.astype(np.float64) for each in (x, y, z))
    want = np.vstack([x @ (y.T + z), x[:16, :32] @ y[:, :32].T])
    has_14_bit_sums = run == "gpu" and "gpu:sm_80" in GPU and kinds[0] in (E4M3, E5M2)  # Hopper's, within each of the six products
    limit = 6 * 2**-13 * abs(want).max() if has_14_bit_sums else 3e-5 * (kinds[0] == F32)
    np.testing.assert_allclose(np.vstack([got[0], got[1, :16]]), want, atol=limit, rtol=0)


@pytest.mark.parametrize("name, kind, instruction", [
    ("sm_90", F32, "wgmma.mma_async.sync.aligned.m64n64k8.f32.tf32"), ("sm_90", E4M3, "m64n64k32.f32.e4m3"), ("sm_90", dtypes.int8, "m64n64k32.s32.s8"),
    ("sm_80", F32, "m16n8k8.row.col.f32.tf32"), ("sm_80", dtypes.int8, "m16n8k32.row.col.s32.s8"), ("sm_89", E5M2, "m16n8k32.row.col.f32.e5m2"),
    ("gfx942", F32, "xf32"), ("gfx942", dtypes.int8, "16x16x32_i8"), ("gfx950", E4M3, "fp8_fp8"), ("gfx1100", dtypes.int8, "iu8"), ("gfx1201", E5M2, "bf8_bf8"),
], ids=str)
def test_the_hardwares_own_instruction_is_used(name, kind, instruction):
    @tk.kernel
    def square(ker, out, x):
        with ker.fetch(x) as tile:
            out[:] = tile @ tile.T

    with running_on(f"sim:{name}"):
        assert instruction in square.source(tk.Output((64, 64), F32), operand((64, 64), kind, 0)[0])


def test_tf32_keeps_float32s_range_and_its_infinities(target):
    def product(ker, out, a, b):
        out[:] = ker.load(a) @ ker.load(b)

    a, b = np.diag([2.0**100, 2.0**-100, np.inf, *[1] * 13]), np.full((16, 16), 1.5)
    assert np.array_equal(computed(product, ((16, 16), F32), a, b), np.diag(a)[:, None] * b)


def test_a_long_fp8_sum_keeps_float32s_precision(target):
    def long_sum(ker, out, x):
        total = ker.full(64, 64, 2.0**20)
        with ker.fetch(x) as tile:
            ker.mma(tile, tile.T, into=total)
        out[:] = total

    halves = exactly(np.full((64, 32), 0x30, np.uint8)).bitcast(E4M3).contiguous()  # 0.5
    assert (computed(long_sum, ((64, 64), F32), halves) == 2**20 + 8).all()
