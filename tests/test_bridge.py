"""Each of tinygrad's traps for custom kernels, met with a user's own kernel."""
import numpy as np
import pytest

import tinytk as tk

from .support import F32, array, error, kernels_run, randn, running_on, tensor

# isort: split
from tinygrad import Tensor, TinyJit, Variable, function

DEVICES = ("CPU:0", "CPU:1")


def tiles(ker, x):
    return ker.work(x.shape[0], tk.blocks(x.shape[1], 16), tk.blocks(x.shape[2], 16))


def of_batch(x, here):
    return x[here[0] if x.shape[0] > 1 else 0, *here[1:]]


@tk.kernel(independent=1)
def pair(ker, grown, product, a, b):
    """Two outputs of one shape. b may be broadcast over the batch."""
    for here in tiles(ker, a):
        grown[here], product[here] = tk.exp(a[here]), ker.load(a[here], wide=True) * of_batch(b, here)


@tk.kernel(independent=1)
def pair_backward(ker, da, db, grown_grad, product_grad, grown, a, b):
    for here in tiles(ker, a):
        da[here] = grown_grad[here] * grown[here] + product_grad[here] * of_batch(b, here)
        of_batch(db, here).atomic_add(product_grad[here] * a[here])


@pair.gradient
def _(grads, grown, product, a, b):
    given = (grads.get(name, grown.const_like(0)) for name in ("grown", "product"))
    return dict(zip("ab", pair_backward(tk.Output.like(a), tk.Output.like(b, zeroed=True), *given, grown, a, b), strict=True))


def op(a, b):
    return pair(tk.Output.like(a), tk.Output.like(a), a, b)


def plain(a, b):
    return a.exp(), a * b


def results(run, a, b, wanted=None, use=(0, 1)):
    outputs = run(a, b)
    loss = sum((outputs[i] * outputs[i]).sum() * (i + 1) for i in use)
    found = *outputs, *loss.gradient(*(wanted or (a, b)))
    Tensor.realize(*(x for x in found if x.device is not None))
    return [array(x) for x in found]


def assert_same(got, want):
    assert max(error(x, y) for x, y in zip(got, want, strict=True)) < 1e-5


def inputs(*shape):
    return tensor(randn(*shape)), tensor(randn(*shape))


@pytest.mark.parametrize("use", [(0,), (1,), (0, 1)], ids=str)
def test_a_gradient_on_either_output_or_both(main_target, use):
    a, b = inputs(2, 5, 20)
    assert_same(results(op, a, b, use=use), results(plain, a, b, use=use))


def test_backward_alone_runs_forward_first(main_target):
    a, b = inputs(2, 5, 20)
    (grad,) = op(a, b)[0].sum().gradient(a)
    assert error(grad, np.exp(array(a))) < 1e-6


VIEWS = {
    "transposed": lambda x: x[:2, :8, :8].transpose(1, 2), "one of a stack": lambda x: x.reshape(2, 2, 12, 16)[1, :, :8, :8],
    "odd offset": lambda x: x.flatten()[1:129].reshape(2, 8, 8), "odd offset, contiguous": lambda x: x.flatten()[1:129].contiguous().reshape(2, 8, 8),
    "expanded": lambda x: x[:1, :8, :1].expand(2, 8, 8), "detached": lambda x: x[:2, :8, :8].detach(),
}
COPIED = {
    "flipped": lambda x: x[:2, :8, :8].flip(1), "strided": lambda x: x[::2, :8, ::2], "padded": lambda x: x[:2, :7, :8].pad((0, 0, 1, 0)),
    "computed": lambda x: (x * 0.5).transpose(1, 2)[:2, :8, :8],
    "bitcast slice": lambda x: x.flatten()[3:131].bitcast("int32").bitcast("float32").reshape(2, 8, 8),
    "assigned slice": lambda x: x.detach().clone().realize()[2:, 4:, 8:].assign(x[:2, :8, :8].detach()).detach(),
    "constant": lambda x: Tensor(0.5).expand(2, 8, 8).float(),
}


def for_tinygrad(name):
    """Its own kernels crash on an unaligned pointer."""
    return (VIEWS | COPIED)[name.removesuffix(", contiguous")]


