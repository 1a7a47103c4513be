import numpy as np
import pytest

from tinytk.bridge import program
from tinytk.kernels import flash_attention
from tinytk.kernels.path import path_attention, path_attention_step, reference

from .support import BF16, F16, F32, GPU, array, check_op, error, launched, randn, rounded, running_on, tensor, traced

# isort: split
from tinygrad import GlobalCounters, Tensor, TinyJit, Variable
from tinygrad.engine.realize import run_linear

KINDS = {"w": F32, "beta": F32, "g": F32}
LENGTH, DIM = 257, 32  # one past a power of two, with a crossed parent. A call compiles a dozen kernels, so most tests share this shape


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def make(batch=1, heads=1, length=LENGTH, dim=DIM, key_heads=None, value_dim=None, gated=False):
    per_key = batch, key_heads or heads, length
    inputs = {"q": randn(batch, heads, length, dim), "k": randn(*per_key, dim), "v": randn(*per_key, value_dim or dim),
              "w": unit(randn(*per_key, dim)), "beta": 2 / (1 + np.exp(-randn(*per_key)))}
    return inputs | ({"g": -np.logaddexp(0, -randn(batch, heads, length) - 2)} if gated else {})


def tensors(inputs, dtype=BF16):
    return {name: tensor(x, KINDS.get(name, dtype)) for name, x in inputs.items()}


def check(inputs, dtype=BF16, **options):
    return check_op(path_attention, reference.path_attention, inputs, dtype, dtypes_of=KINDS, **options)


def with_gradients(given, **options):
    o = path_attention(**given, **options)[0]
    floats = [x for name, x in given.items() if name != "cu_seqlens"]
    results = o, *o.gradient(*floats, gradient=tensor(randn(*o.shape, seed=0), o.dtype))
    Tensor.realize(*results)
    return [array(x) for x in results]


@pytest.fixture(params=["sim:sm_90", *GPU[:1]])
def rounding(request):
    """Targets that round their operands, which the CPU does not."""
    with running_on(request.param):
        yield


def test_on_every_target(target):
    check(make())


@pytest.mark.parametrize("spread, draw", [(0, 0), (0.01, 0), (0.01, 60), (0.01, 120), (100, 0)], ids=str)
def test_beta_at_two(rounding, spread, draw):
    """With equal, nearly equal and unrelated w. In the second case dbeta is small and its error varies, so it has several draws."""
    randn.calls = draw
    check(make() | {"w": unit(unit(randn(DIM)) + spread * unit(randn(1, 1, LENGTH, DIM))), "beta": np.full((1, 1, LENGTH), 2.0)})


def test_tiny_gradients(rounding):
    check(make(), gradient_size=2**-40)


def test_beta_at_zero_is_causal_attention(rounding):
    given = tensors(make() | {"beta": np.zeros((1, 1, LENGTH))})
    plain = flash_attention(given["q"], given["k"], given["v"], is_causal=True)
    assert error(path_attention(**given)[0], array(plain)) < 5e-3


def packed(bounds):
    return make(heads=2, length=270, dim=20, key_heads=1, value_dim=40, gated=True) | {"cu_seqlens": np.array(bounds)}


def test_packed_grouped_and_gated(rounding):
    check(packed([0, 65, 65, 66, 265]))


def test_a_strong_gate(rounding):
    inputs = packed([0, 0, 0, 0, 270])
    check(inputs | {"g": np.where(randn(1, 2, 270) > 1.5, -300.0, inputs["g"])})


def test_padding_and_other_sequences_never_reach_a_result(rounding):
    inputs = packed([0, 130, 130, 140, 250])
    spoiled = {name: x.copy() for name, x in inputs.items()}
    for x in (x for name, x in spoiled.items() if name != "cu_seqlens"):
        x[:, :, :130] = x[:, :, 250:] = np.nan
    for clean, found in zip(with_gradients(tensors(inputs)), with_gradients(tensors(spoiled)), strict=True):
        assert np.array_equal(found[:, :, 130:], clean[:, :, 130:]) and clean[:, :, 130:250].any() and not found[:, :, 250:].any()


def test_the_cache_of_packed_sequences(rounding):
    inputs = packed([0, 65, 65, 66, 265])
    exact = {name: x if name == "cu_seqlens" else rounded(x, KINDS.get(name, BF16)) for name, x in inputs.items()}
    cache = path_attention(**tensors(inputs), use_cache=True)[1]
    assert cache.dtype == F32 and error(cache, reference.path_attention(np, **exact, use_cache=True)[1]) < 2e-3


