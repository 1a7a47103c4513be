import numpy as np
import pytest

from tinytk.kernels import flash_attention
from tinytk.kernels.attention import forward, passes, reference, tiles
from tinytk.targets.choose import named

from .support import BF16, F16, F32, array, check_op, error, randn, tensor

# isort: split
from tinygrad import Tensor, TinyJit


def qkv(batch, heads, length, dim, key_heads=None, keys=None, value_dim=None):
    keys = length if keys is None else keys
    return {"q": randn(batch, heads, length, dim), "k": randn(batch, key_heads or heads, keys, dim),
            "v": randn(batch, key_heads or heads, keys, value_dim or dim)}


def check(inputs, dtype=BF16, **options):
    return check_op(flash_attention, reference.flash_attention, inputs, dtype, **options)


@pytest.mark.parametrize("shape, dtype, options", [
    pytest.param((1, 1, 256, 128), BF16, {}, id="whole tiles"),
    pytest.param((1, 4, 197, 64, 2), F16, {"is_causal": True}, id="causal, grouped, ragged"),
    pytest.param((2, 1, 50, 20, 1, 133, 7), F32, {"scale": 0.3}, id="cross, odd dims"),
    pytest.param((1, 1, 70, 256), BF16, {"is_causal": True}, id="dim 256"),
])
def test_on_every_target(target, shape, dtype, options):
    check(qkv(*shape), dtype, **options)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("tile", tiles._STEP_COSTS, ids=lambda tile: str(tile.rows))
def test_long_narrow_heads_tiles(main_target, monkeypatch, tile, is_causal):
    monkeypatch.setattr(forward, "narrow_tiles", lambda *_, **__: tile)
    monkeypatch.setattr(passes, "has_short_sweeps", lambda *_, **__: False)
    check(qkv(1, 2, 530, 64, key_heads=1, keys=330), is_causal=is_causal)


def test_bias_on_every_target(target):
    check(qkv(2, 1, 40, 64, keys=70) | {"attn_mask": randn(1, 1, 40, 70)})


@pytest.mark.parametrize("shape, options", [
    pytest.param((1, 1, 1, 1), {}, id="one of everything"),
    pytest.param((1, 1, 50, 80, 1, 140), {"is_causal": True}, id="causal, fewer queries"),
    pytest.param((1, 1, 150, 32, 1, 40), {"is_causal": True}, id="causal, fewer keys"),
    pytest.param((1, 1, 140, 192, 1, 140, 128), {}, id="value dim"),
    pytest.param((1, 1, 70, 32), {"scale": -0.5, "is_causal": True}, id="negative scale"),
    pytest.param((1, 1, 70, 32), {"scale": 0, "is_causal": True}, id="zero scale"),
    pytest.param((2, 3, 512, 32), {"is_causal": True}, id="several jobs a block"),
])
def test_shapes_and_scales(main_target, shape, options):
    check(qkv(*shape), **options)


@pytest.mark.parametrize("kinds", [{"q": F32, "k": F16, "v": F16}, {"q": BF16, "k": F16, "v": F32}], ids=str)
def test_mixed_dtypes(main_target, kinds):
    check(qkv(1, 2, 70, 32), dtypes_of=kinds)


def test_backward_weights_sum_to_one_when_float16_meets_float32(main_target):
    inputs = qkv(1, 1, 32, 64)
    q, k, v = tensor(inputs["q"] * 20), tensor(inputs["k"] * 20, F16), tensor(inputs["v"], F16)
    (dv,) = flash_attention(q, k, v).sum().gradient(v)
    np.testing.assert_allclose(array(dv).sum(2), 32, rtol=5e-3)


def test_tiny_float32_gradients_survive_a_float16_cache(main_target):
    q, k, v = (tensor(x, dtype) for x, dtype in zip(qkv(1, 1, 70, 32).values(), (F32, F16, F16), strict=True))
    weights = randn(1, 1, 70, 32)
    usual, tiny = (array(flash_attention(q, k, v).gradient(q, gradient=tensor(weights * size))[0]) for size in (1, 2**-30))
    assert error(tiny * 2**30, usual) < 1e-5


def test_a_row_that_sees_no_key_gives_zeros(main_target):
    mask = randn(2, 1, 70, 150) > 0
    mask[:, :, 3] = False
    (o,), grads = check(qkv(2, 2, 70, 64, keys=150) | {"attn_mask": mask})
    assert not array(o)[:, :, 3].any() and not array(grads["q"])[:, :, 3].any()


