"""Times tinygrad's own language model under accelerate(), with random weights, and prints a row of a table."""

from __future__ import annotations

import argparse
import functools
import statistics
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import tinytk
from tinytk.adapter.llm import supply_missing_kernels
from tinytk.llm.hybrid import delta_layers

# isort: split
import numpy as np
from tinygrad import GlobalCounters, Tensor, nn
from tinygrad.llm.gguf import ggml_data_to_tensor

from .ours import copy_bandwidth

supply_missing_kernels()
from tinygrad.llm.model import SSMConfig, Transformer, TransformerConfig  # noqa: E402

PROMPT, TOKENS, LATER_PROMPTS = 1024, 20, 3
_Q4_K, _BLOCK, _BLOCK_BYTES = 12, 256, 144  # GGUF's number for the type, and a block's weights and bytes
_POOL = 32749  # blocks that are drawn once and repeated; a prime, so that no two rows match


def _config(layers: int, width: int, hidden: int, heads: tuple[int, int, int], vocabulary: int, **more: Any) -> Any:
    """`heads` is those of the queries, those of the keys, and their dim."""
    queries, keys, dim = heads
    plain = TransformerConfig(layers, width, hidden, queries, keys, 1e-5, vocabulary, dim, 5e5, dim, dim, 2 * PROMPT)
    return replace(plain, **more)


_HYBRID = {
    "ssm": SSMConfig(conv_kernel=4, state_size=128, group_count=16, time_step_rank=16, inner_size=2048),
    "ssm_layers": (True, True, True, False) * 6,
    "attn_output_gate": True,
}
MODELS = {
    "llama-3.2-1b": _config(16, 2048, 8192, (32, 8, 64), 128256),
    "llama-3-8b": _config(32, 4096, 14336, (32, 8, 128), 128256),
    "qwen3-30b-a3b": _config(16, 2048, 768, (32, 4, 128), 151936, qk_norm=128, num_experts=128, num_experts_per_tok=8),
    "qwen3.5-0.8b": _config(24, 1024, 3584, (8, 2, 256), 248320, rope_dim=64, **_HYBRID),
}


class Timed(NamedTuple):
    """In milliseconds."""

    token: float
    first_prompt: float
    later_prompt: float


@functools.cache
def _pool(packed: bool) -> Any:
    random = np.random.default_rng(0)
    if not packed:
        return random.normal(0, 0.02, (_POOL, _BLOCK)).astype(np.float16)
    blocks = random.integers(0, 256, (_POOL, _BLOCK_BYTES), np.uint8)
    blocks[:, :4] = np.array([1e-4, 7.5e-4], np.float16).view(np.uint8)  # scales that centre the weights on 0
    return blocks


def randomise(model: Any, packed: bool) -> dict[str, int]:
    """Packed weights stay so, as tinygrad's GGUF loader leaves them. Returns each weight's bytes."""
    sizes = {}
    for name, weight in nn.state.get_state_dict(model).items():
        count = int(weight.numel())
        if weight.ndim == 1 or weight.shape[-1] % _BLOCK:
            stored = value = weight.half().contiguous().realize()
        else:
            pool = _pool(packed)
            stored = Tensor(np.resize(pool, count // _BLOCK * pool.shape[1])).realize()
            value = ggml_data_to_tensor(stored, count, _Q4_K).half() if packed else stored
        weight.replace(value.reshape(weight.shape))
        sizes[name] = stored.nbytes()
    return sizes


def bytes_of_a_token(config: Any, sizes: dict[str, int]) -> int:
    """The weights that it reads: of the experts only its own, and none to speak of in the embedding."""
    read = {name: size for name, size in sizes.items() if name != "token_embd.weight"}
    experts = sum(size for name, size in read.items() if "_exps" in name)
    chosen = experts * config.num_experts_per_tok // max(config.num_experts, 1)
    return int(sum(read.values()) - experts + chosen)


def _milliseconds(stream: Iterator[int]) -> float:
    start = time.perf_counter()
    next(stream)
    return (time.perf_counter() - start) * 1e3


def timed(model: Any, vocabulary: int) -> Timed:
    random, length = np.random.default_rng(0), model.max_context // 2

    def chat(tokens: int) -> Any:
        return model.generate(random.integers(0, vocabulary, tokens).tolist(), length)

    for _ in range(3):  # TinyJit runs, captures, and then builds its graph
        list(zip(range(3), chat(20), strict=False))
    first = _milliseconds(stream := chat(length))
    token = statistics.median(_milliseconds(stream) for _ in range(TOKENS))
    return Timed(token, first, statistics.median(_milliseconds(chat(length)) for _ in range(LATER_PROMPTS)))


def row(config: Any, packed: bool) -> str:
    """From the token's time on. The memory is all that the process holds."""
    model = Transformer(config)
    sizes = randomise(model, packed)
    with tinytk.accelerate(), delta_layers(model):
        times = timed(model, config.vocab_size)
    held = GlobalCounters.mem_used
    names = "cache_kv", "conv_state", "recurrent_state"
    caches = sum(getattr(block, name).nbytes() for block in model.blk for name in names if hasattr(block, name))
    of_copy = bytes_of_a_token(config, sizes) / (times.token / 1e3) / copy_bandwidth()
    return (
        f"{times.token:.2f} | {of_copy:.0%} | {times.first_prompt:.1f}, {times.later_prompt:.1f} | "
        f"{held / 1e6:,.0f} | {(sum(sizes.values()) + caches) / 1e6:,.0f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("weights", choices=["float16", "Q4_K"])
    args = parser.parse_args()
    print(f"| {args.model} | {args.weights} | {row(MODELS[args.model], args.weights == 'Q4_K')} |")


if __name__ == "__main__":
    main()
