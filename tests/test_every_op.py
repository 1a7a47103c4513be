"""What is true of every op: any shapes, dtypes, views and options; inside @function; sharded; and on huge tensors."""
import functools
import importlib

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tinytk import kernels

from .support import BF16, F16, F32, GPU, array, check_op, error, kernels_run, randn, running_on, tensor

# isort: split
from tinygrad import Tensor, function

DEVICES = ("CPU:0", "CPU:1")
FOLDERS = {"flash_attention": "attention", "hgrn": "hgrn", "linear_attention": "linear_attention", "path_attention": "path",
           "swiglu": "swiglu", "matmul": "matmul", "delta_rule": "delta", "causal_conv1d": "conv"}


def gate(*shape):
    return -np.logaddexp(0, -randn(*shape) - 2)


def inputs_of(op, batch, heads, length, dim, value_dim):
    """All of an op's float inputs. The optional ones are those that OPTIONAL names."""
    q, k, v, w = (randn(batch, heads, length, size) for size in (dim, dim, value_dim, dim))
    keys = k / np.linalg.norm(k, axis=-1, keepdims=True)
    if op == "delta_rule":
        return {"q": q, "k": keys, "v": v, "beta": 1 + np.tanh(w[..., 0]), "g": gate(batch, heads, length),
                "initial_state": randn(batch, heads, dim, value_dim)}
    if op == "causal_conv1d":
        return {"x": q[:, 0], "weight": randn(dim, 2), "bias": randn(dim), "initial_state": randn(batch, 1, dim)}
    return {
        "flash_attention": {"q": q, "k": k, "v": v, "attn_mask": randn(1, heads, length, length), "sinks": randn(heads)},
        "hgrn": {"x": q[:, 0], "g": gate(batch, length, dim), "initial_state": randn(batch, dim)},
        "linear_attention": {"q": q, "k": k, "v": v, "initial_state": randn(batch, heads, dim, value_dim), "g": gate(batch, heads, length)},
        "path_attention": {"q": q, "k": k, "v": v, "w": w / np.linalg.norm(w, axis=-1, keepdims=True),
                           "beta": 1 + np.tanh(randn(batch, heads, length)), "g": gate(batch, heads, length)},
        "swiglu": {"x": q, "y": k}, "matmul": {"a": q, "b": randn(dim, value_dim)},
    }[op]


OPTIONAL = {"flash_attention": ["attn_mask", "sinks"], "hgrn": ["initial_state"], "linear_attention": ["initial_state", "g"], "path_attention": ["g"],
            "delta_rule": ["initial_state", "g"], "causal_conv1d": ["initial_state", "bias"]}
OPTIONS = {
    "flash_attention": {"is_causal": st.booleans(), "window": st.tuples(st.none() | st.integers(0, 90), st.none() | st.integers(0, 9)),
                        "softcap": st.just(5.0), "q_offset": st.integers(-3, 70), "return_lse": st.booleans(), "deterministic": st.booleans()},
    "hgrn": {"output_final_state": st.booleans()}, "linear_attention": {"output_final_state": st.booleans(), "scale": st.just(0.3)},
    "path_attention": {"deterministic": st.booleans()},
    "delta_rule": {"output_final_state": st.booleans(), "normalize_qk": st.booleans()},
    "causal_conv1d": {"output_final_state": st.booleans(), "silu": st.booleans()},
}


def transposed(x):
    return x.transpose(-1, -2).contiguous().transpose(-1, -2) if x.ndim > 1 else x


def at_an_odd_offset(x):
    return x if x.dtype == BF16 else x.flatten().pad((1, 2), value=float("nan")).contiguous()[1:-2].reshape(x.shape)