def test_a_padding_mask_combines_with_causality(main_target):
    check(qkv(2, 1, 150, 32) | {"attn_mask": np.arange(150) < np.array([150, 61]).reshape(2, 1, 1, 1)}, is_causal=True)


@pytest.mark.parametrize("shape", [(2, 2, 35, 70), (70,), (2, 1, 1, 70)], ids=str)
def test_a_broadcast_bias_gets_its_summed_gradient(main_target, shape):
    check(qkv(2, 2, 35, 32, key_heads=1, keys=70) | {"attn_mask": randn(*shape) * 3}, dtypes_of={"attn_mask": F32}, is_causal=True)


def test_a_bias_that_is_the_same_for_every_key_has_no_gradient(main_target):
    q, k, v, bias = (tensor(x) for x in (*qkv(1, 2, 35, 32, keys=70).values(), randn(1, 2, 35, 1)))
    by_key = tensor(np.broadcast_to(array(bias), (1, 2, 35, 70)))
    summed, terms = (array(flash_attention(q, k, v, x).sum().gradient(x)[0]) for x in (bias, by_key))
    assert np.abs(summed).max() < 1e-2 * np.abs(terms).sum(-1).max()


def test_extreme_biases(main_target):
    bias = randn(1, 1, 40, 40)
    bias[..., 1, :], bias[..., 2, 5:], bias[..., 3, :], bias[..., 4, 7] = -np.inf, -np.inf, np.finfo(np.float32).min, 200
    check(qkv(1, 1, 40, 32) | {"attn_mask": bias}, dtypes_of={"attn_mask": F32})
    check(qkv(1, 1, 40, 32) | {"attn_mask": randn(40) + 200}, dtypes_of={"attn_mask": F32})


@pytest.mark.parametrize("rise", [0.01, -0.01, 0.1])
def test_logits_that_creep_or_leap_from_block_to_block(main_target, rise):
    """The softmax's peak lags behind a slow rise, and float16 weights would overflow if it lagged for ever."""
    inputs = qkv(1, 1, 70, 32, keys=1400)
    inputs["q"][..., 0], inputs["k"][..., 0] = 8, np.arange(1400) * rise * 32**0.5 / 8
    tensors = {name: tensor(x, F16) for name, x in inputs.items()}
    assert error(flash_attention(**tensors), reference.flash_attention(np, *map(array, tensors.values()))) < 2e-3


def test_very_negative_logits_do_not_leak_past_the_last_key(main_target):
    inputs = qkv(1, 1, 40, 32)
    inputs["q"][..., 0], inputs["k"][..., 0] = 32, -32
    check(inputs, F16, limit=1e-2)


@pytest.mark.parametrize("shape", [(0, 2, 5, 8), (1, 2, 0, 8, 2, 5), (1, 2, 5, 8, 2, 0), (1, 0, 5, 8, 1)],
                         ids=["no batch", "no queries", "no keys", "no heads"])
@pytest.mark.parametrize("is_causal", [False, True])
def test_empty_inputs(main_target, shape, is_causal):
    q, k, v = (tensor(x) for x in qkv(*shape).values())
    o = flash_attention(q, k, v, is_causal=is_causal)
    for got, like in zip((o, *o.sum().gradient(q, k, v)), (q, q, k, v), strict=True):
        assert np.array_equal(array(got), np.zeros(like.shape))


def test_time_first_layout_and_no_batch_axis(main_target):
    inputs = qkv(1, 4, 70, 32, key_heads=2)
    want = reference.flash_attention(np, **inputs, is_causal=True)
    swapped = [tensor(x.swapaxes(1, 2)) for x in inputs.values()]
    assert error(flash_attention(*swapped, is_causal=True, head_first=False), want.swapaxes(1, 2)) < 1e-2
    assert error(flash_attention(*(x[0] for x in swapped), is_causal=True, head_first=False), want[0].swapaxes(0, 1)) < 1e-2


def test_nan_after_the_tensors_never_reaches_a_result(main_target):
    inputs, results = qkv(1, 2, 65, 60), []
    for fill in (0, np.nan):
        q, k, v = (tensor(np.pad(x, ((0, 0), (0, 0), (0, 63), (0, 4)), constant_values=fill), BF16)[:, :, :65, :60] for x in inputs.values())
        o = flash_attention(q, k, v)
        results.append([array(x) for x in (o, *o.gradient(q, k, v, gradient=o.detach()))])
    assert all(error(got, want) < 1e-3 for got, want in zip(*results, strict=True))


