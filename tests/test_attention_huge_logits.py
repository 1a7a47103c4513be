"""Logits so large that float32 cannot hold a peak and the logarithm of a sum in one number."""
import numpy as np
import pytest

from tinytk.kernels import flash_attention
from tinytk.kernels.attention import reference

from .support import BF16, F32, array, check_op, randn, tensor
from .test_attention import qkv

HUGE = 1.5 * 2**17  # exact in bfloat16, and its square in float32


def check_huge(inputs, huge_rows, **options):
    """Row i's products are all huge_rows[i] * HUGE ** 2; where that is 0, they are ordinary. The first column does this, and
    gets no gradient, since there dq is a sum of huge terms that cancel."""
    first = np.arange(inputs["q"].shape[-1]) == 0
    huge_rows = np.asarray(huge_rows, float)[..., None]
    kept = {"q": 1.0 * (~first & (huge_rows == 0)), "k": 1.0 * ~first}
    added = {"q": first * huge_rows * HUGE, "k": first * HUGE}

    def enlarged(given, convert):
        return given | {name: given[name] * convert(kept[name]) + convert(added[name]) for name in "qk"}

    check_op(lambda **given: flash_attention(**enlarged(given, lambda x: tensor(x, BF16))),
             lambda xp, **given: reference.flash_attention(xp, **enlarged(given, np.asarray)), inputs, **options)


def mixed(rows):
    return np.resize([1, 0, -1], rows)


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_equal_logits_share_their_weight_evenly(main_target, dtype):
    for size in 1e1, 1e3, 1e4, 1e5, -1e5:
        q, k, v = (tensor(x, dtype) for x in (np.full((1, 1, 40, 16), size), np.full((1, 1, 40, 16), abs(size)), randn(1, 1, 40, 16)))
        o = flash_attention(q, k, v)
        (dv,) = o.gradient(v, gradient=tensor(np.ones(o.shape), dtype))
        np.testing.assert_allclose(array(dv), 1, rtol=1e-2)
        np.testing.assert_allclose(array(o) - array(v).mean(2), 0, atol=1e-2)


def test_huge_rows_among_ordinary_ones(target):
    check_huge(qkv(1, 2, 70, 32, key_heads=1, keys=150), [np.zeros(70), mixed(70)], is_causal=True, q_offset=80)


@pytest.mark.parametrize("options", [
    {"deterministic": True, "return_lse": True},
    {"softcap": 1e6},
    {"scale": -0.3},
    {"cu_seqlens": [0, 1, 22, 22, 38]},
], ids=str)
def test_with_each_option(main_target, options):
    check_huge(qkv(1, 1, 40, 32), mixed(40) * (np.arange(40) > 25), **options)


def test_with_a_bias(main_target):
    bias = np.where(randn(1, 1, 40, 40) > 1, -np.inf, 0.0)  # any other would be rounded away
    check_huge(qkv(1, 1, 40, 32) | {"attn_mask": bias}, mixed(40))


def test_a_sink_may_weigh_nothing_all_or_as_much_as_a_huge_logit(main_target):
    sinks = np.array([0.5, HUGE**2 / 4, -np.inf])
    check_huge(qkv(1, 3, 20, 16) | {"sinks": sinks}, mixed(20), dtypes_of={"sinks": F32})


def test_decoding(main_target):
    inputs = qkv(1, 3, 1, 32, key_heads=1, keys=1100) | {"sinks": np.array([0.5, 0.5, -np.inf])}
    check_huge(inputs, mixed(3)[:, None], return_lse=True)


def test_one_huge_row_late_in_a_long_sequence(native):
    inputs = qkv(1, 1, 2100, 16, keys=8)
    q, k, v = inputs.values()
    q[..., 0], k[..., 0] = 0, HUGE
    q[..., -1, :] = np.eye(16)[0] * HUGE
    last_row = np.zeros(q.shape)
    last_row[..., -1, :] = 1
    q, k, v = (tensor(x, BF16) for x in (q, k, v))
    (dv,) = flash_attention(q, k, v).gradient(v, gradient=tensor(last_row, BF16))
    np.testing.assert_allclose(array(dv), 1 / 8, rtol=1e-2)