@pytest.mark.parametrize("name", [*VIEWS, *COPIED])
def test_views(main_target, name):
    whole, b = tensor(randn(4, 12, 16)), tensor(randn(2, 8, 8))
    view = (VIEWS | COPIED)[name]
    if name in VIEWS:
        assert kernels_run(*op(view(whole), b)) == ["tk_pair"]
    a, same = view(whole), for_tinygrad(name)(whole)
    got, want = (results(run, x, b, (whole, b) + (x,) * (name in VIEWS)) for run, x in ((op, a), (plain, same)))
    assert_same(got, want)


def test_a_slice_whose_tensor_is_realized_after_the_call(simulated):
    values = randn(70).astype(np.float32)
    for whole in Tensor(values), Tensor(values) * 1.5:
        part = whole[1:65].contiguous().reshape(1, 8, 8)
        product = op(part, part)[1]
        whole.realize()
        assert error(product, array(whole)[1:65].reshape(1, 8, 8)**2) < 1e-6


def test_a_transposed_gradient_costs_no_copy(main_target):
    a, b = inputs(2, 8, 8)
    grown, product = op(a, b)
    grads = product.gradient(a, gradient=b.transpose(1, 2))
    assert kernels_run(*grads).count("tk_pair_backward") == 1 and error(grads[0], array(b).swapaxes(1, 2) * array(b)) < 1e-6


def test_backward_fills_grad(main_target):
    a, b = inputs(2, 8, 8)
    view = a.transpose(1, 2)
    op(view, b)[1].sum().backward()
    assert error(view.grad, array(b)) < 1e-6 and error(a.grad, array(b).swapaxes(1, 2)) < 1e-6


def test_a_call_is_lazy_and_leaves_its_inputs_alone(main_target, capsys):
    a, b = inputs(1, 4, 4)
    before, (grown, _) = array(a).copy(), op(a, b)
    assert not grown.uop.is_realized
    grown.realize()
    assert np.array_equal(array(a), before) and capsys.readouterr() == ("", "")


def test_jit_orders_kernels_and_zeroes_accumulators_on_every_replay(main_target):
    def chained(run):
        def step(a, b):
            _, product = run(run(a * 0.5, b)[1] + 1, b)
            return product, *product.sum().gradient(a, b)
        return step

    jitted = TinyJit(chained(op))
    for _ in range(4):
        a, b = inputs(2, 5, 20)
        assert_same([array(x) for x in jitted(a, b)], [array(x) for x in chained(plain)(a, b)])


def test_the_program_names_what_it_reads_and_writes(main_target):
    a, b = inputs(1, 4, 4)
    (call,) = Tensor.linear_with_vars(*op(a, b))[0].src
    info = call.src[0].arg
    assert info.globals == tuple(range(len(call.src) - 1)) and {0, 1} <= set(info.outs) and info.ins == (2, 3)


@pytest.mark.parametrize("options", [{}, {"precompile": True}, {"precompile": True, "precompile_backward": True}], ids=str)
@pytest.mark.parametrize("name", ["plain", "transposed", "odd offset, contiguous"])
def test_inside_a_function(main_target, options, name):
    whole, b = tensor(randn(4, 12, 16)), tensor(randn(2, 8, 8))
    a, same = [tensor(randn(2, 8, 8))] * 2 if name == "plain" else (VIEWS[name](whole), for_tinygrad(name)(whole))

    def layer(run):
        return lambda a, b: tuple(x + 1 for x in run(run(a, b)[1], b * 2))

    wanted = a if name == "plain" else whole, b
    assert_same(results(function(**options)(layer(op)), a, b, wanted), results(layer(plain), same, b, wanted))


def test_symbolic_lengths_compile_once(main_target):
    a, b = inputs(2, 40, 8)
    step = TinyJit(lambda n: op(a[:, :n], b[:, :n] * 2)[1].sum(1))
    for n in 3, 40, 17, 1:
        assert error(step(Variable("n", 1, 40).bind(n)), (2 * array(a) * array(b))[:, :n].sum(1)) < 1e-5


