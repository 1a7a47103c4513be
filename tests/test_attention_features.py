"""Caches, windows, packing, sinks, caps, dropout and the switch."""
import contextlib
import functools

import numpy as np
import pytest

from tinytk.kernels import flash_attention, replace_tinygrad_attention
from tinytk.kernels.attention import forward, reference, tiles
from tinytk.sim import strand

from .support import BF16, F16, F32, GPU, array, check_op, error, kernels_run, randn, running_on, tensor
from .test_attention import check, qkv

# isort: split
from tinygrad import Context, Tensor, TinyJit, Variable
from tinygrad.uop.ops import Ops

PACKED = [0, 1, 70, 70, 139]


def test_everything_at_once(target):
    inputs = qkv(1, 2, 100, 32, key_heads=1, keys=150) | {"attn_mask": randn(1, 2, 100, 150), "sinks": randn(2)}
    check(inputs, q_offset=45, window=(50, 9), softcap=3.0, cu_seqlens=PACKED, return_lse=True, deterministic=True)


def test_decoding(target):
    check(qkv(2, 4, 1, 64, key_heads=1, keys=700) | {"q_offset": np.array([699, 130])}, is_causal=True)


@pytest.mark.parametrize("shape, options", [
    pytest.param((1, 1, 400, 32), {"window": (100, 0)}, id="window"),
    pytest.param((1, 1, 150, 32), {"window": (None, 3), "deterministic": True}, id="window without a left side"),
    pytest.param((1, 1, 150, 32, 1, 20), {"window": (0, None), "return_lse": True}, id="window that leaves rows blind"),
    pytest.param((1, 1, 70, 32), {"softcap": 2.0, "is_causal": True}, id="softcap"),
    pytest.param((1, 2, 150, 32, 1), {"cu_seqlens": PACKED, "is_causal": True}, id="packed"),
    pytest.param((1, 1, 300, 64), {"cu_seqlens": [0, 130, 300]}, id="packed, not causal"),
    pytest.param((1, 1, 20, 32, 1, 300), {"q_offset": 280, "is_causal": True}, id="offset"),
    pytest.param((1, 1, 40, 32), {"q_offset": -7, "is_causal": True, "return_lse": True}, id="negative offset"),
    pytest.param((1, 1, 3, 32, 1, 2000), {"q_offset": 1500, "window": (900, 0), "return_lse": True}, id="a few queries, split keys"),
])
def test_each_option(main_target, shape, options):
    check(qkv(*shape), **options)


@pytest.mark.parametrize("extra", [{"sinks": (4,), "attn_mask": (2, 4, 1, 1100)}, {"attn_mask": (1100,)}], ids=str)
def test_decoding_with_sinks_and_biases(main_target, extra):
    check(qkv(2, 4, 1, 32, key_heads=2, keys=1100) | {name: randn(*shape) for name, shape in extra.items()}, return_lse=True)


def test_a_gradient_on_lse_alone(main_target):
    inputs = qkv(1, 1, 40, 16)
    q, k, v = (tensor(x) for x in inputs.values())
    dq, dv = flash_attention(q, k, v, return_lse=True)[1].sum().gradient(q, v)
    assert error(dq, reference.flash_attention(np, inputs["q"], inputs["k"], inputs["k"]) / 4) < 1e-2 and not array(dv).any()


@pytest.mark.parametrize("offset, want", [(0, [0, 0.5]), (3, [1.5, 2])])
def test_causal_alignment(main_target, offset, want):
    q, k, v = tensor(np.zeros((1, 1, 2, 1))), tensor(np.ones((1, 1, 5, 1))), tensor(np.arange(5.0).reshape(1, 1, 5, 1))
    np.testing.assert_allclose(array(flash_attention(q, k, v, is_causal=True, q_offset=offset)).ravel(), want, rtol=1e-6)


