"""accelerate() on what a language model serves with: few rows, packed weights, experts and symbolic lengths."""
import functools

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from tinygrad import Tensor, TinyJit, Variable, dtypes, function
from tinygrad.llm.gguf import _GGML_QUANT, ggml_data_to_tensor

import tinytk as tk

from .support import BF16, F16, array, error, randn, tensor
from .test_accelerate import left, rows, same_with_it_on, taken

TYPES = [Type(number) for number in _GGML_QUANT]
TUNED = [Type.Q4_0, Type.Q8_0, Type.Q4_K, Type.Q5_K, Type.Q6_K, Type.MXFP4]
sweep = functools.partial(pytest.param, marks=pytest.mark.sweep)


@functools.cache
def random_blocks(kind):
    """With their values. Random bytes can be any scale, so only blocks of a usual size are kept."""
    blocks = np.random.default_rng(0).integers(256, size=(32768, gguf.GGML_QUANT_SIZES[kind][1]), dtype=np.uint8)
    with np.errstate(all="ignore"):
        if kind == Type.Q1_0:  # which the package cannot unpack
            values = blocks[:, :2].copy().view(np.float16) * (np.unpackbits(blocks[:, 2:], axis=1, bitorder="little") * np.float32(2) - 1)
        else:
            values = gguf.dequantize(blocks, kind)
    largest = np.abs(values).max(1)
    usual = (largest > 0.1) & (largest < 100)
    return blocks[usual], values[usual].astype(np.float64)