@pytest.mark.parametrize("run", ["cpu", "sim:sm_90", *GPU[:1]])
@pytest.mark.parametrize("op", FOLDERS)
@pytest.mark.sweep
def test_any_call_matches_the_reference(run, op):
    reference = getattr(importlib.import_module(f"tinytk.kernels.{FOLDERS[op]}.reference"), op)
    examples = 1 if (op, run) == ("path_attention", "cpu") else 3 if op == "path_attention" else 5
    if (op, run) == ("delta_rule", "cpu"):
        pytest.skip("its five kernels are slow to compile, and the simulator runs the same source")
    if op in ("delta_rule", "causal_conv1d") and run not in GPU:
        examples = 1

    @settings(max_examples=examples, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck), phases=["generate"])
    @given(st.integers(0, 2**30), st.fixed_dictionaries({}, optional=OPTIONS.get(op, {})))
    def holds(seed, options):
        draw = np.random.default_rng(seed).integers  # so that even the simplest example has ragged shapes and mixed dtypes
        packed = op in OPTIONAL and draw(3) == 0
        length = int(draw(2, 150))
        inputs = inputs_of(op, 1 if packed else int(draw(1, 3)), int(draw(1, 3)), length, int(draw(2, 100)), int(draw(2, 100)))
        inputs = {name: x for name, x in inputs.items() if name not in OPTIONAL.get(op, ()) or (draw(2) and not (packed and name == "initial_state"))}
        if packed:
            options = options | {"cu_seqlens": [0, *sorted(map(int, draw(1, length + 1, 3)))]}
        kinds = {name: (BF16, F16, F32)[draw(3)] for name in inputs}
        views = {name: (lambda x: x, transposed, at_an_odd_offset)[draw(3)] for name in inputs}

        def through_views(**arguments):
            return getattr(kernels, op)(**{name: views.get(name, lambda x: x)(x) for name, x in arguments.items()})

        check_op(through_views, reference, inputs, dtypes_of=kinds, limit=1.5e-2 if op == "path_attention" else None, **options)

    with running_on(run):
        holds()


def outputs_and_gradients(run, tensors):
    output = run(**tensors)
    found = output, *(output * output).sum().gradient(*tensors.values())
    Tensor.realize(*found)
    return [array(x) for x in found]


def first_output(op):
    def run(**tensors):
        result = getattr(kernels, op)(**tensors)
        return result[0] if isinstance(result, tuple) else result
    return run


def assert_same(got, want):
    assert max(error(x, y) for x, y in zip(got, want, strict=True)) < 1e-4


@pytest.mark.parametrize("op", FOLDERS)
def test_gradients_realized_one_by_one(native, op):
    tensors = {name: tensor(x) for name, x in inputs_of(op, 2, 2, 20, 16, 16).items()}
    want = outputs_and_gradients(first_output(op), tensors)
    for order in (1, -1):
        output = first_output(op)(**tensors)
        found = output, *(output * output).sum().gradient(*tensors.values())
        assert_same([array(x.realize()) for x in found[::order]][::order], want)


@pytest.mark.parametrize("op", FOLDERS)
def test_reading_the_loss_first_leaves_the_gradients_unchanged(cpu, op):
    tensors = {name: tensor(x) for name, x in inputs_of(op, 2, 2, 20, 16, 16).items()}

    def gradients(read_first):
        halved = {name: x * 0.5 for name, x in tensors.items()}
        # The second term reaches every input, so a gradient that lost its way through the op would raise nothing.
        loss = first_output(op)(**halved).square().sum() + sum(x.sum() for x in halved.values())
        if read_first:
            loss.item()
        return [array(x) for x in loss.gradient(*tensors.values())]

    assert_same(gradients(read_first=True), gradients(read_first=False))


SECOND_RESULT = {"flash_attention": "return_lse", "hgrn": "output_final_state", "linear_attention": "output_final_state",
                 "path_attention": "use_cache", "delta_rule": "output_final_state", "causal_conv1d": "output_final_state"}


def two_results(op, tensors):
    """swiglu and matmul have only one, so its two halves stand in."""
    if op in SECOND_RESULT:
        return getattr(kernels, op)(**tensors, **{SECOND_RESULT[op]: True})
    return getattr(kernels, op)(**tensors).chunk(2)


@pytest.mark.parametrize("op", FOLDERS)
def test_results_realized_apart_run_the_op_once(cpu, op):
    def launches(*results):
        return [name for name in kernels_run(*results) if name.startswith("tk_")]

    tensors = {name: tensor(x) for name, x in inputs_of(op, 2, 2, 20, 16, 16).items()}
    together = two_results(op, tensors)
    once = sorted(launches(*together))
    assert once
    for order in (1, -1):
        apart = two_results(op, tensors)
        first, second = apart[::order]
        assert sorted(launches(first) + launches(second)) == once
        assert_same([array(x) for x in apart], [array(x) for x in together])


@pytest.mark.parametrize("op", FOLDERS)
def test_gradients_scaled_in_place_one_by_one(native, op):
    tensors = {name: tensor(x) for name, x in inputs_of(op, 2, 2, 20, 16, 16).items()}
    output = first_output(op)(**tensors)
    found = (output * output).sum().gradient(*tensors.values())
    for gradient in found:
        gradient.assign(gradient * 0.5).realize()
    assert_same([array(x) * 2 for x in found], outputs_and_gradients(first_output(op), tensors)[1:])


