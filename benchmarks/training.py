"""Times a training step of examples/model.py at GPT-2-small's size.

It runs on tinytk, on plain tinygrad, or as the same model in PyTorch.
"""

from __future__ import annotations

import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .cases import EXAMPLES, GPT2

RATE, WARM_UP, STEPS = 3e-4, 3, 10
Step = Callable[[NDArray[np.int32]], float]


def timed_steps(step: Step) -> dict[str, Any]:
    """By the host's clock, from tokens in the host's memory to the loss there.

    The tokens follow Zipf's law, so that the loss falls.
    """
    random, losses, seconds = np.random.default_rng(0), [], []
    for _ in range(WARM_UP + STEPS):
        tokens = (random.zipf(1.2, (GPT2.batch, GPT2.length + 1)) % GPT2.vocabulary).astype(np.int32)
        start = time.perf_counter()
        losses.append(step(tokens))
        seconds.append(time.perf_counter() - start)
    return {"ms": statistics.median(seconds[WARM_UP:]) * 1e3, "losses": losses}


def in_tinygrad(weights: Path, baseline: bool) -> dict[str, Any]:
    from .ours import peak_memory

    sys.path.insert(0, str(EXAMPLES))
    from layers import Settings
    from model import LanguageModel
    from tinygrad import nn
    from trainer import Trainer

    settings = Settings("attention", GPT2.layers, GPT2.width, GPT2.heads, GPT2.length, GPT2.vocabulary)
    with peak_memory() as peaks:
        trainer = Trainer(LanguageModel(settings, baseline), RATE)
        if not baseline:
            arrays: dict[str, Any] = {
                name: weight.numpy() for name, weight in nn.state.get_state_dict(trainer.model).items()
            }
            np.savez(weights, **arrays)
        return timed_steps(trainer.step) | {"peak_bytes": max(peaks)}


def in_torch(weights: Path) -> dict[str, Any]:
    """Eager, under autocast, with PyTorch's own fused attention, RMS norm and AdamW, from the same weights."""
    import torch
    from torch.nn import functional

    w = {name: torch.from_numpy(array).cuda().requires_grad_() for name, array in np.load(weights).items()}
    optimizer = torch.optim.AdamW(w.values(), RATE, fused=True)

    def norm(x: Any, name: str) -> Any:
        return functional.rms_norm(x, (GPT2.width,), w[f"{name}.gain"], 1e-6).bfloat16()

    def linear(x: Any, name: str) -> Any:
        return functional.linear(x, w[f"{name}.weight"])

    def loss_of(tokens: Any) -> Any:
        stream = functional.embedding(tokens[:, :-1], w["tokens.weight"]) + w["positions"]
        for layer in (f"layers.{i}" for i in range(GPT2.layers)):
            x = norm(stream, f"{layer}.before_mixer")
            q, k, v = (
                linear(x, f"{layer}.mixer.{name}").unflatten(2, (GPT2.heads, -1)).transpose(1, 2)
                for name in ("query", "key", "value")
            )
            mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            stream = stream + linear(mixed.transpose(1, 2).flatten(2), f"{layer}.mixer.out")
            gate, value = linear(norm(stream, f"{layer}.before_mlp"), f"{layer}.up").chunk(2, -1)
            stream = stream + linear(functional.silu(gate) * value, f"{layer}.down")
        return functional.cross_entropy(linear(norm(stream, "norm"), "tokens").flatten(0, 1), tokens[:, 1:].flatten())

    def step(tokens: NDArray[np.int32]) -> float:
        with torch.autocast("cuda", torch.bfloat16):
            loss = loss_of(torch.from_numpy(tokens).cuda().long())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return float(loss.item())

    return timed_steps(step) | {"peak_bytes": torch.cuda.max_memory_allocated()}


if __name__ == "__main__":
    who, path = sys.argv[1], Path(sys.argv[2])
    print(json.dumps(in_torch(path) if who == "PyTorch" else in_tinygrad(path, baseline=who == "tinygrad")))