def packed(kind, *shape):
    """As tinygrad's loader leaves it, and its values."""
    count = int(np.prod(shape))
    blocks, values = (x[: count // gguf.GGML_QUANT_SIZES[kind][0]] for x in random_blocks(kind))
    return ggml_data_to_tensor(Tensor(blocks.ravel()).realize(), count, kind.value).reshape(shape), values.reshape(shape)


def products(switch):
    return [row[1] for row in rows(switch) if row[0] == "products" and row[5] == "taken over"]


def tolerance(rounds):
    return 3e-3 if rounds and tk.target_for(None).is_gpu else 1e-5


@pytest.mark.parametrize("count", [1, sweep(20)])
@pytest.mark.parametrize("kind", TYPES, ids=lambda kind: kind.name)
def test_a_packed_weight_is_what_the_gguf_package_unpacks(cpu, kind, count):
    (weight, values), x = packed(kind, 24, 512), randn(count, 512)
    with tk.accelerate() as switch:
        assert error(tensor(x) @ weight.T, x @ values.T) < 1e-5
    assert [row[1] for row in rows(switch)] == [f"{count}x512 @ 512x24, float by packed weights"], switch.report()


@pytest.mark.parametrize("kind, count, depth", [(Type.Q4_K, 1, 768), (Type.Q6_K, 2, 512), sweep(Type.Q8_0, 1, 576), sweep(Type.MXFP4, 3, 96),
                                                (Type.Q4_K, 70, 512), sweep(Type.Q5_0, 5, 192), sweep(Type.Q6_K, 20, 256)])
def test_packed_weights_are_unpacked_inside_the_product_on_every_target(target, kind, count, depth):
    (weight, values), x = packed(kind, 40, depth), randn(count, depth) * 1e6  # beyond float16
    with tk.accelerate() as switch:
        assert error(tensor(x) @ weight.half().T, x @ values.T) < (3e-3 if count > 4 else 1e-5)
    assert len(products(switch)) == 1 and products(switch)[0].endswith("by packed weights") and not left(switch)
    assert taken(switch) <= 1 + (count > 4)


@pytest.mark.parametrize("dtype, count, depth", [(F16, 1, 200), (BF16, 3, 2304), sweep(dtypes.float32, 4, 129)])
def test_few_rows_are_multiplied_without_rounding(target, dtype, count, depth):
    x, w = tensor(randn(count, depth)), tensor(randn(37, depth), dtype)
    with tk.accelerate(float32="exact") as switch:
        assert error(x @ w.T, array(x) @ array(w).T) < 1e-5
    assert taken(switch) == 1 and not left(switch)


@pytest.mark.parametrize("kind", [None, Type.Q4_0])
def test_a_tokens_mlp_is_two_launches(main_target, kind):
    def weight(*shape):
        return tensor(randn(*shape), F16) if kind is None else packed(kind, *shape)[0].half() / 16

    def program():
        x, gain, gate, up, down = tensor(randn(1, 1, 128)), tensor(randn(128), F16), weight(160, 128), weight(160, 128), weight(128, 160)
        up = up if kind is None else up.flip(0)

        @function(precompile=True, allow_implicit=True)
        def mlp(x):
            normed = x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * gain
            return (x + ((normed @ gate.T).silu().contiguous() * (normed @ up.T)) @ down.T).contiguous()
        return [mlp(x)]
    switch = same_with_it_on(program, 3e-3)
    assert taken(switch) == 2 and not left(switch), switch.report()


def test_a_float16_file_is_read_where_it_lies(main_target):
    values, x = randn(32, 128).astype(np.float16), randn(1, 128)
    weight = ggml_data_to_tensor(Tensor(values.view(np.uint8).ravel()).realize(), values.size, Type.F16.value).reshape(2, 8, 2, 128)
    weight = weight.transpose(1, 2).reshape(32, 128)  # as the loader does for RoPE
    with tk.accelerate() as switch:
        got = function(precompile=True, allow_implicit=True)(lambda x: x @ weight.T)(tensor(x))
        assert error(got, x @ values.reshape(2, 8, 2, 128).swapaxes(1, 2).reshape(32, 128).T) < 1e-5
    assert products(switch) == ["1x128 @ 128x32, float"] and taken(switch) == 1


def test_float32_rows_of_any_size_meet_float16_weights(main_target):
    x, w = randn(6, 64) * np.array([[1e30], [1e6], [1], [1e-12], [1e-30], [0]]), tensor(randn(48, 64), F16)
    with tk.accelerate():
        got, want = array(tensor(x) @ w.T), x @ array(w).T
    assert max(map(error, got[:-1], want[:-1])) < tolerance(True) and not got[-1].any()


def test_a_packed_embedding_is_unpacked_only_where_it_is_looked_up(main_target):
    (table, values), ids = packed(Type.Q4_K, 50, 256), np.array([[3, 49, 0]], np.int32)
    with tk.accelerate() as switch:
        assert error(table[Tensor(ids).realize()], values[ids]) < 1e-5
    assert [row[0] for row in rows(switch)] == ["embeddings"]


@pytest.mark.parametrize("kind, tokens", [(None, 1), (Type.Q8_0, 1), (None, 40), sweep(Type.Q4_0, 150)])
def test_experts_are_read_by_their_own_tokens(main_target, kind, tokens):
    experts, values = packed(kind or Type.Q8_0, 6, 24, 128)
    experts = experts.half() if kind else experts.half().contiguous().realize()
    chosen, x = np.random.default_rng(0).integers(5, size=(1, tokens, 2), dtype=np.int32), randn(1, tokens, 1, 1, 128)
    chosen[0, -1, 1] = 6  # tinygrad gives zeros for this
    want = x @ np.concatenate([values, values[:1] * 0])[chosen].swapaxes(-1, -2)
    with tk.accelerate() as switch:
        assert error(tensor(x) @ experts[Tensor(chosen).realize()].transpose(-1, -2), want) < 3e-3
    assert products(switch)[0].startswith("2 of 1x128" if tokens == 1 else f"{2 * tokens}x128") and not taken(switch, "embeddings")


@pytest.mark.parametrize("batch, check", [(1, False), sweep(2, False), sweep(1, True)])
def test_a_symbolic_length_is_taken_and_what_lies_beyond_it_does_no_harm(main_target, batch, check):
    data, w, (down, values) = randn(batch, 200, 64), tensor(randn(96, 64), F16), packed(Type.Q8_0, 32, 96)

    def layer(x):
        return ((x.layernorm() @ w.T).relu() @ down.half().T).pad_to(None, 200, None).contiguous()
    with tk.accelerate(check=check) as switch:
        jitted = TinyJit(layer)
        for length in 3, 70, 200, 129, 1:
            x = tensor(np.where(np.arange(200)[:, None] < length, data, np.nan))
            got = array(jitted(x[:, : Variable("length", 1, 200).bind(length)]))
            normed = (data - data.mean(-1, keepdims=True)) / np.sqrt(data.var(-1, keepdims=True) + 1e-5)
            assert error(got[:, :length], (np.maximum(normed @ array(w).T, 0) @ values.T)[:, :length]) < 3e-3 and not got[:, length:].any()
    assert len(products(switch)) == 2


def test_a_symbolic_length_spares_the_rows_beyond_it(main_target, monkeypatch):
    launches, assemble = [], tk.rewrite.assembly.Assembly._launch
    monkeypatch.setattr(tk.rewrite.assembly.Assembly, "_launch", lambda self, launch: launches.append(launch) or assemble(self, launch))
    x, w = tensor(randn(300, 32))[: Variable("length", 1, 300).bind(5)], tensor(randn(32, 48))
    with tk.accelerate():
        (x.softmax() @ w).transpose().contiguous().realize()
    assert len(launches) == 3 and all(len(launch.call.numbers) == 1 for launch in launches)


@pytest.mark.parametrize("in_function", [False, True])
def test_a_symbolic_store_writes_nothing_beyond_its_length(main_target, in_function):
    def program():
        cache, found = tensor(randn(2, 3, 60, 24), F16), []
        for start, length in (5, 7), (0, 40), (57, 3):
            at, count = Variable("at", 0, 59).bind(start), Variable("count", 1, 40).bind(length)
            x = tensor(randn(2, 40, 3, 24))[:, :count]
            x = function(precompile=True)(lambda x: (x * 2).contiguous())(x) if in_function else x * 2
            cache[:, :, at : at + count].assign((x.transpose(1, 2) + Tensor(at)).half()).realize()
            found.append(array(cache))
        return found
    switch = same_with_it_on(program, 1e-3)
    assert len(rows(switch)) == 1 + 2 * in_function and not left(switch)


@pytest.mark.parametrize("check", [False, sweep(True)])
def test_a_cache_is_read_and_written_at_a_variable(main_target, check):
    def program():
        cache, table = tensor(randn(2, 3, 10, 64), F16), tensor(randn(10, 64))

        @TinyJit
        def step(x, at):
            cache[:, :, at : at + 1].assign((x * table[at : at + 1]).half()).realize()
            return (cache.float() * table[at + 1 : at + 2]).sum(-1).realize()
        return [array(step(tensor(randn(2, 3, 1, 64)), Variable("at", 0, 8).bind(at))) for at in (4, 0, 8, 5)] + [cache]
    switch = same_with_it_on(program, 1e-3, check=check)
    assert taken(switch) == 2 and not left(switch), switch.report()


@pytest.mark.parametrize("cache, queries, dim", [(F16, 1, 128), (F16, 70, 32), (dtypes.float32, 1, 128), sweep(dtypes.float32, 1, 256)])
def test_float32_queries_of_any_size_attend_to_a_cache(target, cache, queries, dim):
    def program():
        q, k, v = tensor(randn(1, 4, queries, dim) * 4e4), tensor(randn(1, 2, 80, dim) / 4e4, cache), tensor(randn(1, 2, 80, dim), cache)
        out = q.scaled_dot_product_attention(k, v, enable_gqa=True)
        return [out, *(out.square().sum().gradient(q) if queries > 1 else ())]
    switch = same_with_it_on(program)
    assert taken(switch, "attention") or (dim == 256 and "left: its kernel does not fit on this GPU" in left(switch))


def random_layer(seed):
    """Products of a few shapes of input by a few kinds of weight, with work before and after, sometimes at a symbolic length."""
    random = np.random.default_rng(seed)

    def pick(*options):
        return options[random.integers(len(options))]

    def weight(width):
        lead = pick((), (), (batch,))
        kind = pick(F16, dtypes.float32, "int8", "gptq", Type.Q4_0, Type.Q5_1) if depth % 32 == 0 else pick(F16, BF16, "int8")
        if kind == "int8":
            w = Tensor(random.integers(-128, 128, (*lead, width, depth), np.int8)).realize().float() * tensor(randn(width, 1) / 64)
        elif kind == "gptq":
            words = Tensor(random.integers(-2**31, 2**31, (*lead, width, depth // 8, 1), np.int32)).realize()
            codes = Tensor.cat(*(words >> shift & 15 for shift in range(0, 32, 4)), dim=-1).reshape(*lead, width, depth // 32, 32)
            w = ((codes - 8).float() * tensor(randn(depth // 32, width, 1) / 4, F16).transpose(0, 1)).flatten(-2)
        else:
            w = packed(kind, *lead, width, depth)[0].half() / 16 if isinstance(kind, Type) else tensor(randn(*lead, width, depth), kind)
        return pick(lambda w: w, lambda w: w.flip(-2), lambda w: w[..., 1:, :].cat(w[..., :1, :], dim=-2))(w)

    batch, length, depth, is_symbolic = pick(1, 1, 2), pick(1, 1, 2, 4, 5, 40), pick(32, 96, 128, 200, 320), pick(False, False, True)
    data = tensor(randn(batch, length, depth), pick(dtypes.float32, dtypes.float32, F16))
    x = data[:, : Variable("length", 1, length).bind((length + 1) // 2)] if is_symbolic and length > 1 else data
    x = pick(lambda x: x, lambda x: x.layernorm(), lambda x: x.softmax() * 9, lambda x: x.silu() * tensor(randn(depth)), lambda x: x.flip(-1))(x)
    width = pick(16, 33, 64)
    ys = [pick(lambda w: x @ w.transpose(-1, -2), lambda w: (w @ x.transpose(-1, -2)).transpose(-1, -2))(weight(width)) for _ in range(pick(1, 2, 3))]
    ys = [pick(lambda y: y, lambda y: y.relu() + tensor(randn(width)), lambda y: y * ys[0], lambda y: y - y.max(-1, keepdim=True))(y) for y in ys]
    found = [y.float().pad_to(y.max_shape).contiguous() for y in ys]
    found += [] if is_symbolic or pick(True, False) else ys[-1].sum().gradient(data)
    Tensor.realize(*found)
    return found


@pytest.mark.parametrize("seed", [*range(3), *map(sweep, range(3, 8))])
def test_a_random_layer_gives_tinygrads_values(main_target, seed):
    same_with_it_on(lambda: random_layer(seed), 1e-2)


def test_a_tensor_that_is_read_both_cut_and_whole_is_computed_whole(main_target):
    def program():
        @function
        def scores(x, n):
            h = (x * 2 + 1).contiguous()
            return (h[:n] @ h.T).pad_to(4, None).contiguous()
        return [scores(tensor(randn(64, 128)), Variable("n", 1, 4).bind(2))]
    assert taken(same_with_it_on(program), "products")


def test_nothing_divides_by_what_lies_beyond_a_length(cpu):
    def program():
        a, b = (Tensor(np.random.default_rng(seed).integers(1, 99, (100, 64), np.int32)).realize()[: Variable("n", 1, 100).bind(7)] for seed in (0, 1))
        return [(a % b.flip(1)).sum(1).sum()]
    same_with_it_on(program)


@pytest.mark.parametrize("dtype", [np.int8, np.int16])
def test_a_zero_weight_hides_a_huge_activation(main_target, dtype):
    codes, x = np.random.default_rng(0).integers(-9, 9, (32, 128)).astype(dtype), randn(1, 128)
    codes[:, 5], x[0, 5] = 0, 1e6
    with tk.accelerate() as switch:
        assert error(tensor(x) @ (Tensor(codes).realize().float() * 0.5).T, x @ codes.T * 0.5) < 1e-5
    assert products(switch) == ["1x128 @ 128x32, float by packed weights"]