def test_float16_dim_128_time_first_and_a_negative_scale(rounding):
    def time_first(*, scale, **given):
        turned = {name: x.transpose(1, 2) for name, x in given.items()}
        return path_attention(**turned, scale=scale, deterministic=True, head_first=False)[0].transpose(1, 2)

    check_op(time_first, reference.path_attention, make(batch=2, length=129, dim=128), F16, dtypes_of=KINDS, scale=-0.1)


def test_deterministic_gradients_add_nothing_atomically():
    def accumulating(deterministic):
        def call():
            q = Tensor.empty(1, 1, LENGTH, DIM, dtype=BF16)
            path_attention(q, q, q, q, q[..., 0], deterministic=deterministic)[0].gradient(q, gradient=q)
        return [kernel for kernel in traced("sim:sm_80", call) if any(x.written and x.initialised for x in kernel.tensors)]

    assert len(accumulating(False)) == 1 and not accumulating(True)  # what is added to starts zeroed


def test_reading_the_loss_first_leaves_the_gradients_whole(cpu):
    given = tensors(make())

    def gradients(read):
        q = given["q"] * 0.5
        loss = (q + path_attention(**given | {"q": q}, deterministic=True)[0]).float().square().mean()
        read(loss)
        found = loss.gradient(*given.values())
        Tensor.realize(*found)
        return [array(x) for x in found]

    assert all(map(np.array_equal, gradients(Tensor.item), gradients(lambda loss: None)))


def test_the_cache_and_a_step_refuse_a_gradient():
    def call():
        q = Tensor.empty(1, 1, LENGTH, DIM, dtype=BF16)
        o, cache = path_attention(q, q, q, q, q[..., 0], use_cache=True)
        assert (o.sum() + cache.detach().sum()).gradient(q)[0].shape == q.shape
        for loss in cache.sum(), o.sum() + cache.sum():
            with pytest.raises(RuntimeError, match="key cache has no gradient"):
                loss.gradient(q)
        token = q[:, :, :1]
        for result in path_attention_step(token, token, token, token[..., 0], q, q, 5):
            with pytest.raises(RuntimeError, match="path_attention_step has no gradient"):
                result.sum().gradient(q)

    traced("sim:sm_90", call)


def test_no_tokens(rounding):
    assert [x.shape[2] for x in with_gradients(tensors(make(length=0)))] == [0] * 6


def test_memory_grows_as_t_log_t():
    def written(length):
        def call():
            q = Tensor.empty(1, 16, length, 64, dtype=BF16)
            path_attention(q, q, q, q, q[..., 0])[0].gradient(q, gradient=q)
        return sum(buffer.nbytes() for kernel, buffers, _ in launched("sim:sm_90", call) for x, buffer in zip(kernel.tensors, buffers, strict=True) if x.written)

    short, middle, long = (written(2**power) / 2**power for power in (12, 14, 16))
    assert 0 < long - middle <= middle - short  # a token's bytes are linear in log T


@pytest.mark.parametrize("name", ["sim:sm_86-nv", "sim:gfx1100"])
def test_the_largest_dims_fit_the_smallest_targets(name):
    def call():
        q = Tensor.empty(1, 1, LENGTH, 128, dtype=BF16)
        path_attention(q, q, q, q, q[..., 0], q[..., 0], use_cache=True)[0].gradient(q, gradient=q)

    assert all(program.trace(kernel).shared_bytes <= kernel.target.shared_bytes for kernel in traced(name, call))


def generation_inputs():
    inputs = {name: rounded(x, F32) for name, x in make(batch=2, heads=2, length=70, dim=20, key_heads=1, value_dim=7, gated=True).items()}
    return inputs, reference.path_attention(np, **inputs, use_cache=True)


def step_arguments(inputs, positions, keys, count=1):
    """With NaN wherever a step must not look."""
    def until(x, extra):
        return np.stack([np.concatenate([row[:, :t + extra], row[:, t + extra:] * np.nan], 1) for row, t in zip(x, positions, strict=True)])

    token = [np.stack([row[:, t:t + count] for row, t in zip(inputs[name], positions, strict=True)]) for name in ("q", "k", "w", "beta")]
    return [tensor(x) for x in (*token, until(keys, 0), until(inputs["v"], count), until(inputs["g"], count))]


