"""What a call passes at run time: numbers, lengths, and tensors to update in place."""
import pickle
from unittest import mock

import numpy as np
import pytest

import tinytk as tk

from .support import F32, array, computed, error, exactly, kernels_run, randn, tensor, traced

# isort: split
from tinygrad import Context, Tensor, TinyJit, UOp, dtypes, function
from tinygrad.engine import realize
from tinygrad.engine.jit import GraphRunner


@tk.kernel(runtime=(0,))
def scale(ker, out, x, factor):
    for rows in ker.work(tk.blocks(x.shape[0], 16)):
        out[rows] = x[rows] * factor


@tk.kernel(independent=1, runtime=(0,))
def add_to_row(ker, cache, row, position):
    for batch in ker.work(cache.shape[0]):
        cache[batch, position] += row[batch]


@tk.kernel
def add(ker, total, x):
    total += x


def test_numbers_of_each_kind(target):
    def numbers(ker, floats, whole, rate, count, large, flag):
        floats[0], whole[0], whole[1], whole[2] = rate, count, large, tk.where(flag, 7, 8)
        whole[3], whole[4] = ker.variable(large), tk.where(ker.zeros(1, 1) == 0, large, 0)

    floats, whole = computed(numbers, [((1,), F32), ((5,), dtypes.int64)], 0.1, np.int32(-5), 2**40, np.False_, compiles=True)
    assert floats[0] == np.float32(0.1) and whole.tolist() == [-5, 2**40, 8, 2**40, 2**40]


def test_new_numbers_and_lengths_compile_nothing():
    def calls():
        for length, factor in (2, 0.5), (100, 2.0), (7777, -1e-3):
            x = Tensor.empty(length, 32)
            scale(tk.Output.like(x), x, factor)

    assert len(traced("sm_90", calls)) == 1


def test_a_kernel_that_does_not_opt_in_sees_python_ints(cpu):
    def shapes(ker, out, x):
        out[0] = type(x.shape[0]) is int and type(x.shape[1]) is int

    assert computed(shapes, ((1,), dtypes.bool), randn(5, 3))[0]


@pytest.mark.parametrize("length", [0, 1, 37])
def test_run_time_lengths_and_strides(target, length):
    x = randn(40, 3, 8).astype(np.float32)
    assert np.array_equal(computed(scale, ((length, 8), F32), exactly(x)[2 : 2 + length, 1], 2.0), x[2 : 2 + length, 1] * 2)


def test_symbolic_lengths_and_positions_under_the_jit(main_target):
    x, cache = tensor(randn(50, 8)), Tensor.zeros(1, 50, 8).contiguous().realize()

    @TinyJit
    def step(x, length):
        (scaled,) = scale(tk.Output((length, 8), F32), x[:length], length + 1)
        add_to_row(tk.InPlace(cache), scaled.sum(0, keepdim=True), length - 1)
        return cache.realize()

    want = np.zeros((50, 8))
    for turn, length in enumerate([3, 17, 50, 1, 33]):
        if turn == 4 and not main_target.simulated:
            step = pickle.loads(pickle.dumps(step))
        got = step(x, UOp.variable("length", 1, 50).bind(length))
        want[length - 1] += array(x)[:length].sum(0) * (length + 1)
        np.testing.assert_allclose(array(got)[0], want, rtol=1e-4, atol=1e-4)


def test_an_update_in_place_is_ordered_as_assign_is(main_target):
    start = np.arange(24.0).reshape(2, 3, 4)
    cache, row = tensor(start), tensor(np.ones((2, 4)))
    view, buffer = cache[1], cache.uop.base.buffer
    before = (cache * 1).contiguous()
    for position in 0, 2, 0:
        assert add_to_row(tk.InPlace(cache), row, position)[0] is cache
    after = cache * 1
    Tensor.realize(before, after)
    want = start + np.array([2, 0, 1])[:, None]
    assert np.array_equal(array(before), start) and np.array_equal(array(after), want)
    assert np.array_equal(array(view), want[1]) and np.array_equal(array(cache), want) and cache.uop.base.buffer is buffer


def test_views_lazy_tensors_and_shards_are_updated(cpu):
    row = tensor(np.ones((2, 4)))
    whole, lazy, constant, other = tensor(np.zeros((2, 5, 4))), tensor(np.ones((2, 3, 4))) * 2, Tensor.zeros(2, 3, 4), Tensor.zeros(2, 3, 4)
    sharded = tensor(np.zeros((2, 3, 4))).shard(("CPU:0", "CPU:1"), 0).realize()
    for cache in whole[:, 2:], lazy, constant:
        add_to_row(tk.InPlace(cache), row, 1)
    add_to_row(tk.InPlace(sharded), row.shard(sharded.device, 0), 2)
    assert [array(x)[1, :, 0].tolist() for x in (whole, lazy, constant, other, sharded)] == [[0, 0, 0, 1, 0], [2, 3, 2], [0, 1, 0], [0, 0, 0], [0, 0, 1]]


