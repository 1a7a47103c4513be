import numpy as np
import pytest

import tinytk as tk
from tinytk.kernels import delta_rule
from tinytk.kernels.delta import launches, reference, tiles

from .support import BF16, F16, F32, GPU, array, check_op, error, randn, running_on, tensor, traced
from .test_compiled import both_passes
from .test_compiled import check as check_compiled

# isort: split
from tinygrad import Tensor

ALWAYS_F32 = {"beta": F32, "g": F32, "initial_state": F32}


def unit(*shape):
    x = randn(*shape)
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def make(batch, heads, length, dim, value_dim=None, *, key_heads=None, gate=None, states=0, shift=3):
    keys, values = (batch, key_heads or heads, length, dim), (batch, heads, length, value_dim or dim)
    inputs = {"q": unit(*keys), "k": unit(*keys), "v": randn(*values), "beta": 1 + np.tanh(randn(batch, heads, length))}
    if gate:
        inputs["g"] = -np.logaddexp(0, -randn(batch, heads, length, *[dim] * (gate == "channel")) - shift)
    if states:
        inputs["initial_state"] = randn(states, heads, dim, value_dim or dim)
    return inputs


def check(inputs, dtype=BF16, **options):
    return check_op(delta_rule, reference.delta_rule, inputs, dtype, dtypes_of=ALWAYS_F32, output_final_state=True, **options)


@pytest.fixture(params=["sim:sm_90", *GPU])
def rounding(request):
    """Where operands are rounded to 16 bits."""
    with running_on(request.param):
        yield tk.target_for(None)


def test_the_reference_stores_a_value_under_its_key():
    keys, values = np.eye(3)[[0, 1, 0]][None, None], randn(1, 1, 3, 2)
    g = np.log([[[[1, 1, 1], [1, 1, 1], [1, 0.5, 1]]]])
    o, state = reference.delta_rule(np, keys, keys, values, np.ones((1, 1, 3)), g, scale=2.0, output_final_state=True)
    np.testing.assert_allclose(o, 2 * values)
    np.testing.assert_allclose(state[0, 0], [values[0, 0, 2], values[0, 0, 1] / 2, [0, 0]], atol=1e-12)


@pytest.mark.parametrize("run, gate", [("cpu", "channel"), ("sim:sm_86-nv", "head"), ("sim:gfx942", "channel"), ("sim:gfx1100", None),
                                       *((run, gate) for run in GPU for gate in (None, "head", "channel"))])
def test_with_states(run, gate):
    with running_on(run):
        check(make(1, 1, 70, 20, 24, gate=gate, states=1))


@pytest.mark.parametrize("gate", ["head", "channel"])
def test_steep_and_erasing_gates(rounding, gate):
    inputs = make(1, 1, 130, 128, gate=gate, states=1)
    inputs["g"][..., ::3] = -30
    inputs["g"][:, :, [5, 64, 127]] = -np.inf
    check(inputs)


@pytest.mark.parametrize("gate, dtype", [(None, BF16), ("head", F16)], ids=str)
def test_one_key_reflected_again_and_again(rounding, gate, dtype):
    inputs = make(1, 1, 200, 32, gate=gate, shift=6)
    inputs["k"][:] = inputs["k"][:, :, :1]
    inputs["beta"][:] = 2
    check(inputs, dtype, normalize_qk=True)


def test_rows_of_zeros_are_normalized_to_zeros(rounding):
    inputs = make(1, 1, 40, 16)
    inputs["q"][:, :, 5:9] = inputs["k"][:, :, 7:20] = inputs["beta"][:, :, 15:30] = 0
    check(inputs, F16, normalize_qk=True)


def test_grouped_heads_normalized_with_time_first(rounding):
    inputs = make(2, 4, 40, 24, key_heads=2, gate="head")
    inputs["k"] *= 3
    check({name: np.swapaxes(x, 1, 2) for name, x in inputs.items()}, F32, normalize_qk=True, head_first=False, scale=0.5)


