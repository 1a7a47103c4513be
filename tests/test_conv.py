import numpy as np
import pytest

from tinytk.kernels import causal_conv1d
from tinytk.kernels.conv import reference

from .support import BF16, F16, F32, GPU, array, check_op, error, randn, running_on, tensor

# isort: split
from tinygrad import Tensor


def inputs(batch, length, width, taps, states=None):
    given = {"x": randn(batch, length, width), "weight": randn(width, taps), "bias": randn(width)}
    return given | ({"initial_state": randn(states, taps - 1, width)} if states else {})


def check(given, dtype=F32, **options):
    return check_op(causal_conv1d, reference.causal_conv1d, given, dtype, limit=1e-5 if dtype == F32 else None, **options)


def test_the_reference_is_numpys_convolution():
    given = inputs(1, 11, 3, 4, states=1)
    o, final = reference.causal_conv1d(np, **given, output_final_state=True)
    seen = np.concatenate([given["initial_state"], given["x"]], axis=1)[0]
    for channel in range(3):
        np.testing.assert_allclose(o[0, :, channel], np.convolve(seen[:, channel], given["weight"][channel, ::-1], "valid") + given["bias"][channel])
    np.testing.assert_array_equal(final[0], seen[-3:])


@pytest.mark.parametrize("run", ["cpu", "sim:sm_90", "sim:gfx942", *GPU])
def test_with_states(run):
    with running_on(run):
        check(inputs(2, 131, 40, 4, states=2), BF16, silu=True, output_final_state=True)


@pytest.mark.parametrize("length, taps, dtype", [(1, 4, F16), (3, 8, F32), (140, 1, F32)], ids=str)
def test_few_tokens_or_taps(native, length, taps, dtype):
    check(inputs(2, length, 7, taps, states=2), dtype, silu=True, output_final_state=True)


@pytest.mark.parametrize("run", ["sim:sm_90", *GPU])
@pytest.mark.parametrize("width, dtype", [(520, BF16), (515, F32)], ids=str)
def test_wide_tokens_arrive_through_a_pipeline(run, width, dtype):
    with running_on(run):
        check(inputs(1, 140, width, 4, states=3), dtype, silu=True, output_final_state=True, cu_seqlens=[0, 2, 2, 137])


def test_packed(native):
    bounds = [0, 1, 70, 70, 290]
    given = inputs(1, 300, 16, 3, states=4)
    del given["bias"]
    (o, _), grads = check(given, output_final_state=True, cu_seqlens=bounds)
    assert not any(array(x)[:, bounds[-1]:].any() for x in (o, grads["x"]))


def test_decoding_continues_a_prompt(native):
    x, weight, bias = map(tensor, inputs(2, 12, 7, 4).values())
    whole, _ = causal_conv1d(x, weight, bias)
    _, state = causal_conv1d(x[:, :11], weight, bias, output_final_state=True)
    last, _ = causal_conv1d(x[:, 11:], weight, bias, state)
    assert error(last, array(whole)[:, 11:]) < 1e-6


@pytest.mark.parametrize("changes, problem, message", [
    ({"x": Tensor.empty(5, 6)}, ValueError, "x must be"), ({"weight": Tensor.empty(4, 6)}, ValueError, "x's width 6"),
    ({"weight": Tensor.empty(6, 9)}, ValueError, "from 1 to 8 taps"), ({"bias": Tensor.empty(5)}, ValueError, "bias must have the shape"),
    ({"initial_state": Tensor.empty(2, 4, 6)}, ValueError, "taps - 1"), ({"silu": "silu"}, TypeError, "silu must be True or False"),
    ({"weight": None}, TypeError, "weight must be a tinygrad Tensor"), ({"cu_seqlens": [0, 5]}, ValueError, "batch size must be 1"),
], ids=lambda value: value if isinstance(value, str) else "")
def test_wrong_calls(cpu, changes, problem, message):
    with pytest.raises(problem, match=message):
        causal_conv1d(**{"x": Tensor.empty(2, 5, 6), "weight": Tensor.empty(6, 4)} | changes)
