"""Lengths are run-time values: a new one compiles nothing, and a symbolic one costs what its real value does."""
import collections

import numpy as np
import pytest

from tinytk.bridge import program
from tinytk.kernels import (
    causal_conv1d,
    delta_rule,
    flash_attention,
    hgrn,
    linear_attention,
    matmul,
    path_attention,
    swiglu,
)

from .support import BF16, F32, array, error, launched, randn, tensor, traced

# isort: split
from tinygrad import Tensor, TinyJit, UOp, schedule
from tinygrad.uop.ops import sym_infer

T = None  # stands for the length in a shape
# Each op, and its inputs' shapes.
OPS = {
    "attention": (lambda q, k, v: flash_attention(q, k, v, is_causal=True), [(1, 2, T, 32)] * 3),
    "hgrn": (lambda x, g: hgrn(x, g)[0], [(1, T, 32)] * 2),
    "linear": (lambda q, k, v, g: linear_attention(q, k, v, g=g)[0], [(1, 1, T, 32)] * 3 + [(1, 1, T)]),
    "path": (lambda q, k, v, w, beta, g: path_attention(q, k, v, w, beta, g)[0], [(1, 1, T, 32)] * 4 + [(1, 1, T)] * 2),
    "delta": (lambda q, k, v, beta, g: delta_rule(q, k, v, beta, g)[0], [(1, 1, T, 16)] * 3 + [(1, 1, T)] * 2),
    "conv": (lambda x, weight: causal_conv1d(x, weight)[0], [(1, T, 32), (32, 2)]),
    "swiglu": (swiglu, [(2, T, 3, 16)] * 2),
    "matmul": (matmul, [(2, T, 96), (96, 80)]),
}


def sized(shape, length):
    return tuple(length if size is T else size for size in shape)


def with_gradients(op, inputs):
    out = op(*inputs)
    return [out, *out.gradient(*inputs, gradient=out.detach())]


def launches(name, length, shapes=None, target="sm_90"):
    op, usual = OPS[name]
    longest = length.vmax if isinstance(length, UOp) else length
    return launched(target, lambda: with_gradients(op, [Tensor.empty(sized(x, longest), dtype=BF16).shrink_to(sized(x, length)) for x in shapes or usual]))


@pytest.mark.parametrize("name", OPS)
def test_a_symbolic_length_gives_what_a_plain_one_does(main_target, name):
    if name == "delta" and not main_target.is_gpu:
        pytest.skip("its five kernels are slow to compile, and the simulator runs the same source")
    op, shapes = OPS[name]
    longest = 1102 if name in ("linear", "hgrn") else 302
    values = [-abs(randn(*sized(shape, longest))) * 0.2 for shape in shapes]

    if name == "path":
        values[4] *= -1  # beta
    if name == "delta":
        values[3] *= -1

    @TinyJit
    def step(length, *whole):
        results = with_gradients(op, [x.shrink_to(sized(shape, length)) for x, shape in zip(whole, shapes, strict=True)])
        return [x.pad_to(x.max_shape).contiguous().realize() for x in results]

    for length in 2, 70, longest, 262:
        real = [tuple(map(slice, sized(shape, length))) for shape in shapes]
        poisoned = [np.full(x.shape, np.nan) for x in values]
        for x, value, part in zip(poisoned, values, real, strict=True):
            x[part] = value[part]
        got = step(UOp.variable("length", 1, longest).bind(length), *map(tensor, poisoned))
        want = with_gradients(op, [tensor(x[part]) for x, part in zip(values, real, strict=True)])
        for found, wanted in zip(got, want, strict=True):
            assert error(array(found)[tuple(map(slice, wanted.shape))], array(wanted)) < 1e-2, length


@pytest.mark.parametrize("name", ["hgrn", "linear"])
@pytest.mark.parametrize("length", [40, 1100])
def test_symbolic_lengths_with_states_and_packing(main_target, name, length):
    op, state = (hgrn, (3, 32)) if name == "hgrn" else (lambda q, k, v, g, **options: linear_attention(q, k, v, g=g, **options), (3, 1, 32, 32))
    whole, initial = [tensor(-abs(randn(*sized(shape, 1200))) * 0.1) for shape in OPS[name][1]], tensor(randn(*state))

    def results(size):
        inputs = [x.shrink_to(sized(shape, size)) for x, shape in zip(whole, OPS[name][1], strict=True)]
        o, final = op(*inputs, initial_state=initial, output_final_state=True, cu_seqlens=[0, 7, 7, length - 3])
        return [o.sum(-2), final, *(o.sum() + final.sum()).gradient(initial, whole[0])]

    for got, want in zip(results(UOp.variable("length", 1, 1200).bind(length)), results(length), strict=True):
        assert error(got, array(want)) < 1e-2