@pytest.mark.parametrize("op", FOLDERS)
def test_inside_a_function(native, op):
    tensors = {name: tensor(x) for name, x in inputs_of(op, 2, 2, 20, 16, 16).items()}
    assert_same(outputs_and_gradients(function(first_output(op)), tensors), outputs_and_gradients(first_output(op), tensors))


@pytest.mark.parametrize("op, options", [*((op, {"cu_seqlens": [0, 7, 20]}) for op in OPTIONAL),
                                         ("flash_attention", {"q_offset": 9, "is_causal": True})], ids=str)
def test_python_positions_inside_a_function(cpu, op, options):
    tensors = {name: tensor(x) for name, x in inputs_of(op, 1, 2, 20, 16, 16).items() if name not in OPTIONAL[op]}
    run = functools.partial(first_output(op), **options)
    assert error(function(lambda **given: run(**given))(**tensors), array(run(**tensors))) < 1e-6


@pytest.mark.parametrize("op", ["hgrn", "linear_attention", "delta_rule", "causal_conv1d"])
def test_states_sharded_by_packed_sequence_are_refused(cpu, op):
    tensors = {name: tensor(x).shard(DEVICES) for name, x in inputs_of(op, 1, 2, 20, 16, 16).items()}
    state = tensor(inputs_of(op, 2, 2, 20, 16, 16)["initial_state"]).shard(DEVICES, 0)
    with pytest.raises(ValueError, match="initial_state must not be sharded along its sequences"):
        first_output(op)(**tensors | {"initial_state": state}, cu_seqlens=[0, 7, 20])


@pytest.mark.parametrize("op, axis", [(op, axis) for op in FOLDERS for axis in (0, 1) if axis == 0 or op not in ("hgrn", "causal_conv1d")])
@pytest.mark.sweep
def test_sharded_by_batch_or_head(cpu, op, axis):
    tensors = {name: tensor(x) for name, x in inputs_of(op, 2, 2, 20, 16, 16).items()}
    whole = ("sinks", "b", "weight", "bias", *["attn_mask"] * (axis == 0))
    sharded = {name: x.shard(DEVICES, None if name in whole else axis).realize() for name, x in tensors.items()}
    assert first_output(op)(**sharded).uop.axis == axis
    assert_same(outputs_and_gradients(first_output(op), sharded), outputs_and_gradients(first_output(op), tensors))


@pytest.mark.parametrize("op", [op for op in FOLDERS if op != "swiglu"])
def test_sharding_that_would_mix_devices_is_refused(cpu, op):
    tensors = {name: tensor(x).shard(DEVICES, x.ndim - 1) for name, x in inputs_of(op, 2, 2, 20, 16, 16).items()}
    with pytest.raises(ValueError, match="sharded"):
        first_output(op)(**tensors)


@pytest.mark.parametrize("key_heads, length", [(1, 1), (2, 1), (1, 20)])
def test_grouped_heads_sharded_by_head(cpu, key_heads, length):
    tensors = {"q": tensor(randn(1, 4, length, 16)), "k": tensor(randn(1, key_heads, 30, 16)), "v": tensor(randn(1, key_heads, 30, 16))}
    sharded = {name: x.shard(DEVICES, 1 if x.shape[1] > 1 else None).realize() for name, x in tensors.items()}
    assert_same(*(outputs_and_gradients(kernels.flash_attention, each) for each in (sharded, tensors)))


@pytest.mark.skipif(not GPU, reason="needs a GPU with 40 GB")
@pytest.mark.parametrize("op", ["flash_attention", "hgrn", "swiglu", "matmul"])
def test_the_last_rows_of_a_tensor_past_two_billion_elements(op):
    with running_on("gpu"):
        small = {name: tensor(x, BF16) for name, x in inputs_of(op, 1, 1, 256, 128, 128).items() if name not in OPTIONAL.get(op, ())}
        huge = {name: x if name == "b" else x.expand(2**16 + 1, *x.shape[1:]).contiguous() for name, x in small.items()}
        assert next(iter(huge.values())).numel() > 2**31
        results = []
        for tensors in small, huge:
            output, first = first_output(op)(**tensors), next(iter(tensors.values()))
            found = output, *output.gradient(first, gradient=first.detach())
            Tensor.realize(*found)
            results.append([array(x[-1:]) for x in found])
        assert all(error(got, want) < 1e-3 for want, got in zip(*results, strict=True))