def test_an_update_copies_nothing_and_works_inside_a_function(cpu):
    cache, row = tensor(np.zeros((2, 3, 4))), tensor(np.ones((2, 4)))
    assert kernels_run(*add_to_row(tk.InPlace(cache), row, 1)) == ["tk_add_to_row"]
    total = function(lambda cache, row: add_to_row(tk.InPlace(cache), row, 2)[0].sum())(cache, row)
    assert total.item() == 16 and array(cache)[0, :, 0].tolist() == [0, 1, 1]


def test_updates_that_cannot_be_made(cpu):
    cache, row = tensor(np.zeros((2, 3, 4))), tensor(np.ones((2, 4)))
    for given, other, words in (cache[:, :1].expand(2, 3, 4), row, "cannot be updated in place"), (cache.flip(1), row, "cannot be updated"), (cache, cache[:, 0], "overlap"):
        with pytest.raises(ValueError, match=words):
            add_to_row(tk.InPlace(given), other, 0)
    with pytest.raises(RuntimeError, match="updated in place has no gradient"):
        add_to_row(tk.InPlace(cache), row, 0)[0].sum().gradient(row)
    with pytest.raises(TypeError, match="runtime must name parameters"):
        tk.kernel(runtime={"y": (0,)})(lambda ker, x: None)


def test_a_graph_is_built_with_no_empty_grid():
    """As tinygrad's CUDA graph is: with every Variable at 0. The lazy input is tinygrad's own kernel."""
    grids, build = [], GraphRunner.__init__

    def like_cudas(graph, *given, **named):
        build(graph, *given, **named)
        grids.extend(program.arg.launch_dims(dict.fromkeys(graph.vars, 0))[0] for _, program, *_ in graph.calls)

    step = TinyJit(lambda x, length: scale(tk.Output((length, 8), F32), x[:length] + 1, 2.0)[0].realize())
    with Context(DEV="NULL"), tk.use_target("sm_80"), mock.patch.object(GraphRunner, "__init__", like_cudas):
        for length in 20, 5:
            step(Tensor.empty(60, 8), UOp.variable("length", 1, 50).bind(length))
    assert len(grids) == 2 and all(map(all, grids))


def test_a_launch_without_jobs_is_left_out_of_the_graph():
    @TinyJit
    def step(x, length):
        rows = length.maximum(10) - 10
        return Tensor.realize(*(scale(tk.Output((size, 8), F32), x[:size], 2.0)[0] for size in (length, rows, length + 1)))

    sizes, run = [], realize.exec_graph
    with Context(DEV="NULL"), tk.use_target("sm_80"), mock.patch.object(realize, "exec_graph", lambda *given: sizes.append(len(given[2].src[0].src)) or run(*given)):
        x = Tensor.empty(60, 8)
        for length in 20, 5, 5, 30, 10:
            step(x, UOp.variable("length", 1, 50).bind(length))
    assert sizes == [2, 2, 3, 2]


@pytest.mark.parametrize("shape", [(4,), (2, 2)], ids=str)
@pytest.mark.parametrize("precompile", [False, True])
def test_an_update_inside_a_function_happens_once(cpu, shape, precompile):
    @function(precompile=precompile)
    def counted(count, step):
        scratch = step * 2
        add(tk.InPlace(scratch), step)
        return add(tk.InPlace(count), scratch)[0].max() + 0.5

    count, step = tensor(np.zeros(shape)), tensor(np.ones(shape))
    jitted = TinyJit(lambda count, step: counted(count, step).contiguous().realize())
    assert [jitted(count, step).item() for _ in range(4)] == [3.5, 6.5, 9.5, 12.5] and (array(count) == 12).all()


def test_an_update_leaves_an_equal_expression_alone(cpu):
    ones = tensor(np.ones(4))
    mean, square = ones * 0, ones * 0
    add(tk.InPlace(mean), ones)
    assert (array(mean) == 1).all() and (array(square) == 0).all()
    with pytest.raises(ValueError, match="through a bitcast"):
        add(tk.InPlace(ones.bitcast(dtypes.int32)), square)


def test_a_lazy_input_of_symbolic_length_may_be_empty(main_target):
    x = tensor(randn(50, 8))
    step = TinyJit(lambda length: scale(tk.Output((length, 8), F32), x[:length] + 1, 2.0)[0].sum(0).realize())
    for length in 0, 7, 0, 50:
        assert error(step(UOp.variable("length", 0, 50).bind(length)), (2 * array(x)[:length] + 2).sum(0)) < 1e-5
