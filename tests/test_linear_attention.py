import contextlib
import itertools
from unittest import mock

import numpy as np
import pytest

from tinytk.kernels.linear_attention import linear_attention, op, reference, tiles

from .support import BF16, F16, F32, GPU, array, check_op, error, randn, running_on, tensor, traced

# isort: split
from tinygrad import Tensor, TinyJit, function

ALWAYS_F32 = {"g": F32, "initial_state": F32}


def make(batch, heads, length, dim, value_dim=None, *, gate=False, states=0, normalize=False):
    """With `normalize`, all that feeds the denominator is positive."""
    signed, value_dim = np.abs if normalize else np.asarray, value_dim or dim
    inputs = {"q": signed(randn(batch, heads, length, dim)), "k": signed(randn(batch, heads, length, dim)),
              "v": randn(batch, heads, length, value_dim)}
    if gate:
        inputs["g"] = -np.logaddexp(0, -randn(batch, heads, length) - 4)
    if states:
        inputs["initial_state"] = signed(randn(states, heads, dim, value_dim + normalize))
    return inputs


def everything(batch, heads, length, dim, value_dim=None, states=None):
    return make(batch, heads, length, dim, value_dim, gate=True, states=states or batch, normalize=True)


EVERYTHING = {"normalize": True, "output_final_state": True}


def check(inputs, dtype=BF16, dtypes_of=None, **options):
    return check_op(linear_attention, reference.linear_attention, inputs, dtype, dtypes_of=ALWAYS_F32 | (dtypes_of or {}), **options)


def upload(inputs, dtype=BF16):
    return {name: tensor(x, ALWAYS_F32.get(name, dtype)) for name, x in inputs.items()}


def output_and_gradients(tensors, **options):
    o, _ = linear_attention(**tensors, **options)
    results = [o, *o.gradient(*tensors.values(), gradient=tensors["v"].detach())]
    Tensor.realize(*results)
    return results


@contextlib.contextmanager
def segments_of(size):
    with mock.patch.object(op, "time_parts", lambda *_, **__: 16), mock.patch.object(tiles, "SHORTEST_SEGMENT", size):
        yield


@pytest.fixture(params=["sim:sm_90", *GPU[:1]])
def gpu_like(request):
    """For what only a GPU does: rounding operands, and splitting time."""
    with running_on(request.param):
        yield


def test_the_reference_is_the_recurrence():
    inputs = everything(1, 2, 9, 3, 4)
    inputs["g"][0, 1, 4], state, want = -np.inf, inputs["initial_state"], []
    for q, k, v, g in zip(*(np.moveaxis(inputs[name], 2, 0) for name in "qkvg"), strict=True):
        state = np.exp(g)[..., None, None] * state + k[..., None] * np.append(v, np.ones((1, 2, 1)), -1)[..., None, :]
        read = 0.3 * (q[..., None] * state).sum(-2)
        want.append(read[..., :-1] / (read[..., -1:] + 1e-10))
    with mock.patch.object(reference, "_PIECE", 4):
        o, final = reference.linear_attention(np, **inputs, scale=0.3, **EVERYTHING)
    assert max(error(o, np.stack(want, 2)), error(final, state)) < 1e-11


def test_plain_on_every_target(target):
    check(make(1, 1, 70, 128))


def test_every_option_on_every_target(target):
    check(everything(1, 1, 100, 20, 7, states=3), F16, cu_seqlens=[0, 70, 70, 97], **EVERYTHING)


@pytest.mark.parametrize("run", ["sim:sm_90", "sim:sm_86-nv", *GPU])
def test_a_state_too_large_for_one_job(run):
    """With 48 KB of shared memory, chunks are also shorter than the period at which the gate's gradient needs the state."""
    with running_on(run):
        check(make(1, 1, 70, 256, 40, gate=True, states=1), output_final_state=True)


def test_slices_of_the_state_share_its_last_column(cpu):
    check(everything(1, 1, 70, 130, 200), F32, limit=1e-5, **EVERYTHING)


@pytest.mark.parametrize("dim, value_dim", [(1, 1), (48, 100)])
def test_one_token(main_target, dim, value_dim):
    inputs = everything(2, 2, 1, dim, value_dim)
    o, final = linear_attention(**upload(inputs, F32), **EVERYTHING)
    want = reference.linear_attention(np, **inputs, **EVERYTHING)
    assert max(error(o, want[0]), error(final, want[1])) < 1e-5


