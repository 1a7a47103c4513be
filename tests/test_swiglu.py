import numpy as np
import pytest

from tinytk.kernels import swiglu, swiglu_backward
from tinytk.kernels.swiglu import reference

from .support import BF16, F16, F32, array, check_op, error, kernels_run, randn, tensor

# isort: split
from tinygrad import Tensor


@pytest.mark.parametrize("shapes, dtype", [([(3, 5, 528)], BF16), ([(7, 333)] * 2, F32), ([(9, 22)], F16), ([(5,)] * 2, BF16)], ids=str)
def test_joined_and_apart(target, shapes, dtype):
    check_op(swiglu, reference.swiglu, dict(zip("xy", (randn(*shape) * 4 for shape in shapes), strict=False)), dtype,
             limit=1e-5 if dtype == F32 else None)


def test_huge_gates_stay_finite(main_target):
    check_op(swiglu, reference.swiglu, {"x": np.array([-1e30, -200, 0, 200, 1e30]), "y": np.ones(5)}, F32, limit=1e-5)


def test_the_same_tensor_twice(main_target):
    values = randn(4, 16).astype(np.float32)
    a, sigmoid = tensor(values), 1 / (1 + np.exp(-values))
    assert error(swiglu(a, a).sum().gradient(a)[0], 2 * values * sigmoid + values**2 * sigmoid * (1 - sigmoid)) < 1e-5
    assert np.array_equal(array(a), values)


def test_backward_is_one_kernel_that_can_recompute_the_output(main_target):
    x, grad = tensor(randn(6, 32)), tensor(randn(6, 16))
    assert kernels_run(*swiglu(x).gradient(x, gradient=grad)) == ["tk_swiglu_gradients"]
    dx, dy, output = swiglu_backward(grad, x, with_output=True)
    assert dy is None and kernels_run(dx, output) == ["tk_swiglu_gradients"]
    assert error(output, array(swiglu(x))) < 1e-6 and error(dx, array(swiglu(x).gradient(x, gradient=grad)[0])) < 1e-6


@pytest.mark.parametrize("shape", [(0, 8), (3, 0)], ids=str)
def test_empty(main_target, shape):
    x = tensor(np.zeros(shape))
    assert array(swiglu(x)).shape == (shape[0], shape[1] // 2) and array(swiglu(x).sum().gradient(x)[0]).shape == shape


def test_a_batch_of_65536(native):
    check_op(swiglu, reference.swiglu, {"x": randn(65536, 1, 4)})


@pytest.mark.parametrize("shapes, words", [([(3, 5)], "last axis must be even"), ([(3, 4), (3, 5)], "y must have the shape of x"),
                                           ([()], "one axis")])
def test_wrong_calls(cpu, shapes, words):
    with pytest.raises(ValueError, match=words):
        swiglu(*map(Tensor.empty, shapes))