@pytest.mark.parametrize("queries", [1, 33])
def test_the_unused_part_of_a_cache_may_hold_nan(main_target, queries):
    inputs = qkv(1, 2, queries, 32, key_heads=1, keys=33)
    q, k, v = (tensor(x, F16) for x in inputs.values())
    keys, values = (tensor(np.pad(inputs[name], ((0, 0), (0, 0), (0, 95), (0, 0)), constant_values=np.nan), F16) for name in "kv")
    results = []
    for held in (k, v), (keys, values):
        o = flash_attention(q, *held, is_causal=True, q_offset=33 - queries)
        results.append([array(x) for x in (o, *o.gradient(q, *held, gradient=q))])
    for short, cached in zip(*results, strict=True):
        assert error(cached[:, :, :33], short) < 1e-3 and not cached[:, :, 33:].any()


def test_padding_after_the_last_sequence_is_zero(main_target):
    for _ in range(8):
        tensor(np.full((1, 1, 8, 16), np.nan))  # the allocator hands these out again
    q, k, v = (tensor(x) for x in qkv(1, 1, 8, 16).values())
    o = flash_attention(q, k, v, cu_seqlens=[0, 6])
    assert all(array(x)[:, :, :6].all() and not array(x)[:, :, 6:].any() for x in (o, *o.gradient(q, k, v, gradient=q)))


def test_wrong_packing_stays_in_bounds_and_new_packing_replays(main_target, bounds_only):
    inputs = qkv(1, 1, 140, 16)
    q, k, v = (tensor(x) for x in inputs.values())

    @TinyJit
    def step(bounds):
        o = flash_attention(q, k, v, cu_seqlens=bounds)
        return o, *o.gradient(q, k, v, gradient=q)

    for bounds in [0, 10, 140], [-5, 9999, 3], [2**31 - 1, -2**31, 7], [0, 139, 140]:
        o = array(step(tensor(bounds))[0])
    assert error(o, reference.flash_attention(np, **inputs, cu_seqlens=bounds)) < 1e-2


def test_views_equal_the_contiguous_call(main_target):
    projection, grad = tensor(randn(1 + 2 * 40 * 3 * 2 * 16), F16), tensor(randn(2, 2, 16, 40), F16)
    views = [projection[1:].reshape(2, 40, 3, 2, 16)[:, :, i].transpose(1, 2) for i in range(3)]
    copies = [tensor(array(x), F16) for x in views]
    assert kernels_run(flash_attention(*views)) == ["tk_attention_forward"]
    for given in grad.transpose(2, 3), grad[:1, :1, :1, :16].expand(2, 2, 40, 16):
        got = flash_attention(*views).gradient(*views, gradient=given)
        want = flash_attention(*copies).gradient(*copies, gradient=tensor(array(given), F16))
        assert all(error(x, array(y)) < 1e-3 for x, y in zip(got, want, strict=True))


def test_deterministic_gradients_repeat_to_the_bit(native):
    q, k, v = (tensor(x, BF16) for x in qkv(1, 4, 1500 if native.is_gpu else 150, 64, key_heads=2).values())
    step = TinyJit(lambda q, k, v: flash_attention(q, k, v, is_causal=True, deterministic=True).gradient(q, k, v, gradient=q))
    assert len({b"".join(array(g).tobytes() for g in step(q, k, v)) for _ in range(20)}) == 1


