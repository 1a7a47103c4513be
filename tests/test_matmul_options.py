"""matmul's bias, output dtype, epilogue and fp8."""
import numpy as np
import pytest

import tinytk as tk
from tinytk.kernels import matmul, quantize_fp8

from .support import BF16, F16, F32, GPU, array, check_op, error, kernels_run, randn, rounded, running_on, tensor

# isort: split
from tinygrad import Tensor, Variable, dtypes

E4M3, E5M2 = dtypes.fp8e4m3, dtypes.fp8e5m2
RUNS = ["cpu", "sim:sm_90", "sim:sm_89", "sim:gfx1100", "sim:gfx950", *GPU]


def gated(xp, x, gain, residual):
    return xp.tanh(x) * gain + residual


def test_a_bias_and_an_epilogue_on_every_target(target):
    def ours(a, b, bias, gain, residual):
        return matmul(a, b, bias=bias, epilogue=lambda x, batch, row, col: gated(tk, x, gain[col], residual[batch, row, col]))

    inputs = {"a": randn(2, 70, 40) / 6, "b": randn(40, 72), "bias": randn(72), "gain": randn(72), "residual": randn(2, 70, 72)}
    check_op(ours, lambda xp, a, b, bias, gain, residual: gated(xp, a @ b + bias, gain, residual), inputs)


@pytest.mark.parametrize("a_shape, b_shape", [((3, 5, 24), (24, 33)), ((2, 1, 5, 24), (3, 24, 33)), ((0, 24), (24, 33))], ids=str)
def test_an_epilogue_of_the_column_alone_suits_any_batches(native, a_shape, b_shape):
    inputs = {"a": randn(*a_shape) / 5, "b": randn(*b_shape), "bias": randn(33), "gain": randn(33)}
    check_op(lambda a, b, bias, gain: matmul(a, b, bias=bias, epilogue=lambda x, *index: gated(tk, x, gain[index[-1]], 0.5)),
             lambda xp, a, b, bias, gain: gated(xp, a @ b + bias, gain, 0.5), inputs, F16)


def test_a_sum_beyond_float16_has_a_gradient_through_an_epilogue_that_shrinks_it(native):
    a, b = tensor(np.full((4, 16), 100.0), F16), tensor(np.full((16, 4), 50.0), F16)
    (grad,) = matmul(a, b, epilogue=lambda x, row, col: tk.sqrt(x)).sum().gradient(a)
    assert error(grad, np.full((4, 16), 4 * 50 / (2 * 80000**0.5))) < 2e-3


def test_it_is_all_one_kernel_and_a_float32_result_is_not_rounded(main_target):
    a, b, bias = (rounded(randn(*shape), BF16) for shape in ((20, 32), (32, 16), (16,)))
    given = tensor(a, BF16), tensor(b, BF16)
    c = matmul(*given, bias=tensor(bias, BF16), out_dtype=F32, epilogue=lambda x, row, col: tk.maximum(x, 0.0))
    assert kernels_run(c) == ["tk_finished_product"] and error(c, np.maximum(a @ b + bias, 0)) < 1e-6
    assert error(matmul(*given, out_dtype=F32), a @ b) < 1e-6


def test_a_bias_and_an_epilogue_on_two_devices_and_at_a_symbolic_length(cpu):
    a, b, bias, gain = tensor(randn(2, 6, 8)), tensor(randn(8, 5)), tensor(randn(5)), tensor(randn(5))

    def results(a, b, bias, gain):
        c = matmul(a, b, bias=bias, epilogue=lambda x, batch, row, col: tk.sigmoid(x) * gain[col])
        return [array(x.to("CPU")) for x in c.square().sum().gradient(b, bias, gain)]

    devices, wanted = ("CPU:1", "CPU:2"), results(a[:, :4], b, bias, gain)
    sharded = results(a[:, :4].contiguous().shard(devices, 0), *(x.to(devices) for x in (b, bias, gain)))
    symbolic = results(a[:, :Variable("length", 1, 6).bind(4)], b, bias, gain)
    assert max(map(error, sharded + symbolic, wanted * 2)) < 1e-5


def with_outliers(*shape):
    """One entry in a thousand gets ten times the spread, and the rows' sizes differ."""
    return (randn(*shape) + 10 * randn(*shape) * (randn(*shape) > 3.09)) * np.exp(randn(shape[0], 1))


def to_fp8(x, dtype=E4M3):
    return array(Tensor(x.astype(np.float32)).cast(dtype).realize())


def plainly_scaled(x, scaling, is_weight):
    """x as fp8 holds it, in numpy."""
    rows, cols = {"tensor": x.shape, "row": (1, x.shape[1]), "block": (128 if is_weight else 1, 128)}[scaling]
    scales = np.zeros_like(x)
    for top in range(0, x.shape[0], rows):
        for left in range(0, x.shape[1], cols):
            scales[top:top + rows, left:left + cols] = abs(x[top:top + rows, left:left + cols]).max() / 448
    return to_fp8(x / scales) * scales