def test_jit_replays_with_new_buffers(main_target):
    @TinyJit
    def step(q, k, v):
        o = flash_attention(q, k, v, is_causal=True)
        return o, *o.gradient(q, k, v, gradient=v)

    for _ in range(4):
        q, k, v = (tensor(x, BF16) for x in qkv(1, 2, 70, 32).values())
        replayed, direct = [array(x) for x in step(q, k, v)], [array(x) for x in step.fxn(q, k, v)]
        assert all(error(got, want) < 1e-3 for got, want in zip(replayed, direct, strict=True))


def test_it_matches_tinygrads_own_attention(native):
    q, k, v = (tensor(x) for x in qkv(2, 2, 33, 16, keys=50).values())
    assert error(flash_attention(q, k, v, is_causal=True), array(q.scaled_dot_product_attention(k, v, is_causal=True))) < 1e-2


def test_more_heads_than_a_grid_axis_holds(native):
    q, k, v = (tensor(x, BF16) for x in qkv(33000, 2, 2, 8).values())
    assert error(flash_attention(q, k, v), reference.flash_attention(np, array(q), array(k), array(v))) < 1e-2


def empty(*shape, **options):
    return Tensor.empty(*shape, **options)


@pytest.mark.parametrize("change, problem, words", [
    ({"q": np.zeros((1, 4, 8, 16))}, TypeError, "q must be a tinygrad Tensor, got ndarray"),
    ({"k": lambda: empty(1, 2, 8, 16, dtype="int32")}, TypeError, "k must be fp8e4m3, fp8e5m2, bfloat16, float16 or float32"),
    ({"q": lambda: empty(8, 16)}, ValueError, "4 axes"),
    ({"k": lambda: empty(2, 2, 8, 16)}, ValueError, "k must have q's batch size"),
    ({"k": lambda: empty(1, 2, 8, 32)}, ValueError, "k must have q's head dim"),
    ({"v": lambda: empty(1, 2, 9, 16)}, ValueError, "v must have k's"),
    ({"q": lambda: empty(1, 3, 8, 16)}, ValueError, "k's heads must divide q's"),
    ({"v": lambda: empty(1, 2, 8, 513)}, ValueError, "v must have a head dim from 1 to 512, got 513"),
    ({"v": lambda: empty(1, 2, 8, 16, device="CPU:1")}, ValueError, "v is on CPU:1"),
    ({"attn_mask": lambda: empty(3, 8, 8)}, ValueError, r"attn_mask must broadcast .* got \(3, 8, 8\)"),
    ({"attn_mask": lambda: empty(8, 8, dtype="int32")}, TypeError, "attn_mask must be bool"),
    ({"is_causal": 0.1}, TypeError, "is_causal must be True or False"),
    ({"scale": float("nan")}, ValueError, "scale must be finite"),
    ({"scale": 1e300}, ValueError, "scale must be finite"),
    ({"softcap": 1e300}, ValueError, "finite in float32"),
    ({"scale": lambda: empty(1)}, TypeError, "scale must be a Python number"),
])
def test_wrong_calls(cpu, change, problem, words):
    arguments = {"q": empty(1, 4, 8, 16), "k": empty(1, 2, 8, 16), "v": empty(1, 2, 8, 16)}
    with pytest.raises(problem, match=words):
        flash_attention(**(arguments | {name: x() if callable(x) else x for name, x in change.items()}))


def test_a_layout_that_looks_swapped_warns(cpu):
    x = empty(1, 512, 4, 16)
    with pytest.warns(UserWarning, match="pass head_first=False"):
        flash_attention(x, x, x)


@pytest.mark.parametrize("key_heads, keys, dim, group, is_triangular, splits", [
    (12, 2500, 128, 7, True, 7), (32, 1500, 128, 8, True, 2), (32, 2048, 128, 4, True, 1), (8, 8192, 128, 7, True, 1),
    (16, 3000, 64, 7, True, 1), (12, 2500, 128, 7, False, 1), (8, 2047, 128, 4, True, 2),
    (1024, 128, 128, 7, True, 1), (64, 1024, 128, 71, True, 1), (1, 1024, 128, 71, True, 71), (1, 1024, 128, 0, True, 1),
])
def test_backward_divides_a_group_to_fill_the_gpu_or_to_keep_the_cache(key_heads, keys, dim, group, is_triangular, splits):
    assert tiles.group_splits(named("sm_90"), key_heads, keys, dim, group, is_triangular=is_triangular) == splits