def test_one_token_has_gradients(cpu):
    check(make(2, 2, 1, 16, states=2), scale=-0.5, output_final_state=True)


def test_time_split_into_segments(gpu_like):
    with segments_of(64):
        check(everything(1, 1, 600, 16), **EVERYTHING)


def test_packed_sequences_split_into_segments(gpu_like):
    with segments_of(128):
        check(make(1, 1, 340, 16, states=4), cu_seqlens=[0, 1, 200, 200, 328], output_final_state=True)


@pytest.mark.parametrize("shape, kernels", [((1, 8, 32768, 128), ["linear_summarise", "linear_carry", "linear_forward"]),
                                            ((8, 16, 4096, 128), ["linear_forward"]), ((8, 16, 1, 128), ["linear_step"])])
def test_time_is_split_only_when_heads_cannot_fill_the_gpu(shape, kernels):
    launched = traced("sm_90", lambda: linear_attention(*(Tensor.empty(shape, dtype=BF16) for _ in "qkv")))
    assert [kernel.function.__name__ for kernel in launched] == kernels


def test_results_are_the_same_to_the_bit(native):
    inputs = make(1, 2, 600, 16)
    with segments_of(64):
        first, second = ([array(x) for x in output_and_gradients(upload(inputs))] for _ in range(2))
    assert all(np.array_equal(a, b) for a, b in zip(first, second, strict=True))


def test_pieces_through_the_state_equal_the_whole(cpu):
    def in_pieces(q, k, v, g, initial_state, **options):
        outputs = []
        for start, stop in itertools.pairwise((0, 70, 140)):
            q_, k_, v_, g_ = (x[:, :, start:stop] for x in (q, k, v, g))
            o, initial_state = linear_attention(q_, k_, v_, initial_state=initial_state, g=g_, **options)
            outputs.append(o)
        return Tensor.cat(*outputs, dim=2), initial_state

    check_op(in_pieces, reference.linear_attention, everything(1, 1, 140, 8), F32, limit=1e-5, **EVERYTHING)


def test_a_gradient_through_the_final_state_alone(cpu):
    inputs, weights = make(1, 1, 70, 8), randn(1, 1, 8, 8)
    q, k, v = upload(inputs, F32).values()
    dq, dk, dv = linear_attention(q, k, v, output_final_state=True)[1].gradient(q, k, v, gradient=tensor(weights))
    assert not array(dq).any()
    assert max(error(dk, inputs["v"] @ weights.swapaxes(2, 3)), error(dv, inputs["k"] @ weights)) < 1e-5


@pytest.mark.parametrize("gates", ["all -100", "one -inf"])
def test_gates_that_erase(main_target, gates):
    inputs = make(1, 1, 140, 16, gate=True)
    inputs["g"][:] = -100 if gates == "all -100" else np.where(np.arange(140) == 70, -np.inf, 0)
    (o,), grads = check(inputs)
    fresh, _ = reference.linear_attention(np, **{name: x[:, :, 70:] for name, x in inputs.items()})
    assert error(array(o)[:, :, 70:], fresh) < 1e-2
    assert all(np.isfinite(array(x)).all() for x in grads.values())


def test_the_error_of_dg_shrinks_with_the_gate(gpu_like):
    """A gate's own parameters get sum(g * dg), which weighs most the tokens whose dg is nearly 0."""
    inputs = make(1, 1, 512, 32) | {"g": np.where(randn(1, 1, 512) > 0, -30.0, -0.1)}
    _, grads = check(inputs)
    assert abs(array(grads["g"])[inputs["g"] == -30]).max() < 1e-9


def test_normalized_ones_give_ones_and_no_gradient(gpu_like):
    (o,), grads = check(make(1, 1, 140, 32, normalize=True) | {"v": np.ones((1, 1, 140, 32))}, normalize=True)
    assert np.array_equal(array(o), np.ones(o.shape))
    assert max(np.abs(array(grads[name])).max() for name in "qk") < 1e-3


def test_a_state_past_float16s_range(gpu_like):
    inputs = make(1, 1, 140, 16, normalize=True)
    (_, final), _ = check(inputs | {"k": inputs["k"] * 1e3, "v": inputs["v"] * 30}, F16, gradient_size=2**-4, **EVERYTHING)
    assert np.abs(array(final)).max() > 65504


