"""What is timed: each op's shapes, and inputs that both frameworks can make alike from a seed."""

from __future__ import annotations

import functools
import itertools
import math
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import hooks

FP8 = "fp8e4m3"
EXAMPLES = Path(__file__).parents[1] / "examples"
_POOL = 2**22 + 15  # random values are drawn once and repeated; a prime, so that no two rows of a tensor match


@functools.cache
def _normal_pool(seed: str) -> NDArray[np.float32]:
    return np.random.default_rng(zlib.crc32(seed.encode())).standard_normal(_POOL, np.float32)


@dataclass(frozen=True)
class Input:
    shape: tuple[int, ...]
    checked: tuple[slice, ...] = ()  # the part from which the checked part of the result can be computed
    kind: str = "normal"
    dtype: str = "bfloat16"

    @property
    def bytes(self) -> int:
        return {"float32": 4, "bfloat16": 2, FP8: 1}[self.dtype] * math.prod(self.shape)

    def values(self, seed: str) -> NDArray[Any]:
        """float32, or the bit patterns of a narrower dtype."""
        pool = _normal_pool(seed)
        if self.kind == "log gate":
            pool = -np.logaddexp(0, -pool - 2)
        elif self.kind == "beta":
            pool = 1 + np.tanh(pool / 2)
        if self.kind != "unit rows":
            return np.resize(self._stored(pool), self.shape)
        rows = np.resize(pool, self.shape)
        return self._stored(rows / np.linalg.norm(rows, axis=-1, keepdims=True))

    def _stored(self, values: NDArray[Any]) -> NDArray[Any]:
        if self.dtype == FP8:
            bits = (values * np.float32(2**-120)).view(np.uint32)  # which has e4m3's exponent in its lowest four bits
            return (bits >> 24 & 0x80 | bits >> 20 & 0x7F).astype(np.uint8)
        return values if self.dtype == "float32" else (values.view(np.int32) >> 16).astype(np.int16)