def plain_product(a, b, scaling):
    return plainly_scaled(a, scaling, False) @ plainly_scaled(b.T, scaling, True).T


@pytest.mark.parametrize("scaling", ["tensor", "row", "block"])
@pytest.mark.parametrize("run", RUNS)
def test_fp8_is_as_close_as_the_same_scaling_in_numpy_forward_and_backward(run, scaling):
    a, weight, dc = (rounded(with_outliers(*shape), BF16) for shape in ((140, 200), (136, 200), (140, 136)))
    with running_on(run):
        left, right = tensor(a, BF16), tensor(weight, BF16)
        c = matmul(left, right.T, fp8=scaling)
        da, dweight = c.gradient(left, right, gradient=tensor(dc, BF16))
        for got, (x, y) in zip((c, da, dweight.T), ((a, weight.T), (dc, weight), (a.T, dc)), strict=True):
            plain = rounded(plain_product(x, y, scaling), BF16)
            assert error(got.contiguous(), x @ y) <= 1.02 * error(plain, x @ y) < 0.05


@pytest.mark.parametrize("a_scaling, b_scaling, b_in_tiles", [("tensor", "row", False), ("block", "block", False), ("row", "block", True)])
@pytest.mark.parametrize("run", ["cpu", "sim:sm_90", *GPU])
def test_operands_that_are_fp8_already(run, a_scaling, b_scaling, b_in_tiles):
    def restored(values, scales, rows):
        values, scales = array(values), array(scales)
        spread = np.repeat(np.repeat(scales, rows if len(scales) > 1 else len(values), 0), 128 if scales.shape[1] > 1 else 999, 1)
        return values * spread[:len(values), :values.shape[1]]

    with running_on(run):
        a, scale_a = quantize_fp8(tensor(with_outliers(66, 300)), a_scaling, dtype=E5M2)
        b, scale_b = quantize_fp8(tensor(with_outliers(150, 300)), b_scaling, is_weight=b_in_tiles)
        bias, batched = randn(150), scale_a if a_scaling == "tensor" else scale_a.reshape(2, 33, -1)
        c = matmul(a.reshape(2, 33, 300), b.T.contiguous(), scale_a=batched, scale_b=scale_b.T, bias=tensor(bias), out_dtype=F32)
        want = restored(a, scale_a, 1) @ restored(b, scale_b, 128 if b_in_tiles else 1).T + bias
        assert error(c, want.reshape(2, 33, 150)) < 1e-3


@pytest.mark.parametrize("run", ["sim:sm_90", *GPU])
def test_fast_sums_keep_more_bits_than_a_bfloat16_result(run):
    with running_on(run):
        a, b = (tensor(randn(64, 1024)).cast(E4M3).realize() for _ in range(2))
        assert error(matmul(a, b.T, out_dtype=F32, use_fast_accum=True), array(a) @ array(b).T) < 2e-3


def test_zeros_stay_zeros_and_a_nan_spreads_along_its_row(cpu):
    a = np.zeros((3, 16))
    a[1, 2] = np.nan
    c = array(matmul(tensor(a), tensor(randn(16, 4)), fp8="row"))
    assert np.isnan(c[1]).all() and not c[[0, 2]].any()


def empty(*shape, dtype=F32):
    return Tensor.empty(*shape, dtype=dtype, device="CPU")


SMALL = empty(4, 256, dtype=E4M3), empty(256, 8, dtype=E4M3)


@pytest.mark.parametrize("call, problem, words", [
    (lambda: matmul(empty(4, 256), SMALL[1]), TypeError, "both be fp8"),
    (lambda: matmul(empty(4, 2), empty(2, 8), scale_a=empty(1)), ValueError, "for fp8 operands"),
    (lambda: matmul(*SMALL, fp8="row"), ValueError, "fp8 already"),
    (lambda: matmul(*SMALL, scale_a=empty(4)), ValueError, "scale_a must have one element"),
    (lambda: matmul(*SMALL, scale_b=empty(8, 1)), ValueError, "scale_b must have one element"),
    (lambda: matmul(*SMALL).sum().gradient(SMALL[0]), ValueError, "no gradient with fp8"),
    (lambda: matmul(empty(4, 2), empty(2, 8), fp8=True), ValueError, "'tensor', 'row' or 'block'"),
    (lambda: matmul(empty(3, 4, 2), empty(3, 2, 8), fp8="row"), ValueError, "b must be a matrix"),
    (lambda: matmul(empty(4, 2), empty(2, 8), bias=empty(4)), ValueError, "bias must have the shape"),
    (lambda: matmul(empty(4, 2), empty(2, 8), out_dtype=dtypes.int32), TypeError, "out_dtype"),
    (lambda: matmul(empty(4, 2), empty(2, 8), epilogue=lambda x: x), tk.KernelError, r"must take \(x, row, col\)"),
    (lambda: quantize_fp8(empty(4)), ValueError, "must be a matrix"),
])
def test_wrong_calls(cpu, call, problem, words):
    with pytest.raises(problem, match=words):
        call()