def test_mixed_dtypes_time_first_and_tiny_gradients(gpu_like):
    inputs = {name: x.swapaxes(1, 2) for name, x in make(2, 2, 70, 16).items()}
    check(inputs, dtypes_of={"q": F32, "k": BF16, "v": F32}, head_first=False, gradient_size=2**-30)


def test_nan_after_the_tensors_never_reaches_a_result(gpu_like):
    def on_views(**padded):
        return linear_attention(**{name: x[own[name]] for name, x in padded.items()})

    def reference_on_views(xp, **padded):
        return reference.linear_attention(xp, **{name: x[own[name]] for name, x in padded.items()})

    inputs = make(1, 1, 65, 60, gate=True, states=1)
    own = {name: tuple(map(slice, x.shape)) for name, x in inputs.items()}
    padded = {name: np.pad(x, [(0, 0), (0, 0), *((0, 128 - n) for n in x.shape[2:])], constant_values=np.nan) for name, x in inputs.items()}
    check_op(on_views, reference_on_views, padded, F16, dtypes_of=ALWAYS_F32)


def test_wrong_cu_seqlens_stay_in_bounds(gpu_like):
    tensors = upload(make(1, 1, 70, 16))
    o, _ = linear_attention(**tensors, cu_seqlens=tensor([-5, 900, 900]))
    assert error(o, reference.linear_attention(np, *map(array, tensors.values()))[0]) < 1e-2


def test_no_tokens_pass_the_state_through(main_target):
    tensors = upload(make(1, 2, 0, 8, gate=True, states=1))
    o, final = linear_attention(**tensors, output_final_state=True)
    (grad,) = final.gradient(tensors["initial_state"], gradient=final.detach())
    assert o.shape == (1, 2, 0, 8)
    assert error(final, array(tensors["initial_state"])) == error(grad, array(tensors["initial_state"])) == 0


def test_jit_and_function_replay_with_new_packing(cpu):
    @function
    def attend(q, k, v, cu_seqlens):
        return linear_attention(*(x.reshape(1, 1, 70, 8) for x in (q, k, v)), cu_seqlens=cu_seqlens)[0]

    @TinyJit
    def step(q, k, v, cu_seqlens):
        o = attend(q, k, v, cu_seqlens)
        return o, o.gradient(q, gradient=v.reshape(o.shape))[0].reshape(o.shape)

    for bounds in ([0, 10, 70], [0, 0, 66], [0, 65, 70], [0, 3, 4]):
        q, k, v = make(1, 1, 70, 8).values()
        o, dq = step(*(tensor(x.ravel()) for x in (q, k, v)), tensor(bounds))
        assert error(o, reference.linear_attention(np, q, k, v, cu_seqlens=bounds)[0]) < 1e-5
        assert error(dq, reference.linear_attention(np, v, v, k, cu_seqlens=bounds)[0]) < 1e-5


@pytest.mark.parametrize("length", [1, 2])
def test_batch_65536(native, length):
    q, k, v = upload(make(65536, 1, length, 4)).values()
    assert error(linear_attention(q, k, v)[0], reference.linear_attention(np, array(q), array(k), array(v))[0]) < 1e-2


@pytest.mark.skipif(not GPU, reason="needs a GPU")
def test_a_tensor_past_2_to_the_31_elements():
    with running_on("gpu"):
        row = tensor(randn(1, 1, 256, 128), BF16)
        x = row.expand(65537, 1, 256, 128).contiguous().realize()
        assert error(linear_attention(x, x, x)[0][-1:].float(), reference.linear_attention(np, *[array(row)] * 3)[0]) < 1e-2


def grouped(length, dim, value_dim=None, *, key_heads=1, normalize=False):
    """Two query heads for each key head, with a gate per channel."""
    inputs = make(1, key_heads, length, dim, value_dim, states=1, normalize=normalize)
    queries = make(1, 2 * key_heads, length, dim, normalize=normalize)["q"]
    return inputs | {"q": queries, "g": -np.logaddexp(0, -randn(1, key_heads, length, dim) - 3)}