@dataclass(frozen=True)
class Case:
    group: str
    shape: str
    op: str
    inputs: dict[str, Input]
    output: Input
    flops: tuple[float, float] = (0, 0)  # forward, and forward plus backward
    options: dict[str, Any] = field(default_factory=dict)
    passes: tuple[str, ...] = ("forward", "both")
    target: str | None = None  # forced
    against: str | None = None  # another of our own cases, where that is the comparison
    like: str | None = None  # the group whose peers it has, if not its own
    by_name: tuple[str, ...] = ()  # the inputs that we and the peers take in different places
    transposed: tuple[str, ...] = ()  # the inputs that the op gets as transposed views
    recipe: Callable[..., dict[str, Any]] | None = None  # which takes the inputs `by_name`, and gives attention's hooks
    page: int = 0  # if not 0, we get k and v in shuffled pages of so many rows

    @property
    def name(self) -> str:
        return f"{self.group} {self.shape}"

    def call(self, op: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
        """The op's output. `options` replace the case's own."""
        given = dict(zip(self.inputs, inputs, strict=True))
        given |= {name: given[name].T for name in self.transposed}
        named = {name: given.pop(name) for name in self.by_name}
        result = op(*given.values(), **named, **(self.options | options))
        return result[0] if isinstance(result, tuple) else result

    def hooked(self, op: Callable[..., Any], framework: hooks.Framework) -> Callable[..., Any]:
        if (recipe := self.recipe) is None:
            return op
        batch, heads, length, _ = self.output.shape
        setting = hooks.setting_for(framework, batch, heads, length)
        if self.by_name:
            return lambda *inputs, **learned: op(*inputs, **recipe(setting, **learned))
        keywords = recipe(setting)
        if "mask_mod" in keywords:
            keywords["mask_mod"] = framework.block_mask(keywords["mask_mod"], batch, heads, length, length)
        return functools.partial(op, **keywords)

    @property
    def bytes(self) -> tuple[int, int]:
        """The least that must move.

        Forward reads the inputs and writes the output; backward reads them again, and writes gradients.
        """
        inputs = sum(x.bytes for x in self.inputs.values())
        return inputs + self.output.bytes, 3 * inputs + 2 * self.output.bytes


class Model(NamedTuple):
    batch: int
    length: int
    layers: int
    width: int
    heads: int
    vocabulary: int

    @property
    def flops(self) -> float:
        """Of one step: six for each token and weight in a matrix, and causal attention's."""
        weights = 12 * self.layers * self.width**2 + self.vocabulary * self.width
        return self.batch * self.length * (6 * weights + 7 * self.layers * self.length * self.width)


FORCED = "sm_80", "sm_89"  # an A100's path and an RTX 4090's, each with its own limit on shared memory
GPT2 = Model(batch=16, length=1024, layers=12, width=768, heads=12, vocabulary=50304)
# Each op's case with the most kernels.
FIRST_CALLS = {
    "attention": "attention 4,16,16,4096,128 causal",
    "linear": "linear 1,32768,8,128",
    "gla": "gla 8,4096,16,128",
    "delta": "delta 1,32768,16,128",
    "kda": "kda 8,4096,16,128",
    "conv": "conv 8,4096,6144",
    "path": "path 2,4096,16,128",
    "hgrn": "hgrn 1,32768,1024",
    "swiglu": "swiglu 8192,2816",
    "matmul": "matmul 16384,768,3072",
}


def attention(batch: int, heads: int, key_heads: int, length: int, dim: int, causal: bool) -> Case:
    queries = Input((batch, heads, length, dim), np.s_[-1:, -heads // key_heads :])
    keys = Input((batch, key_heads, length, dim), np.s_[-1:, -1:])
    flops = 4 * batch * heads * length * length * dim / (1 + causal)
    return Case(
        "attention",
        f"{batch},{heads},{key_heads},{length},{dim}{' causal' * causal}",
        "flash_attention",
        {"q": queries, "k": keys, "v": keys},
        queries,
        (flops, 3.5 * flops),
        {"is_causal": causal},
    )


def forced(case: Case, target: str) -> Case:
    return replace(case, group=target, target=target)


def decode(batch: int, heads: int, key_heads: int, length: int, dim: int) -> Case:
    whole = attention(batch, heads, key_heads, length, dim, causal=False)
    query = replace(whole.output, shape=(batch, heads, 1, dim))
    return replace(
        whole,
        group="decode",
        inputs=whole.inputs | {"q": query},
        output=query,
        flops=(whole.flops[0] / length, 0),
        options={"is_causal": True, "q_offset": length - 1},
        passes=("forward",),
    )


def paged(plain: Case) -> Iterator[Case]:
    for page in 16, 256:
        yield replace(plain, group="paged", shape=f"{plain.shape} by {page}", page=page, against=plain.name)


def dense_mask(batch: int, heads: int, length: int, dim: int) -> Case:
    """A causal mask as a bool tensor, which is how tinygrad's models pass it."""
    plain = attention(batch, heads, heads, length, dim, causal=True)
    return replace(plain, shape=f"{plain.shape} mask", options={"is_causal": False}, recipe=hooks.dense_causal)


def sparse_attention() -> Iterator[Case]:
    dense = replace(attention(1, 16, 16, 16384, 128, causal=True), group="sparse", shape="causal 16k")
    yield dense
    for name, share, options in (
        ("window 1024", 8, {"window": (1023, 0)}),
        ("16 packed", 16, {"cu_seqlens": list(range(0, 16385, 1024))}),
    ):
        yield replace(
            dense,
            shape=name,
            options=dense.options | options,
            against=dense.name,
            flops=(dense.flops[0] / share, dense.flops[1] / share),
        )


def programmed_attention(batch: int, heads: int, length: int, dim: int) -> Iterator[Case]:
    """What is checked is the first head of every sequence, so that the hooks see the same indices there."""
    plain = attention(batch, heads, heads, length, dim, causal=False)
    x = replace(plain.output, checked=np.s_[:, :1])
    base = replace(plain, group="flex", inputs=dict.fromkeys("qkv", x), output=x, options={})
    for recipe in hooks.alibi, hooks.prefix, hooks.documents, hooks.neighbourhood:
        share = hooks.seen_share(recipe, batch, length)
        flops = share * plain.flops[0], share * plain.flops[1]
        yield replace(base, shape=f"{recipe.__name__} {plain.shape}", recipe=recipe, flops=flops)
    learned = base.inputs | {"biases": Input((heads, 2 * hooks.T5_REACH + 1), np.s_[:1,], dtype="float32")}
    yield replace(base, shape=f"t5 {plain.shape}", recipe=hooks.t5, inputs=learned, by_name=("biases",))


def causal_by_hook(batch: int, heads: int, length: int, dim: int) -> Case:
    plain = attention(batch, heads, heads, length, dim, causal=True)
    return replace(plain, group="mask_mod", options={}, recipe=hooks.causal, against=plain.name)


def fp8_attention(plain: Case) -> Case:
    inputs = {name: replace(x, dtype=FP8) for name, x in plain.inputs.items()}
    flops = plain.flops[0] / 2, 0  # the floor counts at bfloat16's rate
    return replace(plain, group="fp8 attention", inputs=inputs, flops=flops, passes=("forward",), against=plain.name)


def linear(batch: int, length: int, heads: int, dim: int) -> Case:
    x, flops = Input((batch, length, heads, dim), np.s_[-1:, :, -1:]), 4 * batch * length * heads * dim * dim
    return Case(
        "linear",
        f"{batch},{length},{heads},{dim}",
        "linear_attention",
        dict.fromkeys("qkv", x),
        x,
        (flops, 3 * flops),
        {"head_first": False},
    )


def gated(batch: int, length: int, heads: int, dim: int) -> Case:
    """Linear attention with a gate per head. The peer refuses its backward on Hopper."""
    plain = linear(batch, length, heads, dim)
    gate = Input((batch, length, heads), plain.output.checked, "log gate", dtype="float32")
    return replace(plain, group="gated", inputs=plain.inputs | {"g": gate}, by_name=("g",), passes=("forward",))


def gla(batch: int, length: int, heads: int, dim: int) -> Case:
    """Linear attention with a gate per channel."""
    plain = linear(batch, length, heads, dim)
    gate = replace(plain.output, kind="log gate")
    return replace(plain, group="gla", inputs=plain.inputs | {"g": gate}, by_name=("g",))


def delta(batch: int, length: int, heads: int, dim: int) -> Case:
    """With a gate per head. A token reads the state twice, and writes it once."""
    x = Input((batch, length, heads, dim), np.s_[-1:, :, -1:])
    unit = replace(x, kind="unit rows")
    beta = Input(x.shape[:3], x.checked, "beta", dtype="float32")
    flops = 6 * batch * length * heads * dim * dim
    return Case(
        "delta",
        f"{batch},{length},{heads},{dim}",
        "delta_rule",
        {"q": unit, "k": unit, "v": x, "beta": beta, "g": replace(beta, kind="log gate")},
        x,
        (flops, 3 * flops),
        {"head_first": False},
        by_name=("beta", "g"),
    )


def kda(batch: int, length: int, heads: int, dim: int) -> Case:
    """The delta rule with a gate per channel."""
    per_head = delta(batch, length, heads, dim)
    gate = replace(per_head.inputs["g"], shape=per_head.output.shape)
    return replace(per_head, group="kda", inputs=per_head.inputs | {"g": gate})


def conv(batch: int, length: int, width: int, taps: int) -> Case:
    """It has no peer: its floor is a copy of its bytes."""
    x = Input((batch, length, width), np.s_[:, :, -8:])  # the weight's gradient sums over the whole batch
    weight = Input((width, taps), np.s_[-8:,])
    inputs = {"x": x, "weight": weight}
    return Case("conv", f"{batch},{length},{width}", "causal_conv1d", inputs, x, options={"silu": True})


def path(batch: int, length: int, heads: int, dim: int) -> Case:
    x, flops = Input((batch, length, heads, dim), np.s_[-1:, :, -1:]), 2 * batch * heads * length * length * dim
    inputs = dict.fromkeys("qkv", x) | {
        "w": replace(x, kind="unit rows", dtype="float32"),
        "beta": Input(x.shape[:3], x.checked, "beta", dtype="float32"),
    }
    return Case(
        "path",
        f"{batch},{length},{heads},{dim}",
        "path_attention",
        inputs,
        x,
        (flops, 3.5 * flops),
        {"head_first": False},
    )


def hgrn(batch: int, length: int, width: int) -> Case:
    x = Input((batch, length, width), np.s_[-1:, :, -8:])
    return Case("hgrn", f"{batch},{length},{width}", "hgrn", {"x": x, "g": replace(x, kind="log gate")}, x)


def swiglu(rows: int, width: int) -> Case:
    x = Input((rows, width), np.s_[-64:,])
    return Case("swiglu", f"{rows},{width}", "swiglu", {"x": x, "y": x}, x)


def matmul(m: int, n: int, k: int) -> Case:
    return Case(
        "matmul",
        f"{m},{n},{k}",
        "matmul",
        {"a": Input((m, k)), "b": Input((k, n))},
        Input((m, n)),
        (2 * m * n * k, 6 * m * n * k),
    )


def few_rows(m: int, n: int, k: int) -> Case:
    """A layer of a model that is generating, whose weight is stored as tinygrad's `Linear` has it."""
    plain = matmul(m, n, k)
    inputs = plain.inputs | {"b": Input((n, k))}
    return replace(plain, group="rows", inputs=inputs, passes=("forward",), transposed=("b",))


def fp8_matmul(m: int, n: int, k: int, scaling: str, fast: bool) -> Case:
    """Both operands have the summed axis last in memory, as `torch._scaled_mm` needs."""
    shapes = ((m, 1), (1, n)) if scaling == "row" else ((1, 1), (1, 1))
    scale_a, scale_b = (Input(shape, kind="beta", dtype="float32") for shape in shapes)
    return Case(
        "fp8 matmul",
        f"{m},{n},{k} by {scaling}{', fast sums' * fast}",
        "matmul",
        {"a": Input((m, k), dtype=FP8), "b": Input((n, k), dtype=FP8), "scale_a": scale_a, "scale_b": scale_b},
        Input((m, n)),
        (m * n * k, 0),
        {"use_fast_accum": fast},
        passes=("forward",),
        by_name=("scale_a", "scale_b"),
        transposed=("b",),
    )


def ten_times_longer() -> Iterator[Case]:
    """Each is a case above, at ten times its length."""
    tall = matmul(163840, 768, 3072)
    a, output = (replace(x, checked=np.s_[-64:,]) for x in (tall.inputs["a"], tall.output))
    tall = replace(tall, inputs=tall.inputs | {"a": a}, output=output, passes=("forward",))
    for case in linear(1, 327680, 8, 128), hgrn(1, 327680, 1024), swiglu(81920, 2816), tall:
        yield replace(case, group="longer", shape=case.name)


def _in_group(group: str, case: Case) -> Case:
    """For a group of several ops. The case keeps its op's peers."""
    return replace(case, group=group, shape=case.name, like=case.group)


def between() -> Iterator[Case]:
    """Sizes that are no multiple of a tile, a dense mask, and a weight's gradient, whose result is small."""
    for case in (
        attention(3, 20, 20, 3001, 128, causal=True),
        dense_mask(4, 16, 4096, 128),
        linear(5, 3001, 24, 128),
        path(3, 3001, 16, 64),
        hgrn(3, 5001, 1000),
        swiglu(10001, 3000),
        matmul(5000, 3000, 1000),
        matmul(3001, 3001, 3001),
        matmul(768, 768, 16384),
    ):
        yield _in_group("between", case)


def of_real_models() -> Iterator[Case]:
    """What models ask for at small batches and ragged lengths, which the other groups' shapes are not."""
    causal = [
        (1, 32, 8, 512, 128),  # Llama-3-8B
        (1, 32, 8, 2047, 128),
        (4, 32, 8, 1000, 64),  # Llama-3.2-1B
        (1, 28, 4, 4096, 128),  # Qwen2.5-7B
        (2, 14, 2, 777, 64),  # Qwen2.5-0.5B
        (8, 9, 3, 2048, 64),  # SmolLM2-135M
        (64, 12, 12, 256, 64),  # GPT-2
        (2, 32, 32, 2048, 96),  # Phi-3
        (1, 16, 16, 4096, 192),  # DeepSeek-V2-Lite's keys
        (2, 8, 1, 2048, 256),  # Gemma-2B
        (1, 16, 8, 4096, 256),  # Gemma-2-9B
    ]
    unmasked = [
        (128, 12, 12, 197, 64),  # ViT-B/16
        (32, 16, 16, 257, 80),  # ViT-H/14
        (32, 16, 16, 512, 64),  # BERT-large
        (8, 20, 20, 1500, 64),  # Whisper-large
        (2, 10, 10, 4096, 64),  # SDXL
        (1, 24, 24, 4608, 128),  # FLUX.1
    ]
    caches = [(1, 32, 8, 2048, 128), (32, 32, 8, 300, 128), (8, 28, 4, 5000, 128), (4, 32, 8, 1000, 64)]
    products = [
        (512, 512, 512),
        (4096, 64, 4096),  # LoRA, down
        (4096, 4096, 64),  # and up
        (16, 14336, 4096),  # Llama-3-8B
        (128, 4096, 4096),
        (512, 14336, 4096),
        (2047, 4096, 14336),
        (2047, 1024, 4096),
        (4000, 8192, 2048),  # Llama-3.2-1B
        (1554, 4864, 896),  # Qwen2.5-0.5B
        (16384, 576, 1536),  # SmolLM2-135M
        (25216, 2304, 768),  # ViT-B/16
        (12000, 1280, 5120),  # Whisper-large
        (300, 768, 2048),  # an expert of Qwen3-30B-A3B
        (4096, 50304, 768),  # GPT-2's classes
    ]
    cases = [
        *(attention(*shape, causal=shape in causal) for shape in (*causal, *unmasked)),
        *itertools.starmap(decode, caches),
        *itertools.starmap(matmul, products),
        *itertools.starmap(linear, [(4, 2048, 16, 64), (1, 4000, 16, 128)]),
        *itertools.starmap(swiglu, [(512, 14336), (1554, 4864)]),
    ]
    return (_in_group("models", case) for case in cases)


def ragged() -> Iterator[Case]:
    """Real models' layers at arbitrary numbers of tokens."""
    causal = [
        (5, 16, 16, 1300, 128),
        (3, 28, 4, 2500, 128),
        (7, 12, 12, 1800, 64),
        (2, 40, 40, 3500, 128),
        (24, 16, 16, 600, 128),
    ]
    products = [
        (1234, 3584, 18944),
        (777, 11008, 4096),
        (3000, 5120, 1280),
        (6304, 768, 3072),
        (200, 4096, 1024),
        (2500, 1536, 8960),
        (900, 2048, 5632),
        (8192, 1152, 4304),
        (77, 3072, 768),
        (1500, 384, 1536),
        (640, 12288, 4096),
        (3333, 960, 2560),
        (1800, 6144, 4096),
        (450, 8960, 1536),
        (5500, 2560, 2560),
        (1100, 1024, 2816),
        (9000, 3584, 3584),
        (2700, 13824, 5120),
        (350, 2304, 768),
        (7200, 640, 2048),
    ]
    cases = *(attention(*shape, causal=True) for shape in causal), *itertools.starmap(matmul, products)
    return (_in_group("ragged", case) for case in cases)


def all_cases() -> Iterator[Case]:
    dense = [
        attention(*shape, causal=False)
        for shape in ((16, 16, 16, 1024, 128), (4, 16, 16, 4096, 128), (1, 16, 16, 16384, 128))
    ]
    dense += [
        attention(*shape, causal=True)
        for shape in ((4, 16, 16, 4096, 128), (2, 32, 8, 8192, 128), (4, 32, 32, 4096, 64), (16, 12, 12, 1024, 64))
    ]
    yield from dense
    yield from (forced(case, target) for target in FORCED for case in dense)
    caches = decode(16, 32, 8, 8192, 128), decode(64, 32, 8, 512, 128)
    yield from (*caches, decode(1, 32, 8, 131072, 128))
    yield from itertools.chain(*map(paged, caches))
    yield from sparse_attention()
    programmed = (4, 16, 4096, 128), (16, 12, 1024, 64)
    yield from itertools.chain(*itertools.starmap(programmed_attention, programmed))
    yield from itertools.starmap(causal_by_hook, programmed)
    yield from (fp8_attention(case) for case in dense if not case.options["is_causal"])
    yield from itertools.starmap(linear, [(8, 4096, 16, 128), (8, 4096, 32, 64), (1, 32768, 8, 128)])
    yield from itertools.starmap(gated, [(8, 4096, 16, 128), (2, 8192, 8, 256)])
    yield gla(8, 4096, 16, 128)
    yield from itertools.starmap(delta, [(8, 4096, 16, 128), (1, 32768, 16, 128)])
    yield kda(8, 4096, 16, 128)
    yield conv(8, 4096, 6144, taps=4)
    yield from itertools.starmap(path, [(4, 4096, 16, 64), (2, 4096, 16, 128), (1, 16384, 16, 64)])
    yield from itertools.starmap(hgrn, [(4, 2048, 512), (8, 4096, 2048), (1, 32768, 1024)])
    yield from itertools.starmap(swiglu, [(16384, 14336), (8192, 2816)])
    products = (8192, 8192, 8192), (16384, 3072, 768), (16384, 768, 3072)
    yield from itertools.starmap(matmul, products)
    weights = (2048, 2048), (4096, 4096), (14336, 4096), (4096, 14336)
    yield from (few_rows(rows, *weight) for rows in (1, 16) for weight in weights)
    yield from (
        fp8_matmul(*sizes, *kind) for kind in (("tensor", False), ("row", False), ("row", True)) for sizes in products
    )
    yield from between()
    yield from of_real_models()
    yield from ragged()
    yield from ten_times_longer()


def chosen(patterns: list[str]) -> list[Case]:
    """The cases whose names start with a pattern, and those of our own that they are compared with."""
    named = [case for case in all_cases() if not patterns or case.name.startswith(tuple(patterns))]
    names = {name for case in named for name in (case.name, case.against)}
    return [case for case in all_cases() if case.name in names]
