"""Gradients that belong to an op, and tensors that travel in groups."""
from typing import Any, NamedTuple

import numpy as np
import pytest

import tinytk as tk

from .support import F32, array, error, kernels_run, randn, tensor
from .test_bridge import DEVICES, assert_same, inputs, op, plain, results, tiles

# isort: split
from tinygrad import Tensor, TinyJit, Variable, function


class Pair(NamedTuple):
    first: Any
    second: Any


@tk.kernel(independent=1)
def exponentiate(ker, out, x):
    for here in tiles(ker, x):
        out[here] = tk.exp(x[here])


@tk.kernel(independent=1)
def multiply(ker, out, factors, *, scale=1.0):
    for here in tiles(ker, factors.first):
        out.first[here] = factors.first[here] * factors.second[here] * scale
        if out.second is not None:
            out.second[here] = factors.second[here]


def product(a, b, scale=1.0):
    return multiply(Pair(tk.Output.like(a), None), Pair(a, b), scale=scale)[0].first


@tk.op
def grown_and_scaled(a, b, *, scale=1.0):
    """Two kernels, two named results, and saved values of each kind."""
    (grown,) = exponentiate(tk.Output.like(a), a)
    return Pair(grown, product(a, b, scale)), {"grown": grown, "inputs": Pair(a, b), "rank": a.ndim}


@grown_and_scaled.gradient
def _(grads, saved, *, scale):
    assert saved["rank"] == 3
    a, b = saved["inputs"]
    terms = [product(grad, other, factor) for grad, other, factor in ((grads.first, saved["grown"], 1.0), (grads.second, b, scale)) if grad is not None]
    return {"a": sum(terms), "b": None if grads.second is None else product(grads.second, a, scale)}


OPS = pytest.mark.parametrize("run", [grown_and_scaled, op], ids=["op", "kernel"])


@pytest.mark.parametrize("use", [(0,), (1,), (0, 1)], ids=str)
def test_a_gradient_on_either_result_or_both(main_target, use):
    a, b = inputs(2, 5, 20)
    got = results(lambda a, b: grown_and_scaled(a, b=b, scale=3.0), a, b, use=use)
    assert_same(got, results(lambda a, b: (a.exp(), 3 * a * b), a, b, use=use))


@OPS
@pytest.mark.parametrize("read", ["loss", "result", "sibling"])
def test_reading_a_value_first_leaves_the_gradient_whole(main_target, run, read):
    weight, b = inputs(2, 5, 20)

    def gradient(run):
        h = (weight * 0.5).transpose(1, 2)
        grown, other = run(h, b.transpose(1, 2))
        loss = (h + grown).square().mean()
        {"loss": loss.item, "result": grown.numpy, "sibling": other.realize}[read]()
        return array(loss.gradient(weight)[0]), array(grown), array(grown.realize())

    assert_same(gradient(run), gradient(plain))


def test_forward_does_not_run_again_after_the_loss_is_read(cpu):
    a, b = inputs(2, 5, 20)
    loss = grown_and_scaled(a, b).first.square().sum()
    loss.item()
    assert "tk_exponentiate" not in kernels_run(*loss.gradient(a))


def test_outputs_realized_apart_come_from_one_run(main_target):
    a, b = inputs(2, 5, 20)
    want, (grown, other) = array(a) * array(b), op(a, b)
    assert kernels_run(grown) == ["tk_pair"]
    a.assign(a + 1).realize()
    assert error(other, want) < 1e-6 and error(grown, np.exp(array(a) - 1)) < 1e-5


def test_realizing_a_result_copies_nothing_and_runs_only_what_it_needs(main_target):
    a, b = inputs(2, 5, 20)
    assert kernels_run(grown_and_scaled(a, b).second.transpose(1, 2)) == ["tk_multiply"]
    assert kernels_run(grown_and_scaled(a, b).first.contiguous()) == ["tk_exponentiate"]
    assert kernels_run(grown_and_scaled(grown_and_scaled(a, b).first[:, 1:], b[:, 1:]).first) == ["tk_exponentiate"] * 2


