"""Attention as a server runs it: paged caches and latent heads, both forward only."""
import numpy as np
import pytest

from tinytk.kernels import flash_attention
from tinytk.kernels.attention import reference

from .support import BF16, F16, F32, LIMITS, array, error, kernels_run, randn, rounded, running_on, tensor

# isort: split
from tinygrad import Context, Tensor, TinyJit, Variable, dtypes


def paged(batch, heads, key_heads, length, dim, page, per_sequence, value_dim=None):
    pages = batch * per_sequence
    return {"q": randn(batch, heads, length, dim), "k": randn(pages, key_heads, page, dim), "v": randn(pages, key_heads, page, value_dim or dim),
            "block_table": np.random.default_rng(0).permutation(pages).reshape(batch, per_sequence)}


def unpaged(pages, table):
    """An entry that names no page stands for zeros."""
    exists = (table >= 0) & (table < len(pages))
    found = np.concatenate([pages, np.zeros((1, *pages.shape[1:]))])[np.where(exists, table, -1)]
    return found.swapaxes(1, 2).reshape(len(table), pages.shape[1], -1, pages.shape[3])


def wanted(inputs, dtype=BF16, **options):
    exact = {name: np.nan_to_num(rounded(x, dtype)) if x.dtype.kind == "f" else x for name, x in inputs.items()}
    if (table := exact.pop("block_table", None)) is not None:
        exact |= {name: unpaged(exact[name], table) for name in "kv"}
    with np.errstate(all="ignore"):
        return reference.flash_attention(np, **exact, **options)


def tensors(inputs, dtype=BF16):
    return {name: tensor(x, dtype) for name, x in inputs.items()}


def check(inputs, dtype=BF16, given=None, **options):
    got = flash_attention(**(given or tensors(inputs, dtype)), return_lse=True, **options)
    for ours, theirs in zip(got, wanted(inputs, dtype, return_lse=True, **options), strict=True):
        assert error(ours, theirs) <= LIMITS[dtype]


def at(*positions):
    return {"q_offset": np.array(positions)}


def test_pages_on_every_target(target):
    check(paged(2, 4, 1, 1, 64, 16, 10) | at(150, 7), is_causal=True)


@pytest.mark.parametrize("shape, positions, dtype, options", [
    pytest.param((2, 4, 2, 1, 128, 256, 2), (511, 300), BF16, {}, id="decode, a page holds several tiles"),
    pytest.param((1, 1, 1, 5, 32, 48, 20), (900,), F16, {"window": (500, 0)}, id="few queries, pages of 48, window"),
    pytest.param((2, 2, 1, 70, 64, 32, 9), (-3, 200), BF16, {"softcap": 2.0}, id="prompt, softcap"),
    pytest.param((1, 1, 1, 20, 20, 16, 11, 7), (140,), F32, {}, id="prompt, odd dims"),
])
def test_shapes_and_options(main_target, shape, positions, dtype, options):
    check(paged(*shape) | at(*positions), dtype, is_causal=True, **options)


@pytest.mark.parametrize("length", [1, 20])
def test_shared_pages_with_a_bias_and_sinks(main_target, length):
    inputs = paged(2, 2, 1, length, 32, 16, 5) | {"attn_mask": randn(2, 2, length, 80), "sinks": randn(2)}
    inputs["block_table"][1, :3] = inputs["block_table"][0, :3]
    check(inputs)


