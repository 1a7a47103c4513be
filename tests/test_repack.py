"""On NVIDIA GPUs, an op first copies an operand that background loads could not take well."""
import functools
import re

import numpy as np
import pytest

from tinytk.bridge import program
from tinytk.kernels import flash_attention, matmul, repack
from tinytk.kernels.attention import reference as attention_reference
from tinytk.kernels.matmul import reference

from .support import BF16, F16, F32, GPU, array, check_op, kernels_run, launched, randn, running_on, tensor, traced
from .test_compiled import check
from .test_every_op import (
    DEVICES,
    OPTIONAL,
    assert_same,
    at_an_odd_offset,
    first_output,
    inputs_of,
    outputs_and_gradients,
    transposed,
)

# isort: split
from tinygrad import Tensor, TinyJit, UOp, function


def copy_at_any_size(monkeypatch):
    monkeypatch.setattr(repack, "_LEAST_WORK", 1)
    monkeypatch.setattr(repack, "_LEAST_TOKENS", 1)


@pytest.fixture(params=["sim:sm_90", *GPU[:1]])
def at_any_size(request, monkeypatch):
    copy_at_any_size(monkeypatch)
    with running_on(request.param):
        yield


def copies(operands, target="sm_90", op=matmul):
    found = ((kernel, numbers) for kernel, _, numbers in launched(target, lambda: op(*operands())) if kernel.function.__name__ == "repack")
    return list(dict.fromkeys(tuple(x if isinstance(x, int) else numbers[x.slot] for x in kernel.arguments[0].shape) for kernel, numbers in found))


def empty(*shape, dtype=BF16):
    return Tensor.empty(shape, dtype=dtype)


@pytest.mark.parametrize("operands, copied", [
    pytest.param(lambda: (empty(8192, 768), empty(768, 50304)), [], id="aligned"),
    pytest.param(lambda: (empty(8192, 768), empty(50257, 768).T), [], id="odd only across rows"),
    pytest.param(lambda: (empty(8192, 768), empty(768, 50304)[:, :50257]), [], id="padded already"),
    pytest.param(lambda: (empty(8192, 768), empty(768, 50257)), [(768, 50272)], id="odd rows"),
    pytest.param(lambda: (empty(8192, 50257).T, empty(8192, 768)), [(8192, 50272)], id="odd rows, transposed"),
    pytest.param(lambda: (empty(512, 1024)[:, 1:513], empty(512, 512)), [(512, 512)], id="odd offset"),
    pytest.param(lambda: (empty(512, 256, dtype=F32), empty(256, 512)), [(512, 256)], id="float32"),
    pytest.param(lambda: (empty(9000, 1000), empty(1000, 3000)), [(1000, 3008)], id="off sectors"),
    pytest.param(lambda: (empty(3, 4, 256, 64), empty(4, 64, 255)), [(1, 4, 64, 256)], id="broadcast"),
    pytest.param(lambda: (empty(35, 50), empty(50, 67)), [], id="small"),
    pytest.param(lambda: (empty(2**22, 2), empty(2, 2)), [(2, 16)], id="mostly padding"),
])
def test_which_operands_are_copied(operands, copied):
    assert copies(operands) == copied


@pytest.mark.parametrize("operands, copied", [
    pytest.param(lambda: [empty(1, 2, 512, 64)] * 3, [], id="16 bits"),
    pytest.param(lambda: [empty(1, heads, 512, 64, dtype=F32) for heads in (4, 2, 2)], [(1, 4, 512, 64), (1, 2, 512, 64)], id="float32"),
    pytest.param(lambda: [empty(1, 2, 512, dim) for dim in (64, 64, 36)], [(1, 2, 512, 48)], id="odd values"),
    pytest.param(lambda: [empty(1, 2, length, 64, dtype=F32) for length in (256, 65536, 65536)], [(1, 2, 256, 64)], id="a long cache"),
    pytest.param(lambda: [empty(64, 2, 128, 64, dtype=F32)] * 3, [], id="short"),
    pytest.param(lambda: [empty(1, 2, 512, 64, dtype=F32)[:, :, :UOp.variable("n", 1, 512).bind(300)]] * 3, [], id="symbolic"),
])
def test_which_of_attentions_operands_are_copied(operands, copied):
    assert copies(operands, op=flash_attention) == copied


@pytest.mark.parametrize("target, copied", [("sm_90", [(256, 512), (8192, 272)]), ("sm_80", [(256, 512)]), ("gfx1100", [(256, 512)])])
def test_only_hopper_minds_sectors(target, copied):
    assert [*copies(lambda: (empty(256, 511), empty(511, 256)), target), *copies(lambda: (empty(8192, 264), empty(264, 8192)), target)] == copied


@pytest.mark.parametrize("target", ["sm_90", "sm_80"])
def test_an_odd_product_loads_as_an_even_one_does(target):
    def background_loads(size):
        found = traced(target, lambda: matmul(empty(size, size, dtype=F32), empty(size, 4096)[:, :size]))
        check(found, target, products=True)
        return re.findall(r"cp\.async\.(?:cg|bulk\.tensor\S*shared::cluster)", program.render(found[-1]))

    assert background_loads(3001) == background_loads(3008) != []