@pytest.mark.parametrize("options", [{}, {"precompile": True}, {"precompile": True, "precompile_backward": True}], ids=str)
def test_inside_a_function(cpu, options):
    a, b = inputs(2, 8, 8)

    def layer(run):
        return lambda a, b: tuple(x + 1 for x in run(run(a, b)[1], b * 2))

    assert_same(results(function(**options)(layer(grown_and_scaled)), a.transpose(1, 2), b), results(layer(plain), a.transpose(1, 2), b))


def test_under_the_jit_with_a_symbolic_length(cpu):
    a, b = inputs(2, 40, 8)

    def step(n):
        part = a[:, :n]
        return grown_and_scaled(part, b[:, :n]).second.sum().gradient(part)[0].sum(1).realize()

    jitted = TinyJit(step)
    for n in 3, 40, 17, 1:
        assert error(jitted(Variable("n", 1, 40).bind(n)), array(b)[:, :n].sum(1)) < 1e-6


def test_sharded(cpu):
    a, b = inputs(4, 5, 8)
    assert_same(results(grown_and_scaled, *(x.shard(DEVICES, 0).realize() for x in (a, b))), results(plain, a, b))


def test_a_group_of_inputs_gets_a_group_of_gradients(cpu):
    @tk.op
    def times(factors):
        return product(*factors), factors

    times.gradient(lambda grad, factors: {"factors": Pair(product(grad, factors.second), product(grad, factors.first))})
    a, b = inputs(1, 4, 4)
    assert_same([array(x) for x in times(Pair(a, b)).sum().gradient(a, b)], [array(b), array(a)])


def test_a_second_derivative_is_right_or_refused(cpu):
    @tk.op
    def exp(x):
        (y,) = exponentiate(tk.Output.like(x), x)
        return y, y

    exp.gradient(lambda grad, y: {"x": grad * y})
    a, b = inputs(1, 4, 4)
    assert error(exp(a).sum().gradient(a)[0].sum().gradient(a)[0], np.exp(array(a))) < 1e-6
    penalty = grown_and_scaled(a, b).first.sum().gradient(a)[0].square().sum()
    penalty.item()
    with pytest.raises(RuntimeError, match="multiply has no gradient"):
        penalty.gradient(a)


def test_a_kernel_without_a_gradient_is_data_once_it_is_read(cpu):
    @tk.kernel
    def doubled(ker, out, x):
        out.store(x * 2)

    x, w = tensor(randn(4, 4)), tensor(randn(4, 4))
    (y,) = doubled(tk.Output.like(x), x)
    read = y.numpy()
    with pytest.warns(UserWarning, match="doubled has no gradient"):
        (y * w).sum().backward()
    assert np.array_equal(array(w.grad), read)


def test_wrong_ops(cpu):
    a = tensor(randn(1, 4, 4))
    with pytest.raises(TypeError, match="must return a pair"):
        tk.op(lambda x: x)(a)
    with pytest.raises(TypeError, match="w is keyword-only"):
        tk.op(lambda x, *, w: (x * w, None))(a, w=a)
    with pytest.raises(TypeError, match="must be hashable"):
        tk.op(lambda x: (x * 2, {1, 2}))(a)
    with pytest.raises(TypeError, match="factors must be a Tensor"):
        multiply(Pair(tk.Output((1, 4, 4), F32), None), Pair(a, "2"))
    double = tk.op(lambda x: (x * 2, None))
    with pytest.raises(RuntimeError, match="has no gradient"):
        double(a).sum().gradient(a)
    for returned, kind, words in ({"y": a}, TypeError, "keys among"), ({"x": Tensor.zeros(3)}, ValueError, "gave x the shape"):
        double.gradient(lambda grad, saved: returned)
        with pytest.raises(kind, match=words):
            double(a).sum().gradient(a)
