"""score_mod and mask_mod, the blocks that masks skip, keys packed apart, wide heads and fp8."""
import functools
import math
import re
import types

import numpy as np
import pytest

import tinytk as tk
from tinytk.kernels import BlockMask, flash_attention
from tinytk.kernels.attention import reference, skipping

from .support import (
    BF16,
    F16,
    F32,
    GPU,
    ROOT,
    array,
    check_op,
    error,
    kernels_run,
    randn,
    rounded,
    running_on,
    tensor,
    traced,
)

# isort: split
import tinygrad
from tinygrad import Tensor, TinyJit, dtypes

FP8 = dtypes.fp8e4m3


def qkv(batch, heads, length, dim, key_heads=None, keys=None, value_dim=None):
    key_shape = batch, key_heads or heads, keys or length
    return {"q": randn(batch, heads, length, dim), "k": randn(*key_shape, dim), "v": randn(*key_shape, value_dim or dim)}


def check(inputs, hooks=lambda xp: {}, dtype=BF16, dtypes_of=None, **options):
    """`hooks(xp, **others)` makes keywords from the inputs that are not attention's own, with `tk` or with numpy."""
    def called(function, xp, **given):
        own = {name: given.pop(name) for name in ("q", "k", "v", "attn_mask", "q_offset") if name in given}
        return function(**own, **hooks(xp, **given), **options)

    return check_op(functools.partial(called, flash_attention, tk),
                    lambda xp, **given: called(functools.partial(reference.flash_attention, xp), xp, **given), inputs, dtype, dtypes_of=dtypes_of)


@pytest.fixture
def always_listed(monkeypatch):
    monkeypatch.setattr(skipping, "_LEAST_KEYS", 0)
    monkeypatch.setattr(skipping, "_LEAST_KEYS_FOR_FEW_QUERIES", 0)


RECIPES = dict(re.findall(r"^```python\n(?=def (\w+)\()(.*?)^```", (ROOT / "docs/attention.md").read_text(), re.M | re.S))
LENGTH = 288


def from_docs(name):
    """The manual's own text, with numpy standing in for `tk` in the reference."""
    def hooks(xp, **given):
        exec(RECIPES[name], scope := {"tk": xp, "math": math, "np": np, "Tensor": Tensor if xp is tk else np.array})
        return scope[name](**given)
    return hooks


@pytest.mark.parametrize("name, more", [
    ("alibi", lambda: {"slopes": abs(randn(2)) / 50}), ("t5_bias", lambda: {"table": randn(2, 32)}),
    ("prefix_lm", lambda: {"prefixes": np.array([5, 200])}), ("documents", lambda: {"ids": np.sort(randn(2, LENGTH).astype(int) * 3)}),
    ("neighbourhood", dict)])
def test_the_manuals_recipes(main_target, name, more):
    assert len(RECIPES[name].splitlines()) < 10
    check(qkv(2, 2, LENGTH, 32, key_heads=1) | more(), from_docs(name), dtypes_of={"table": F32})  # some CPUs cannot link tinygrad's bfloat16 gather


def everything(xp, gain, table, ids):
    def score_mod(score, batch, head, row, col):
        return xp.tanh(score * gain[head]) * 3 + table[batch, col % 7] * xp.sin(score) + table[0][row % 5] - table[1, -1]
    return {"score_mod": score_mod, "mask_mod": lambda batch, head, row, col: (ids[col] != head) & ((col < 20) | (abs(row - col) < 40))}


def with_everything(*shape, **more):
    inputs = qkv(*shape, **more)
    return inputs | {"gain": randn(shape[1]), "table": randn(4, 7), "ids": np.arange(inputs["k"].shape[2]) % 9}


def test_both_hooks_on_every_target(target):
    check(with_everything(1, 2, 270, 32), everything)


@pytest.mark.parametrize("options", [{"deterministic": True, "softcap": 2.0, "is_causal": True}, {"window": (150, 3), "return_lse": True}], ids=str)
def test_hooks_beside_other_options(main_target, options):
    bias = np.where(randn(2, 1, 140, 400) > 2, -np.inf, randn(2, 1, 140, 400))
    check(with_everything(2, 2, 140, 32, key_heads=1, keys=400) | {"attn_mask": bias, "q_offset": np.array([260, -7])}, everything, **options)