@pytest.mark.parametrize("a, b, kinds, view", [
    ((2, 35, 50), (50, 67), (F16, F16), at_an_odd_offset), ((2, 1, 20, 24), (3, 24, 9), (F32, F32), transposed),
    ((40, 2999), (2999, 23), (BF16, F32), Tensor.contiguous), ((1, 300), (300, 17), (F32, F16), transposed)])
def test_copies_change_no_bit(at_any_size, monkeypatch, a, b, kinds, view):
    inputs = {"a": randn(*a), "b": randn(*b)}

    def results():
        (c,), grads = check_op(lambda a, b: matmul(view(a), view(b)), reference.matmul, inputs, dtypes_of=dict(zip("ab", kinds, strict=True)))
        return [array(x) for x in (c, *grads.values())]

    assert "tk_repack" in kernels_run(matmul(tensor(inputs["a"], kinds[0]), tensor(inputs["b"], kinds[1])))
    with_copies = results()
    monkeypatch.setattr(repack, "_LEAST_WORK", 2**62)
    assert all(map(np.array_equal, with_copies, results()))


@pytest.mark.parametrize("op, kinds, options", [
    ("flash_attention", (F32, F32, F32), {"cu_seqlens": [0, 9, 150]}), ("flash_attention", (F32, F16, F16), {}),
    ("flash_attention", (F16, BF16, F32), {"is_causal": True}), ("path_attention", (F32, F32, F32), {})], ids=str)
def test_copies_change_no_bit_of_attention(at_any_size, monkeypatch, op, kinds, options):
    run, kind = functools.partial(first_output(op), deterministic=True, **options), dict(zip("qkv", kinds, strict=True))
    tensors = {name: tensor(x, kind.get(name, F32)) for name, x in inputs_of(op, 1, 1, 150, 20, 7).items() if name != "g"}
    tensors["k"] = transposed(tensors["k"]).realize()
    assert "tk_repack" in kernels_run(run(**tensors))
    with_copies = outputs_and_gradients(run, tensors)
    monkeypatch.setattr(repack, "_LEAST_WORK", 2**62)
    assert all(map(np.array_equal, with_copies, outputs_and_gradients(run, tensors)))


@pytest.mark.parametrize("op, exact", [(flash_attention, attention_reference.flash_attention), (matmul, reference.matmul)])
def test_on_every_family(target, monkeypatch, op, exact):
    copy_at_any_size(monkeypatch)
    inputs = {name: x for name, x in inputs_of(op.__name__, 1, 2, 37, 19, 21).items() if name not in OPTIONAL["flash_attention"]}
    check_op(op, exact, inputs, F32)


def test_inside_a_function_and_a_jit(at_any_size):
    run = TinyJit(lambda a, b: matmul(a, b).realize())
    for _ in range(3):
        tensors = {"a": tensor(randn(2, 21, 19)), "b": tensor(randn(19, 23))}
        assert np.array_equal(array(run(*tensors.values())), array(matmul(**tensors)))
    assert_same(outputs_and_gradients(function(matmul), tensors), outputs_and_gradients(matmul, tensors))


@pytest.mark.parametrize("op, shapes, axes", [
    (matmul, [(19, 23)], (0, None)), (matmul, [(19, 23)], (1, None)), (matmul, [(2, 2, 19, 23)], (1, 1)), (matmul, [(2, 2, 19, 23)], (None, 0)),
    (flash_attention, [(2, 2, 30, 19)] * 2, (0, 0, 0)), (flash_attention, [(2, 1, 30, 19)] * 2, (1, None, None))])
def test_sharded(monkeypatch, op, shapes, axes):
    copy_at_any_size(monkeypatch)
    with running_on("sim:sm_90"):
        tensors = {name: tensor(randn(*shape)) for name, shape in zip("ab" if op is matmul else "qkv", [(2, 2, 21, 19), *shapes], strict=True)}
        sharded = {name: x.shard(DEVICES, axis).realize() for (name, x), axis in zip(tensors.items(), axes, strict=True)}
        assert_same(outputs_and_gradients(op, sharded), outputs_and_gradients(op, tensors))


@pytest.mark.parametrize("place", [lambda x: x.to(DEVICES[1]), lambda x: x.shard(DEVICES, 0)], ids=["second device", "sharded"])
def test_a_constant_follows_the_other_operands(monkeypatch, place):
    def results(x):
        return matmul(x, Tensor.eye(19)), flash_attention(x, x, x, return_lse=True, deterministic=True)[1].sum().gradient(x)[0]

    copy_at_any_size(monkeypatch)
    with running_on("sim:sm_90"):
        x = tensor(randn(2, 1, 21, 19))
        assert_same([array(y) for y in results(place(x).realize())], [array(y) for y in results(x)])


def test_the_gradient_of_a_sum_is_broadcast_along_both_axes(at_any_size):
    a, b = tensor(randn(21, 19), F16), tensor(randn(19, 23), F16)
    (grad,) = matmul(a, b).sum().gradient(a)
    assert kernels_run(grad).count("tk_repack") == 2
    np.testing.assert_allclose(array(grad), np.ones((21, 23)) @ array(b).T, rtol=1e-3, atol=1e-3)