@pytest.mark.parametrize("run", ["cpu", "sim:sm_90"])
@pytest.mark.parametrize("b_shape, b_axis", [((4, 5, 8), 0), ((4, 5, 8), None), ((1, 5, 8), None)], ids=str)
def test_sharded_by_batch(run, b_shape, b_axis):
    with running_on(run):
        a, b = tensor(randn(4, 8, 5)), tensor(randn(*b_shape))
        sharded = a.shard(DEVICES, 0).realize().transpose(1, 2), b.shard(DEVICES, b_axis).realize()
        assert op(*sharded)[0].uop.axis == 0
        assert_same(results(op, *sharded), results(plain, a.transpose(1, 2), b))


@pytest.mark.parametrize("axis", [None, 1])
def test_a_gradient_that_arrives_sharded_another_way(cpu, axis):
    a, b = inputs(2, 4, 8)
    sharded = a.shard(DEVICES, 0).realize()
    (grad,) = op(sharded, sharded)[0].gradient(sharded, gradient=b.shard(DEVICES, axis).realize())
    assert grad.uop.axis == 0 and error(grad, np.exp(array(a)) * array(b)) < 1e-6


def test_other_sharding_is_refused(cpu):
    a, b = (x.shard(DEVICES, axis) for x, axis in zip(inputs(2, 4, 8), (0, 1), strict=True))
    with pytest.raises(ValueError, match="b, of shape .* is sharded along axis 1"):
        op(a, b)
    with pytest.raises(ValueError, match="can divide it along none"):
        tk.kernel(pair.__wrapped__)(tk.Output.like(a), tk.Output.like(a), a, a)


def test_wrong_calls(cpu):
    a, out = tensor(randn(1, 4, 4)), tk.Output((1, 4, 4), F32)
    for arguments, options, words in [
            ((out, out, a), {}, "missing a required argument: 'b'"), ((out, out, a, "3"), {}, "b must be a Tensor"), ((a,) * 4, {}, "at least one"),
            ((out, out, a), {"b": a}, "Pass tensors by position"), ((out, out, a), {"b": []}, "must be hashable")]:
        with pytest.raises(TypeError, match=words):
            pair(*arguments, **options)
    with pytest.raises(RuntimeError, match="pair_backward has no gradient"):
        pair_backward(out, tk.Output((1, 4, 4), F32, zeroed=True), a, a, a, a, a)[0].sum().gradient(a)


def test_placement_looks_under_views(cpu):
    x = tensor(randn(4, 6))
    assert tk.placement(x[1:, 2:].T) == tk.Placement(strides=(1, 6), offset=8)
    assert tk.placement(x.expand(3, 4, 6)) == tk.Placement(strides=(0, 6, 1), offset=0)
    assert tk.placement(x.T + 1) == tk.Placement(strides=(4, 1), offset=0)
    with pytest.raises(TypeError, match="placement takes a Tensor, got ndarray"):
        tk.placement(randn(2))


def test_the_source_can_be_read(cpu):
    a = tensor(randn(1, 4, 4))
    assert "void tk_pair(" in pair.source(tk.Output.like(a), tk.Output.like(a), a, a)


def test_a_kernel_that_runs_again_starts_its_sums_from_zero(main_target):
    """Its outputs are not tied together, since it has a gradient."""
    @tk.kernel
    def copy_and_sum(ker, copy, total, x):
        copy.store(x)
        total.atomic_add(x)

    copy_and_sum.gradient(lambda grads, *_: {"x": sum(grads.values())})
    x = tensor(randn(16, 16))
    copy, total = copy_and_sum(tk.Output.like(x), tk.Output.like(x, zeroed=True), x)
    assert np.array_equal(array(copy.realize()), array(x)) and np.array_equal(array(total), array(x))


def test_a_pruned_jit_zeroes_an_output_at_every_call(native):
    @tk.kernel
    def add_rows(ker, total, x):
        for row in ker.work(x.shape[0]):
            total[:].atomic_add(ker.load(x[row, None]))

    step = TinyJit(lambda x: add_rows(tk.Output((1, 16), F32, zeroed=True), x)[0].realize(), prune=True)
    for x in randn(4, 8, 16):
        assert error(step(tensor(x)), x.sum(0, keepdims=True)) < 1e-6