def test_prefill_and_steps_equal_one_call(main_target):
    (inputs, (want, want_cache)), prefix = generation_inputs(), 62
    step = TinyJit(lambda *given, position: [x.realize() for x in path_attention_step(*given[:6], position, given[6])])
    prefilled = path_attention(**tensors({name: x[:, :, :prefix] for name, x in inputs.items()}, F32), use_cache=True)[1]
    keys = np.pad(array(prefilled), ((0, 0), (0, 0), (0, 70 - prefix), (0, 0)))
    for t in range(prefix, 70):
        o, cache = step(*step_arguments(inputs, [t, t], keys), position=Variable("position", 0, 69).bind(t))
        keys = array(cache)
        assert error(o, want[:, :, t:t + 1]) < 2e-3 and not keys[:, :, t + 1:].any()
    assert error(keys, want_cache) < 2e-3


def test_a_step_takes_a_position_for_each_row(target):
    inputs, (want, _) = generation_inputs()
    keys = reference.path_attention(np, **{name: x[:, :, :69] for name, x in inputs.items()}, use_cache=True)[1]
    *given, g = step_arguments(inputs, [0, 69], np.pad(keys, ((0, 0), (0, 0), (0, 1), (0, 0))))
    o = array(path_attention_step(*given, tensor([0, 69]), g)[0])
    assert error(o[:, :, 0], np.stack([want[0, :, 0], want[1, :, 69]])) < 1e-5


def cache_after(inputs, lengths):
    """Each row's exact key cache, padded with zeros."""
    caches = np.zeros_like(inputs["k"])
    for row, length in enumerate(lengths):
        caches[row, :, :length] = reference.path_attention(np, **{name: x[row:row + 1, :, :length] for name, x in inputs.items()}, use_cache=True)[1][0]
    return caches


def long_generation_inputs():
    """The capacity is enough for two splits, and the gate is weak enough for both to count."""
    inputs = make(batch=2, heads=2, length=530, dim=20, key_heads=1, value_dim=7, gated=True)
    return {name: rounded(x / 20 if name == "g" else x, F32) for name, x in inputs.items()}


def check_several_tokens(positions, count, limit, given_positions=None):
    inputs = long_generation_inputs()
    want = reference.path_attention(np, **inputs)[0]
    *given, g = step_arguments(inputs, positions, cache_after(inputs, positions), count)
    o, keys = path_attention_step(*given, tensor(given_positions or positions), g)
    Tensor.realize(o, keys)
    for row, t in enumerate(positions):
        assert error(array(o)[row], want[row, :, t:t + count]) < limit and not array(keys)[row, :, t + count:].any()
    assert keys.dtype == F32 and error(keys, cache_after(inputs, [t + count for t in positions])) < min(limit, 2e-3)


@pytest.mark.parametrize("run", ["cpu", "sim:sm_90", "sim:sm_80", "sim:gfx1100", *GPU])
def test_several_tokens_on_every_target(run):
    with running_on(run):
        check_several_tokens([3, 395], 135, 1e-5 if run == "cpu" else 1e-2)


def test_several_tokens_are_clamped_into_the_cache(cpu):
    check_several_tokens([0, 395], 135, 1e-5, given_positions=[-7, 2**31 - 1])


def test_several_tokens_equal_single_steps(cpu):
    inputs = long_generation_inputs()
    jitted = TinyJit(lambda *given, position: [x.realize() for x in path_attention_step(*given[:6], position, given[6])])
    keys = cache_after(inputs, [250, 250])
    for start in 250, 253, 256:
        o, cache = jitted(*step_arguments(inputs, [start] * 2, keys, 3), position=Variable("position", 0, 527).bind(start))
        for t in range(start, start + 3):
            *given, g = step_arguments(inputs, [t, t], keys)
            row, keys = map(array, path_attention_step(*given, t, g))
            assert error(array(o)[:, :, t - start, None], row) < 1e-5
        assert error(cache, keys) < 1e-5


def test_no_new_tokens_keep_the_cache(cpu):
    keys, none = randn(1, 1, 8, 4), Tensor.empty(1, 1, 0, 4)
    o, cache = path_attention_step(none, none, none, none[..., 0], tensor(keys), tensor(keys), 8)
    assert o.shape == (1, 1, 0, 4) and error(cache, keys) < 1e-6


@pytest.mark.parametrize("count, position, message", [(3, 6, "from 0 to 5, the cache's last place with room for 3 tokens"), (9, 0, "9 tokens must fit")])
def test_several_tokens_must_fit(cpu, count, position, message):
    tokens, cache = Tensor.empty(2, 1, count, 4), Tensor.empty(2, 1, 8, 4)
    with pytest.raises(ValueError, match=message):
        path_attention_step(tokens, tokens, tokens, tokens[..., 0], cache, cache, position)