@pytest.mark.parametrize("time_axis", [3, 2], ids=["heads first", "time first"])
def test_a_growing_cache_is_neither_copied_nor_recompiled(main_target, time_axis):
    """As tinygrad's LLM code holds it: written in place, sliced to a symbolic length, float16 under float32 queries."""
    inputs = qkv(1, 4, 25, 16, key_heads=2)
    turned = (lambda x: x) if time_axis == 3 else (lambda x: x.transpose(-2, -3))
    cache = tensor(np.full((2, 1, 2, 300, 16) if time_axis == 3 else (2, 1, 300, 2, 16), np.nan), F16)
    queries, news = tensor(inputs["q"]), tensor(np.stack([inputs["k"], inputs["v"]]), F16)

    def step(start, count):
        written = turned(cache)[:, :, :, start:start + count].uop.store(news[:, :, :, start:start + count].uop)
        k, v = (turned(Tensor(cache.uop.after(written)))[i, :, :, :start + count] for i in range(2))
        o = flash_attention(queries[:, :, start:start + count], k, v, is_causal=True, q_offset=start)
        return o.pad_to(o.max_shape).contiguous()

    want, prefill, decode = reference.flash_attention(np, **inputs, is_causal=True), TinyJit(step), TinyJit(lambda start: step(start, 1))
    for start, count in (0, 7), (7, 2), (9, 8), (17, 3):
        with Context(JIT=2):  # no graph: tinygrad builds one with each variable at 0, and CUDA refuses its own kernel's empty grid
            got = array(prefill(Variable("start", 0, 17).bind(start), Variable("count", 1, 8).bind(count)))
        assert error(got[:, :, :count], want[:, :, start:start + count]) < 1e-2
    for start in range(20, 24):
        assert error(decode(Variable("start", 0, 23).bind(start)), want[:, :, start:start + 1]) < 1e-2
    calls = [u for u in decode.captured.linear.toposort() if u.op is Ops.CALL and u.src[0].op is Ops.PROGRAM]
    outputs = [call.src[1 + slot] for call in calls for slot in call.src[0].arg.outs if not call.src[0].arg.name.startswith("tk_")]
    assert all(x.max_numel() <= 4 * 16 or x is cache.uop.base for x in outputs)


def kept_by_dropout(seed, share):
    """With equal logits and v the identity, the output is the mask."""
    Tensor.manual_seed(seed)
    zeros, identity = tensor(np.zeros((2, 2, 96, 96))), tensor(np.broadcast_to(np.eye(96), (2, 2, 96, 96)))
    with Context(TRAINING=1):
        return array(flash_attention(zeros, zeros, identity, dropout_p=share)) > 0


def test_dropout_uses_one_mask_forward_and_backward(target):
    kept = kept_by_dropout(1, 0.25)
    inputs = qkv(2, 2, 96, 16)

    def op(**tensors):
        Tensor.manual_seed(1)
        with Context(TRAINING=1):
            return flash_attention(**tensors, dropout_p=0.25)

    check_op(op, lambda xp, **arrays: reference.flash_attention(xp, **arrays, kept=kept / 0.75), inputs)


def test_dropout_is_random_seeded_fresh_and_only_in_training(native):
    kept = kept_by_dropout(1, 0.25)
    assert abs(kept.mean() - 0.75) < 0.01 and np.array_equal(kept, kept_by_dropout(1, 0.25)) and not kept_by_dropout(1, 1.0).any()
    for other in kept_by_dropout(2, 0.25), *(np.roll(kept, 1, axis) for axis in range(4)), kept.swapaxes(2, 3):
        assert abs(np.corrcoef(kept.ravel(), other.ravel())[0, 1]) < 0.03
    q = tensor(randn(1, 1, 20, 8))
    assert np.array_equal(array(flash_attention(q, q, q, dropout_p=0.5)), array(flash_attention(q, q, q)))
    step = TinyJit(lambda q: flash_attention(q, q, q, dropout_p=0.5))
    with Context(TRAINING=1):
        assert len({array(step(q)).tobytes() for _ in range(5)}) == 5


def test_hidden_blocks_are_skipped(monkeypatch):
    products, wgmma = [], strand.MODELS["wgmma"]
    monkeypatch.setitem(strand.MODELS, "wgmma", lambda *args: (products.append(1), wgmma(*args))[1])
    monkeypatch.setattr(forward, "narrow_tiles", lambda *_, **__: tiles.Tiles(128, 128, 8, 2))  # the same for every call
    counts = {}
    with running_on("sim:sm_90"):
        q = tensor(randn(1, 1, 1024, 32), BF16)
        for name, options in {"all": {}, "causal": {"is_causal": True}, "window": {"window": (128, 0)},
                              "packed": {"cu_seqlens": [*range(0, 1025, 128)]}}.items():
            products.clear()
            flash_attention(q, q, q, **options).realize()
            counts[name] = len(products)
    assert {name: count * 64 / counts["all"] for name, count in counts.items()} == {"all": 64, "causal": 36, "window": 15, "packed": 8}