@pytest.mark.parametrize("queries, key_heads", [(1, 2), (1, 4), (3, 2)])
def test_hooks_in_decode(main_target, always_listed, queries, key_heads):
    check(with_everything(2, 4, queries, 32, key_heads=key_heads, keys=700) | {"q_offset": np.array([690, 300])}, everything, is_causal=True)


@pytest.mark.parametrize("options", [{"cu_seqlens": [0, 200, 200, 390]}, {"cu_seqlens": [0, 1, 300, 390], "cu_seqlens_k": [0, 260, 260, 400]}], ids=str)
def test_hooks_count_from_each_sequences_start(main_target, options):
    check(with_everything(1, 2, 400, 32), everything, **options)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("queries", [1, 270])
def test_hooks_number_batches_and_heads_across_devices(cpu, always_listed, axis, queries):
    given = {name: tensor(x) for name, x in with_everything(2, 4, queries, 16, key_heads=2, keys=270).items()}
    devices = "CPU:1", "CPU:2"

    def results(q, k, v, **others):
        o = flash_attention(q, k, v, **everything(tk, **others))
        return [array(x.to("CPU")) for x in (o, *o.square().sum().gradient(k, others["table"], others["gain"]))]

    sharded = results(**{name: x.shard(devices, axis if name in "qkv" else None) for name, x in given.items()})
    assert max(map(error, sharded, results(**given))) < 1e-5