def test_the_reference_with_grouped_heads_and_a_gate_per_channel_is_the_recurrence():
    inputs = grouped(20, 3, key_heads=2)
    o, final = reference.linear_attention(np, **inputs, scale=1.0, output_final_state=True)
    q, k, v, state, g = (x[0] for x in inputs.values())
    for t in range(20):
        state = np.exp(g[:, t, :, None]) * state + k[:, t, :, None] * v[:, t, None]
        np.testing.assert_allclose(o[0, :, t], np.einsum("hk,hkv->hv", q[:, t], state[[0, 0, 1, 1]]))
    np.testing.assert_allclose(final[0], state)


@pytest.mark.parametrize("run", ["sim:sm_90", *GPU])
@pytest.mark.parametrize("normalize", [False, True])
def test_grouped_heads_with_a_gate_per_channel(run, normalize):
    inputs = grouped(70, 20, normalize=normalize)
    inputs["g"][..., ::3] = -30
    inputs["g"][:, :, 9] = -np.inf
    with running_on(run):
        check(inputs, normalize=normalize, output_final_state=True)


@pytest.mark.parametrize("run", ["sim:sm_90", *GPU])
def test_a_gate_per_channel_adds_little_to_the_outputs_own_rounding_at_any_size(run):
    inputs = make(1, 1, 64, 32) | {"g": -np.logaddexp(0, -randn(1, 1, 64, 32) - 2)}
    with running_on(run):  # bfloat16 alone costs 1.7e-3
        check(inputs | {"q": inputs["q"] * 1e-9, "k": inputs["k"] * 1e9}, limit=2e-3)


@pytest.mark.parametrize("run", ["sim:sm_90", *GPU])
def test_the_widest_values(run):
    with running_on(run):
        check(make(1, 1, 70, 16, 512, gate=True))


def test_one_state_for_query_heads_on_two_devices(cpu):
    inputs = grouped(1, 16)
    tensors = {name: tensor(x).shard(("CPU:0", "CPU:1"), 1 if name == "q" else None) for name, x in inputs.items()}
    got = linear_attention(**tensors, output_final_state=True)
    for found, wanted in zip(got, reference.linear_attention(np, **inputs, output_final_state=True), strict=True):
        assert error(found, wanted) < 1e-5


@pytest.mark.parametrize("change, problem, words", [
    ({"q": np.zeros((1, 2, 8, 16))}, TypeError, "q must be a tinygrad Tensor, got ndarray"),
    ({"g": 0.5}, TypeError, "g must be a tinygrad Tensor, got float"),
    ({"q": (2, 8, 16)}, ValueError, "q must have 4 axes"),
    ({"k": (1, 2, 8, 32)}, ValueError, "k must have q's shape"),
    ({"v": (1, 2, 9, 16)}, ValueError, r"v must be .* got \(1, 2, 9, 16\)"),
    ({"v": (1, 2, 8, 513)}, ValueError, "v must have a head dim from 1 to 512, got 513"),
    ({"q": (1, 3, 8, 16)}, ValueError, "k's heads must divide q's 3, got 2"),
    ({"g": (1, 2, 8, 15)}, ValueError, r"g must be \[batch, heads, time\]"),
    ({"initial_state": (1, 2, 16, 16), "normalize": True}, ValueError, r"initial_state must be .* \+ 1\] = \(1, 2, 16, 17\)"),
    ({"initial_state": (1, 2, 16, 16), "cu_seqlens": [0, 3, 8]}, ValueError, r"initial_state must be \[sequences"),
    ({"cu_seqlens": [0, 9]}, ValueError, "cu_seqlens must start at 0"),
    ({"cu_seqlens": [0, 9] * 9999}, ValueError, "^cu_seqlens must start at 0.{,200}$"),
    ({"normalize": 1}, TypeError, "normalize must be True or False"),
    ({"scale": float("inf")}, ValueError, "scale must be finite"),
])
def test_wrong_calls(cpu, change, problem, words):
    arguments = dict.fromkeys("qkv", (1, 2, 8, 16)) | change
    with pytest.raises(problem, match=words):
        linear_attention(**{name: Tensor.empty(x) if isinstance(x, tuple) else x for name, x in arguments.items()})


def test_a_layout_that_looks_swapped_warns(cpu):
    x = Tensor.empty(1, 512, 4, 16)
    with pytest.warns(UserWarning, match="pass head_first=False"):
        linear_attention(x, x, x)