def test_the_switch_is_opt_in_and_reversible(native):
    q, k, v = (tensor(x) for x in qkv(2, 4, 20, 16, key_heads=2).values())
    wide, mask = tensor(randn(1, 4, 300)), tensor(randn(20, 20))
    calls = [lambda: q.scaled_dot_product_attention(k, v, is_causal=True, enable_gqa=True),
             lambda: q[0, 0].scaled_dot_product_attention(k[0, 0], v[0, 0], mask),
             lambda: q.reshape(2, 2, 2, 20, 16).scaled_dot_product_attention(k.unsqueeze(2), v.unsqueeze(2), mask),
             lambda: wide.scaled_dot_product_attention(wide, wide)]

    def uses_ours():
        return ["tk_attention_forward" in kernels_run(call()) for call in calls]

    before = [array(call()) for call in calls]
    assert uses_ours() == [False] * 4
    with replace_tinygrad_attention():
        assert uses_ours() == [True, True, True, False]
        assert all(error(call(), want) < 1e-2 for call, want in zip(calls, before, strict=True))
    assert uses_ours() == [False] * 4


@pytest.mark.parametrize("queries", [20, 1], ids=["one sweep", "in parts"])
@pytest.mark.parametrize("switched", [False, True], ids=["direct", "switched"])
def test_reading_the_loss_first_leaves_the_gradient_whole(main_target, switched, queries):
    """The residual gives the weight a second path, so that losing attention's would raise no error."""
    weight, x = tensor(randn(16, 16) / 4), tensor(randn(1, 2, 20, 16))

    def gradient(attention, read_first):
        h = x @ weight
        q, shared = h[:, :, :queries], h[:, :1]
        loss = (q + attention(q, shared, shared)).square().mean()
        if read_first:
            loss.item()
        return array(loss.gradient(weight)[0])

    def tinygrads(q, k, v):
        return q.scaled_dot_product_attention(k, v)

    want = gradient(tinygrads, read_first=False)
    with replace_tinygrad_attention() if switched else contextlib.nullcontext():
        assert error(gradient(tinygrads if switched else flash_attention, read_first=True), want) < 1e-2


@pytest.mark.parametrize("options, problem, words", [
    ({"window": 5}, TypeError, r"window must be \(left, right\)"), ({"window": (-1, 0)}, ValueError, "None for no limit"),
    ({"softcap": 0}, ValueError, "softcap must be positive"), ({"dropout_p": 1.5}, ValueError, "dropout_p must be from 0 to 1"),
    ({"q_offset": 1.0}, TypeError, "q_offset must be an int"), ({"q_offset": lambda: tensor([1, 2, 3])}, ValueError, r"got shape \(3,\)"),
    ({"sinks": lambda: tensor(randn(3))}, ValueError, r"sinks must have the shape \[heads\]"),
    ({"cu_seqlens": [0, 8]}, ValueError, "batch size must be 1"),
])
def test_wrong_calls(cpu, options, problem, words):
    x = tensor(randn(2, 2, 8, 8), F32)
    with pytest.raises(problem, match=words):
        flash_attention(x, x, x, **{name: value() if callable(value) else value for name, value in options.items()})


@pytest.mark.parametrize("options", [{"is_causal": True}, {"deterministic": True}, {"cu_seqlens": [0, 10, 60]}], ids=str)
@pytest.mark.parametrize("run", ["sim:sm_90", "sim:gfx1100", *GPU])
def test_backward_divides_a_group_of_heads_among_jobs_when_there_are_few(run, options):
    inputs = {"q": randn(1, 12, 70, 32), "k": randn(1, 1, 70, 32), "v": randn(1, 1, 70, 48)}
    with running_on(run):
        check_op(functools.partial(flash_attention, **options), functools.partial(reference.flash_attention, **options), inputs)
        q, k, v = (tensor(x, BF16) for x in inputs.values())
        assert "tk_attention_sum_splits" in kernels_run(*flash_attention(q, k, v, **options).sum().gradient(k))