@pytest.mark.parametrize("name, shapes", [
    *((name, None) for name in OPS), ("attention", [(4, 16, T, 64)] * 3), ("attention", [(1, 8, 1, 128), (1, 2, T, 128), (1, 2, T, 128)]),
    ("hgrn", [(2, T, 1024)] * 2), ("matmul", [(T, 4096), (4096, 4096)]), ("matmul", [(T, 768), (768, 3072)]), ("matmul", [(T, 256), (256, 256)]),
], ids=str)
def test_many_lengths_need_few_kernels(name, shapes):
    lengths = {*range(1, 10), *(2**power + extra for power in range(4, 13) for extra in (0, 1, 4)), 3000, 5000, 6001, 8192}
    kernels = {kernel for length in lengths for kernel, _, _ in launches(name, length, shapes)}
    assert max(collections.Counter(kernel.function for kernel in kernels).values()) <= 12


@pytest.mark.parametrize("name", OPS)
def test_a_new_batch_size_compiles_nothing(name):
    first, second = ([kernel for kernel, _, _ in launches(name, 200, [(batch, *x[1:]) if T in x else x for x in OPS[name][1]])] for batch in (2, 3))
    assert first == second


def test_a_new_number_of_packed_sequences_compiles_nothing():
    def calls(bounds):
        q = Tensor.empty(1, 2, 100, 32)
        flash_attention(q, q, q, cu_seqlens=bounds), path_attention(q, q, q, q, q[..., 0], cu_seqlens=bounds)
        linear_attention(q, q, q, cu_seqlens=bounds), hgrn(q[:, 0], q[:, 0], cu_seqlens=bounds)

    def kernels(bounds):
        return traced("sm_90", lambda: calls(bounds))

    assert kernels([0, 5, 100]) == kernels([0, 5, 9, 20, 30, 99])


@pytest.mark.parametrize("name", OPS)
def test_jobs_follow_the_real_length(name):
    def blocks(length):
        total = 0
        for kernel, _, numbers in launches(name, length, target="sm_80"):
            values = [sym_infer(x.unbind_all()[0], {"length": 64}) if isinstance(x, UOp) else x for x in numbers]
            total += program.trace(kernel).grid.launched(dict(enumerate(values)))
        return total

    assert blocks(UOp.variable("length", 1, 4096).bind(64)) <= 2 * blocks(64) + 4 < blocks(4096)


def test_new_lengths_do_not_fill_tinygrads_schedule_cache(cpu):
    before = len(schedule.schedule_cache)
    for length in range(2, 300):
        swiglu(Tensor.empty(length, 16, dtype=F32)).realize()
    assert len(schedule.schedule_cache) - before <= 130


@pytest.mark.parametrize("length", [0, 70])
def test_matmul_with_a_symbolic_axis_among_its_batches(main_target, length):
    x, w = randn(2, 90, 3, 40), randn(40, 24)
    whole, weight = tensor(x), tensor(w)
    out = matmul(whole[:, : UOp.variable("length", 0, 90).bind(length)], weight)
    dx, dw = out.square().sum().gradient(whole, weight)
    x[:, length:] = 0
    assert error(dx, 2 * x @ w @ w.T) < 1e-2 and error(dw, 2 * np.einsum("btha,bthc->ac", x, x @ w)) < 1e-2


@pytest.mark.parametrize("op, shapes, dtype", [
    (matmul, [(T, 1024), (1024, 1024)], F32),
    (lambda q, k, v, g: linear_attention(q, k, v, g=g, normalize=True)[0], [(1, 2, T, 256)] * 3 + [(1, 2, T)], BF16),
], ids=["float32 matmul", "normalized linear attention"])
def test_options_that_multiply_the_variants_stay_within_twelve(op, shapes, dtype):
    def calls():
        for length in 1, 2, 8, 20, 65, 256, 1024, 1025, 1028, 2048, 4096, 8192:
            with_gradients(op, [Tensor.empty(sized(shape, length), dtype=dtype) for shape in shapes])

    assert max(collections.Counter(kernel.function for kernel in traced("sm_90", calls)).values()) <= 12