@pytest.mark.parametrize("form", ["mask_mod", "attn_mask"])
def test_hidden_blocks_are_never_read_and_a_hidden_row_gives_zeros(main_target, form):
    inputs = qkv(1, 1, 384, 32)
    row, col = np.ogrid[:384, :384]
    seen = lambda batch, head, row, col: (col // 128 != 1) & (row // 128 != 2)  # noqa: E731
    want = reference.flash_attention(np, **{name: rounded(x, BF16) for name, x in inputs.items()}, mask_mod=seen)
    inputs["k"][:, :, 128:256] = inputs["v"][:, :, 128:256] = inputs["q"][:, :, 256:] = np.nan
    q, k, v = (tensor(x, BF16) for x in inputs.values())
    o = flash_attention(q, k, v, **{form: seen if form == "mask_mod" else tensor(seen(0, 0, row, col))})
    dk, dv = o.gradient(k, v, gradient=o.detach())
    assert error(o, want) < 1e-2 and np.isfinite(array(dk)).all() and not array(dv)[:, :, 128:256].any()


@pytest.mark.parametrize("options", [{}, {"deterministic": True}, {"is_causal": True}, {"q_offset": 70}], ids=str)
def test_a_block_mask_gives_what_its_function_does(main_target, options):
    def hooks(xp, ids):
        def mask_mod(batch, head, row, col): return (ids[batch, col] <= row // 128) | (head == 1) & (col < 3)
        return {"mask_mod": BlockMask(mask_mod, 2, 2, 140, 300) if xp is tk else mask_mod}
    check(qkv(2, 2, 140, 16, key_heads=1, keys=300) | {"ids": np.arange(300) // 128 * np.array([[1], [-1]])}, hooks, **options)


def test_a_block_mask_is_sorted_once(cpu):
    q, mask = tensor(randn(1, 1, 300, 16)), BlockMask(lambda b, h, row, col: col <= row, 1, 1, 300, 300)
    first, second = (kernels_run(*flash_attention(q, q, q, mask_mod=mask).sum().gradient(q)) for _ in range(2))
    assert first.count("tk_attention_list") == 2 and not {"tk_attention_classify", "tk_attention_list"} & set(second)
    with pytest.raises(ValueError, match=r"is for .* \(None, None, 300, 300\), not \(1, 1, 200, 300\)"):
        flash_attention(q[:, :, :200], q, q, mask_mod=mask)


def test_a_block_mask_keeps_what_its_function_read(cpu):
    q, flags = tensor(randn(2, 1, 300, 16)), Tensor([1] * 150 + [0] * 150).realize()
    masks = [BlockMask(lambda b, h, row, col: (abs(row - col) < reach) & (flags[col] == 1), None, None, 300, 300) for reach in (10, 200)]
    want = flash_attention(q, q, q, mask_mod=lambda b, h, row, col: (abs(row - col) < 10) & (col < 150)).numpy()
    for _ in range(2):
        assert error(flash_attention(q, q, q, mask_mod=masks[0]), want) < 1e-6
        flags.assign(Tensor([1] * 300)).realize()
    with pytest.raises(ValueError, match="batch and heads if mask_mod uses them"):
        BlockMask(lambda batch, h, row, col: col <= batch, None, 1, 300, 300)


def test_a_block_mask_may_be_made_inside_a_function(cpu):
    q = tensor(randn(1, 1, 300, 16))
    attend = tinygrad.function(lambda q: flash_attention(q, q, q, mask_mod=BlockMask(lambda b, h, row, col: col <= row, 1, 1, 300, 300)))
    assert error(attend(q), flash_attention(q, q, q, is_causal=True).numpy()) < 1e-6


def test_functions_of_constants_tensors_and_variables(cpu):
    q, log_gain, limit = tensor(randn(1, 1, 20, 16)), tensor([0.3]), tinygrad.Variable("limit", 1, 20).bind(7)
    got = flash_attention(q, q, q, score_mod=lambda s, *_: s * tk.exp(log_gain[0]) * tk.log(2.0), mask_mod=lambda b, h, row, col: col < limit)
    assert error(got, flash_attention(q, q[:, :, :7], q[:, :, :7], scale=math.exp(0.3) * math.log(2) / 4).numpy()) < 1e-5


def test_a_block_that_is_left_whole_is_not_masked(cpu):
    q = tensor(randn(1, 1, 300, 16))
    scoring = skipping.Scoring(1.0, mask_mod=tk.inline(lambda b, h, row, col: col <= row, dtypes.bool, **dict.fromkeys("bhrc", dtypes.int32))[0])
    lists = array(skipping.with_visits(skipping.Inputs(q, q, q), None, None, scoring, by_keys=False).visits)[0, 0]
    assert [list(each[1:1 + each[0]]) for each in lists[:3]] == [[1], [0, 3], [1, 3, 5]]  # twice the number, and 1 if partial


def test_new_contents_and_new_lambdas_compile_nothing(cpu):
    def call():
        for length in 304, 512:
            q, ids = Tensor.empty(1, 2, length, 32, dtype=BF16), Tensor.empty(length, dtype=dtypes.int32)
            flash_attention(q, q, q, mask_mod=lambda b, h, row, col: ids[row] == ids[col])
    assert len(traced("sm_90", call)) == 3

    q = tensor(randn(1, 1, 40, 16))
    step = TinyJit(lambda slope: flash_attention(q, q, q, score_mod=lambda s, b, h, row, col: slope * (col - row) + s).realize())
    for slope in 0.1, 0.2, 0.3, 0.4:
        want = reference.flash_attention(np, *[array(q)] * 3, score_mod=lambda s, b, h, row, col: slope * (col - row) + s)
        assert error(step(tensor([slope])), want) < 1e-5


def test_a_tensors_gradient_runs_only_if_it_is_used(cpu):
    q, slopes = tensor(randn(1, 1, 40, 16)), tensor(randn(1))
    o = flash_attention(q, q, q, score_mod=lambda s, b, head, row, col: s + slopes[head] * col)
    assert "tk_attention_closed_backward" not in kernels_run(*o.sum().gradient(q))


FUNCTIONS = ["xp.exp(x)", "xp.exp2(x)", "xp.log(x * x + 1)", "xp.log2(3 + x)", "xp.sqrt(3 + x)", "xp.cos(x) / (x + 4)", "abs(-x) - x**3", "(x + 3)**-2",
             "(x + 3)**x", "2.0**x", "xp.maximum(x, x * x)", "xp.minimum(0.1, x)", "xp.where(x > 0, x * x, 1.0)", "xp.floor(x * 3) * x", "xp.rsqrt(x + 3)",
             "xp.sqrt(xp.maximum(x, 0.0))", "1 / (1 + xp.exp(-60 * x))", "xp.sigmoid(x)", "xp.erf(x)", "xp.tanh(x) + xp.sin(x)"]


@pytest.mark.parametrize("text", FUNCTIONS)
def test_derivatives_agree_with_differences(cpu, text):
    @tk.kernel
    def evaluate(ker, out, x, *, function):
        out.store(function([ker.load(x)]))

    plain = types.SimpleNamespace(**vars(np) | {"rsqrt": lambda x: x**-0.5, "sigmoid": lambda x: 1 / (1 + np.exp(-x)), "erf": np.vectorize(math.erf)})
    x = rounded(np.linspace(-1.91, 1.93, 16)[:, None], F32)
    function, _ = tk.inline(lambda x: eval(text, {"xp": tk, "x": x}), F32, x=F32)
    (got,) = evaluate(tk.Output(x.shape, F32), tensor(x), function=function.derivative(0))
    assert error(got, (eval(text, {"xp": plain, "x": x + 1e-6}) - eval(text, {"xp": plain, "x": x - 1e-6})) / 2e-6) < 1e-4


TABLE = Tensor.empty(2, 8, device="CPU")


@pytest.mark.parametrize("hook, words", [
    ({"score_mod": lambda s, b, h, row, col: s > 0}, "must return float, but this is bool"),
    ({"score_mod": lambda s, b, h, row, col: row}, "must return float, but this is int"),
    ({"score_mod": lambda s, b, h, row, col: None}, "result is wrong: expected a number .* got NoneType"),
    ({"score_mod": lambda s, b, h, row, col: TABLE[h]}, r"result is wrong: .*shape \(8,\)"),
    ({"score_mod": lambda s, b, h, row, col: s + TABLE}, r"shape \(2, 8\)"),
    ({"score_mod": lambda s, b, h, row, col: TABLE[h] * s}, r"shape \(8,\)"),
    ({"score_mod": lambda s, b, h, row, col: s + TABLE[h, s]}, "an index is an integer, not float"),
    ({"score_mod": lambda s, b, h, row, col: s + TABLE[:, col]}, "one element at a time"),
    ({"score_mod": lambda s, b, h, row, col: s + TABLE[h, row, col]}, "too many indices"),
    ({"score_mod": lambda s, b, h, row, col: s - s.max(1)}, "has no max"),
    ({"score_mod": lambda s, b, h, row, col: s if row > col else 0.0}, "tinytk.where"),
    ({"score_mod": lambda s, b, h, row, col: math.exp(s)}, "in place of math's"),
    ({"score_mod": lambda s, b, h, row, col: s + [1.0, 2.0][h]}, "a Tensor in place of a list"),
    ({"score_mod": lambda s, b, h, row, col: s + np.zeros(2)[h]}, "they index Tensors"),
    ({"score_mod": lambda s, b, h, row, col: np.tanh(s)}, "tinytk's functions"),
    ({"score_mod": lambda s, b, h, row, col: Tensor.tanh(s)}, "tinytk's functions"),
    ({"mask_mod": lambda b, h, row, col: (col <= row) | (h in {0, 1})}, "no set or dict"),
    ({"score_mod": lambda s, b, h, row, col: s & 1}, "float"),
    ({"score_mod": lambda s, row, col: s}, r"must take \(score, batch, head, row, col\)"),
    ({"mask_mod": lambda b, h, row, col: row - col}, "must return bool, but this is int"),
    ({"mask_mod": lambda b, h, row, col: row > 1 and col > 1}, "& | ~"),
])
def test_a_wrong_function_is_refused_at_its_own_line(cpu, hook, words):
    q, (function,) = Tensor.empty(1, 2, 8, 16), hook.values()
    with pytest.raises(tk.KernelError, match=words) as caught:
        flash_attention(q, q, q, **hook)
    assert caught.value.where == (__file__, function.__code__.co_firstlineno)
    assert (TABLE[0] + 1).shape == (8,)  # tinygrad's operators are its own again


# ---- keys packed apart ----


def test_packed_cross_attention_on_every_target(target):
    check(qkv(1, 2, 100, 32, key_heads=1, keys=270), cu_seqlens=[0, 30, 30, 70, 95], cu_seqlens_k=[0, 130, 150, 150, 260], return_lse=True)


def test_prompts_in_chunks_equal_the_whole(main_target):
    inputs = qkv(1, 1, 260, 32)
    chunks = inputs | {"q": inputs["q"][:, :, np.r_[129:130, 190:260]], "q_offset": np.array([129, 60])}
    (o,), _ = check(chunks, cu_seqlens=[0, 1, 71], cu_seqlens_k=[0, 130, 260], is_causal=True)
    whole = reference.flash_attention(np, **inputs, is_causal=True, cu_seqlens=[0, 130, 260])
    assert error(o, whole[:, :, np.r_[129:130, 190:260]]) < 1e-2


@pytest.mark.parametrize("options, problem, words", [
    ({"cu_seqlens_k": [0, 9]}, ValueError, "needs a cu_seqlens"), ({"cu_seqlens": [0, 2, 4], "cu_seqlens_k": [0, 9]}, ValueError, "as many entries"),
    ({"cu_seqlens": [0, 9], "cu_seqlens_k": [0, 9]}, ValueError, "cu_seqlens must .* length 4"),
    ({"cu_seqlens": [0, 4], "cu_seqlens_k": [0, 10]}, ValueError, "cu_seqlens_k must .* length 9"),
    ({"cu_seqlens": [0, 2, 4], "cu_seqlens_k": [0, 4, 9], "q_offset": Tensor([1, 2, 3], device="CPU")}, ValueError, "each of the 2 sequences"),
    ({"score_mod": 3}, TypeError, "score_mod must be a function"), ({"k_descale": TABLE}, ValueError, "for an fp8 k")])
def test_wrong_calls(cpu, options, problem, words):
    with pytest.raises(problem, match=words):
        flash_attention(Tensor.empty(1, 1, 4, 16), Tensor.empty(1, 1, 9, 16), Tensor.empty(1, 1, 9, 16), **options)


# ---- wide heads ----


@pytest.mark.parametrize("run", ["cpu", "sim:sm_90", "sim:gfx1100", *GPU])
def test_the_widest_heads_have_gradients(run):
    with running_on(run):
        check(qkv(1, 2, 70, 512, key_heads=1), is_causal=True)


def test_wide_heads_of_two_sizes_with_hooks_and_a_bias(native):
    check(with_everything(1, 1, 270, 300, value_dim=40) | {"attn_mask": randn(270)}, everything, dtype=F16)


# ---- fp8 ----


def with_outliers(*shape):
    """As in FlashAttention-3's test: one entry in a thousand gets ten times the spread."""
    return randn(*shape) + 10 * randn(*shape) * (randn(*shape) > 3.09)


def quantised(x, key_heads):
    groups = x.reshape(x.shape[0], key_heads, -1)
    descale = rounded(abs(groups).max(2) / 448, F32)
    small = tensor((groups / descale[..., None]).reshape(x.shape)).cast(FP8).realize()
    return small, tensor(descale), (array(small).reshape(groups.shape) * descale[..., None]).reshape(x.shape)


@pytest.mark.parametrize("queries, options", [(150, {"is_causal": True}), (1, {}), (20, {"softcap": 5.0})], ids=str)
@pytest.mark.parametrize("run", ["cpu", "sim:sm_90", "sim:sm_89", "sim:gfx1100", *GPU])
def test_fp8_adds_nothing_to_the_error_of_its_inputs(run, queries, options):
    exact = with_outliers(2, 2, queries, 64), with_outliers(2, 1, 150, 64), with_outliers(2, 1, 150, 64)
    with running_on(run):
        (q, k, v), descales, restored = zip(*(quantised(x, 1) for x in exact), strict=True)
        o, lse = flash_attention(q, k, v, **dict(zip(("q_descale", "k_descale", "v_descale"), descales, strict=True)), return_lse=True, **options)
        plain, plain_lse = reference.flash_attention(np, *restored, return_lse=True, **options)
        assert o.dtype == BF16 and error(o, plain) < 4e-3 and error(lse, plain_lse) < 1e-3
        with pytest.raises(ValueError, match="no gradient with fp8"):
            flash_attention(q, k, v).sum().gradient(q)