def test_packed_sequences_in_segments(rounding, monkeypatch):
    monkeypatch.setattr(launches, "schedule_for", lambda *_, **__: tiles.Schedule(parts=4, widest=64))
    monkeypatch.setattr(tiles, "_SHORTEST_SEGMENT", 64)
    bounds = [0, 1, 1, 200]
    (o, _), grads = check(make(1, 1, 210, 16, gate="head", states=3, shift=5), cu_seqlens=bounds)
    assert not any(array(x)[:, :, bounds[-1]:].any() for x in (o, *(grads[name] for name in ("q", "k", "v", "beta", "g"))))


@pytest.mark.parametrize("gate", ["head", "channel"])
def test_one_token_is_exact(native, gate):
    inputs = make(2, 4, 1, 20, 40, key_heads=2, gate=gate, states=2)
    options = {"output_final_state": True, "normalize_qk": True}
    got = delta_rule(**{name: tensor(x) for name, x in inputs.items()}, **options)
    for found, wanted in zip(got, reference.delta_rule(np, **inputs, **options), strict=True):
        assert error(found, wanted) < 1e-5


def test_no_tokens_pass_the_state_on(rounding):
    inputs = make(2, 1, 0, 16, states=2)
    o, final = delta_rule(**{name: tensor(x) for name, x in inputs.items()}, output_final_state=True)
    assert o.shape == (2, 1, 0, 16) and error(final, inputs["initial_state"]) < 1e-6


@pytest.mark.skipif(not GPU, reason="needs a GPU")
@pytest.mark.parametrize("shape, gate", [((1, 2, 4100, 128), "head"), ((1, 2, 2100, 64), "channel"), ((2, 2, 150, 256), "head"),
                                         ((1, 1, 150, 256), "channel"), ((3, 48, 130, 80), None), ((3, 2, 1, 128), "head")], ids=str)
def test_large_shapes(shape, gate):
    with running_on("gpu"):
        check(make(*shape, gate=gate, states=shape[0], shift=5))


def test_only_a_few_long_sequences_are_split():
    def kernels(batch, length):
        inputs = [(batch, 16, length, 128)] * 3 + [(batch, 16, length)]
        return [kernel.function.__name__ for kernel in traced("sm_90", lambda: delta_rule(*map(Tensor.empty, inputs)))]
    assert kernels(1, 32768) == ["delta_prepare", "delta_summarise", "delta_carry", "delta_forward"]
    assert kernels(8, 4096) == kernels(1, 1024) == ["delta_prepare", "delta_forward"]
    assert kernels(8, 1) == ["delta_step"]


@pytest.mark.sweep
def test_hoppers_kernels_keep_their_tiles_in_registers():
    def call():
        q, k, v = (Tensor.empty(8, 16, 4096, 128, dtype=BF16) for _ in range(3))
        both_passes(delta_rule, q, k, v, Tensor.empty(8, 16, 4096), Tensor.empty(8, 16, 4096))
    check_compiled(traced("sm_90", call), "sm_90", products=True)


@pytest.mark.parametrize("change, problem, words", [
    ({"q": (4, 8, 16)}, ValueError, "q must have 4 axes"), ({"k": (1, 4, 8, 16)}, ValueError, "k must have the shape of q"),
    ({"v": (1, 4, 9, 16)}, ValueError, "the batch size and length of q"), ({"v": (1, 3, 8, 16)}, ValueError, "a multiple of q's and k's 2, got 3"),
    ({"v": (1, 4, 8, 257)}, ValueError, "v must have a head dim from 1 to 256"), ({"beta": (1, 2, 8)}, ValueError, "beta must have the shape"),
    ({"beta": 1.0}, TypeError, "beta must be a tinygrad Tensor"), ({"g": (1, 4, 8, 3)}, ValueError, "or that and the key dim 16"),
    ({"initial_state": (1, 2, 16, 16)}, ValueError, "initial_state must have the shape"), ({"normalize_qk": 1}, TypeError, "True or False"),
], ids=lambda value: value if isinstance(value, str) else "")
def test_wrong_calls(cpu, change, problem, words):
    arguments = {"q": (1, 2, 8, 16), "k": (1, 2, 8, 16), "v": (1, 4, 8, 16), "beta": (1, 4, 8)} | change
    with pytest.raises(problem, match=words):
        delta_rule(**{name: Tensor.empty(x) if isinstance(x, tuple) else x for name, x in arguments.items()})