def test_a_step_merges_many_chunks(cpu):
    q, k, keys, values, g = randn(1, 1, 1, 8), randn(1, 1, 1, 8), randn(1, 1, 2200, 8), randn(1, 1, 2200, 8), -1e-3 * np.abs(randn(1, 1, 2200))
    o, _ = path_attention_step(*map(tensor, (q, k, k, np.zeros((1, 1, 1)), keys, values)), 2199, tensor(g), 1.0)
    keys[:, :, -1:] = k
    weights = np.exp(keys[0, 0] @ q[0, 0, 0] + g.sum() - g.cumsum())
    assert error(o, (weights / weights.sum() @ values)[:, :, None]) < 1e-5


@pytest.mark.parametrize("change, kind, message", [
    ({"cu_seqlens": [0, 3, 8]}, ValueError, "packs sequences end to end along time, so the batch size must be 1, got 2"),
    ({"w": (2, 4, 8, 16)}, ValueError, r"w must have shape \(2, 2, 8, 16\)"),
    ({"beta": (2, 2, 8, 1)}, ValueError, "beta must have 3 axes"),
    ({"g": (2, 2, 8)}, ValueError, r"g must have shape \(2, 4, 8\)"),
    ({"k": (2, 3, 8, 16)}, ValueError, "k's heads must divide q's"),
    ({"v": (2, 2, 8, 129)}, ValueError, "v must have a head dim from 1 to 128"),
    ({"beta": 1.0}, TypeError, "beta must be a tinygrad Tensor"),
    ({"use_cache": 1}, TypeError, "use_cache must be True or False"),
])
def test_wrong_calls(cpu, change, kind, message):
    given = {"q": (2, 4, 8, 16), "k": (2, 2, 8, 16), "v": (2, 2, 8, 16), "w": (2, 2, 8, 16), "beta": (2, 2, 8)} | change
    with pytest.raises(kind, match=message):
        path_attention(**{name: Tensor.empty(x) if isinstance(x, tuple) else x for name, x in given.items()})


@pytest.mark.parametrize("position, kind", [(8, ValueError), (-1, ValueError), (1.0, TypeError), ([1, 2, 3], ValueError)])
def test_wrong_positions(cpu, position, kind):
    token, cache = Tensor.empty(2, 1, 1, 4), Tensor.empty(2, 1, 8, 4)
    with pytest.raises(kind, match="position must"):
        path_attention_step(token, token, token, token[..., 0], cache, cache, tensor(position) if isinstance(position, list) else position)


@pytest.mark.skipif(not GPU, reason="needs a GPU with 16 GB")
def test_64k_tokens_on_the_gpu():
    """Nothing is reflected after the first 256 tokens. So those match a short call, and the last ones' gradients are flash attention's."""
    with running_on("gpu"):
        q, k, v, w = (tensor(randn(1, 1, 2**16, 64) / scale, BF16).expand(1, 16, 2**16, 64) for scale in (1, 1, 1, 10))
        beta = tensor(np.broadcast_to(np.arange(2**16) < 256, (1, 16, 2**16)) * 1.0)
        before, inputs = GlobalCounters.mem_used, (q, k, v, w, beta)
        o = path_attention(*inputs)[0]
        grads = o.gradient(*inputs, gradient=v.detach())
        linear, variables = o.linear_with_vars(*grads)
        run_linear(linear, variables)
        print(f"memory at 64k tokens: {(GlobalCounters.mem_used - before) / 1e9:.1f} GB")
        assert GlobalCounters.mem_used - before < 12e9 and all(np.isfinite(array(g[:, -1])).all() for g in grads)
        short, cache = path_attention(*(x[:, -1:, :256] for x in inputs), use_cache=True)
        assert error(o[:, -1:, :256], array(short)) < 1e-2
        later = q[:, -1:, 256:], cache.cast(BF16).cat(k[:, -1:, 256:], dim=2), v[:, -1:]
        plain = flash_attention(*later, is_causal=True, q_offset=256)
        (plain_dq,) = plain.gradient(later[0], gradient=v[:, -1:, 256:].detach())
        assert error(o[:, -1:, 256:], array(plain)) < 1e-2 and error(grads[0][:, -1:, 256:], array(plain_dq)) < 2e-2