@pytest.mark.parametrize("length", [1, 20])
def test_what_no_query_sees_is_never_read(main_target, length):
    inputs, position, left = paged(1, 2, 1, length, 32, 16, 24), 290, 200
    (table,), key = inputs["block_table"], np.arange(24 * 16)
    unseen = key[(key < position - left) | (key >= position + length)]
    for name in "kv":
        inputs[name][table[unseen // 16], :, unseen % 16] = np.nan
    table[[0, -1, -2]] = 2**31 - 1, -1, -(2**31)
    check(inputs | at(position), is_causal=True, window=(left, None))


def test_a_wrong_entry_reads_zeros(main_target):
    inputs = paged(2, 4, 1, 1, 64, 16, 10)
    inputs["block_table"][:, [1, 4, 9]] = [-1, 20, 2**31 - 1], [-(2**31), 2**27, 21]
    check(inputs | at(159, 5000), is_causal=True)


def test_no_pages(cpu):
    inputs = paged(1, 1, 1, 2, 32, 16, 2)
    assert not array(flash_attention(**tensors(inputs | {"block_table": inputs["block_table"][:, :0]}))).any()
    check(inputs | {"k": inputs["k"][:0], "v": inputs["v"][:0]})


@pytest.mark.parametrize("order", [(0, 2, 1, 3), (0, 1, 3, 2)], ids=["tokens before heads", "tokens last"])
def test_pages_are_read_in_place(main_target, order):
    inputs = paged(1, 2, 2, 20, 32, 16, 9)
    cache = tensor(np.stack([inputs[name].transpose(order) for name in "kv"]), BF16)
    q, k, v = (x.transpose(1, 2) for x in (tensor(inputs["q"], BF16), cache[0].permute(order), cache[1].permute(order)))
    o = flash_attention(q, k, v, head_first=False, block_table=tensor(inputs["block_table"]))
    assert kernels_run(o) == ["tk_attention_forward"]
    assert error(array(o.transpose(1, 2)), wanted(inputs)) <= LIMITS[BF16]


def test_dropout_is_that_of_unpaged_keys(cpu):
    inputs = paged(1, 1, 1, 20, 32, 16, 3)
    flat = {"q": inputs["q"]} | {name: unpaged(inputs[name], inputs["block_table"]) for name in "kv"}
    found = []
    for each in inputs, flat:
        Tensor.manual_seed(0)
        with Context(TRAINING=1):
            found.append(array(flash_attention(**tensors(each, F32), dropout_p=0.5)))
    np.testing.assert_array_equal(*found)


def test_one_jit_serves_every_table_and_its_length(cpu):
    inputs = paged(2, 2, 1, 1, 32, 16, 6)
    q, k, v = (tensor(inputs[name]) for name in "qkv")
    step = TinyJit(lambda table, used: flash_attention(q, k, v, block_table=table[:, :used]).realize())
    for used in 2, 6, 3, 5:
        table = np.roll(inputs["block_table"], used)
        got = step(Tensor(table).realize(), Variable("used", 1, 6).bind(used))
        assert error(got, wanted(inputs | {"block_table": table[:, :used]}, F32)) <= LIMITS[F32]


@pytest.mark.parametrize("axes", [{"q": 0, "block_table": 0}, {"q": 0}, {"q": 1, "k": 1, "v": 1}], ids=str)
def test_pages_are_sharded_by_batch_or_head(cpu, axes):
    inputs = paged(2, 4, 2, 1, 32, 16, 4)
    check(inputs, F32, {name: x.shard(("CPU:1", "CPU:2"), axes.get(name)) for name, x in tensors(inputs, F32).items()})


def test_pages_have_no_gradient(cpu):
    given = tensors(paged(1, 1, 1, 2, 32, 16, 2))
    with pytest.raises(ValueError, match="no gradient with block_table"):
        flash_attention(**given).sum().gradient(given["q"])


def ints(*shape):
    return Tensor.empty(*shape, dtype=dtypes.int32)


@pytest.mark.parametrize("change, problem, words", [
    (lambda: {"block_table": [[0, 1]]}, TypeError, "block_table must be an int Tensor, got list"),
    (lambda: {"block_table": Tensor.empty(1, 2)}, TypeError, "block_table must be an int Tensor, got dtypes.float"),
    (lambda: {"block_table": ints(2)}, ValueError, r"block_table must have the shape .* got \(2,\)"),
    (lambda: {"block_table": ints(3, 2)}, ValueError, r"batch size 1, got \(3, 2\)"),
    (lambda: {"block_table": ints(1, 2**26)}, ValueError, "block_table must cover at most"),
    (lambda: {"q": Tensor.empty(4, 8, 32)}, ValueError, "with block_table, q, k and v must all have 4 axes"),
    (lambda: {"v": Tensor.empty(5, 2, 16, 32)}, ValueError, "v must have k's pages"),
    (lambda: dict.fromkeys("kv", Tensor.empty(6, 2, 24, 32)), ValueError, "multiple of 16 rows, not 24"),
    (lambda: dict.fromkeys("kv", Tensor.empty(6, 2, 16, 32).shard(("CPU:1", "CPU:2"), 0)), ValueError, "sharded by head"),
    (lambda: {"cu_seqlens": [0, 8]}, ValueError, "cu_seqlens must be None"),
    (lambda: {"attn_mask": Tensor.empty(8, 16)}, ValueError, r"attn_mask must broadcast .* \(1, 4, 8, 32\)"),
])
def test_wrong_paged_calls(cpu, change, problem, words):
    given = {"q": Tensor.empty(1, 4, 8, 32), "k": Tensor.empty(6, 2, 16, 32), "v": Tensor.empty(6, 2, 16, 32), "block_table": ints(1, 2)}
    with pytest.raises(problem, match=words):
        flash_attention(**(given | change()))


def check_latent(inputs, value_dim, dtype=BF16, **options):
    """With v a slice of k."""
    given = tensors(inputs, dtype)
    check(inputs | {"v": inputs["k"][..., :value_dim]}, dtype, given | {"v": given["k"][..., :value_dim]}, **options)


def test_latent_pages_on_every_target(target):
    check_latent(paged(1, 4, 1, 1, 576, 16, 10) | at(140), 512, is_causal=True)


@pytest.mark.parametrize("length, dim, value_dim", [(1, 576, 512), (70, 576, 512), (20, 40, 300), (1, 40, 270)])
def test_latent_heads_with_values_of_their_own(main_target, length, dim, value_dim):
    inputs = {"q": randn(1, 2, length, dim), "k": randn(1, 1, 100, dim), "v": randn(1, 1, 100, value_dim)}
    check(inputs | at(25), is_causal=True)


@pytest.mark.parametrize("dim, value_dim, dtype", [(576, 512, F16), (330, 270, F32)])
def test_a_latent_prompt_with_options(main_target, dim, value_dim, dtype):
    inputs = {"q": randn(1, 1, 70, dim), "k": randn(1, 1, 150, dim), "sinks": randn(1), "attn_mask": randn(70, 150) > -1}
    inputs["k"][:, :, 130:] = np.nan
    check_latent(inputs | at(60), value_dim, dtype, window=(90, 0), softcap=3.0)


def test_only_the_first_columns_of_k_are_taken_for_it(cpu):
    inputs = {"q": randn(1, 1, 20, 320), "k": randn(1, 1, 40, 320)}
    given = tensors(inputs)
    check(inputs | {"v": inputs["k"][..., 32:]}, given=given | {"v": given["k"][..., 32:]})


def test_latent_heads_have_a_gradient_up_to_512(cpu):
    q, k = (tensor(randn(1, 1, 20, 288)) for _ in "qk")
    shared, apart = (flash_attention(q, k, v).square().sum().gradient(k)[0].numpy() for v in (k[..., :64], k[..., :64] * 1.0 + 1e-30))
    assert error(shared, apart) < 1e-5
    q, k = Tensor.empty(1, 1, 20, 513), Tensor.empty(1, 1, 20, 513)
    with pytest.raises(ValueError, match="gradient only for head dims up to 512, got 513 for q and 64 for v"):
        flash_attention(q, k, k[..., :64]).sum().gradient(q)


def test_heads_that_do_not_fit_are_refused():
    with running_on("sim:sm_86-nv"):
        q, k, v, too_wide = (Tensor.empty(1, 1, 8, dim, dtype=BF16) for dim in (576, 576, 512, 577))
        with pytest.raises(ValueError, match="shared memory, and sm_86-nv has 49152"):
            flash_attention(q, k, v)
        with pytest.raises(ValueError, match="q must have a head dim from 1 to 576, got 577"):
            flash_attention(too_wide, too_wide, v)
