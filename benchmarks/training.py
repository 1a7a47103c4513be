"""Times a training step of examples/model.py at GPT-2-small's size.

It runs on tinytk, on plain tinygrad, or as the same model in PyTorch.
"""

from __future__ import annotations

import contextlib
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

    import tinytk

    settings = Settings("attention", GPT2.layers, GPT2.width, GPT2.heads, GPT2.length, GPT2.vocabulary)
    with peak_memory() as peaks, contextlib.nullcontext() if baseline else tinytk.accelerate():
        trainer = Trainer(LanguageModel(settings, baseline), RATE)
        if not baseline:
            arrays: dict[str, Any] = {
                name: weight.numpy() for name, weight in nn.state.get_state_dict(trainer.model).items()
            }
            np.savez(weights, **arrays)
        return timed_steps(trainer.step) | {"peak_bytes": max(peaks)}


def in_torch(weights: Path) -> dict[str, Any]:
    """Under torch.compile and autocast, in a CUDA graph, with the fused AdamW, from the same weights."""
    import torch
    from torch.nn import functional

    w = {name: torch.from_numpy(array).cuda().requires_grad_() for name, array in np.load(weights).items()}
    optimizer = torch.optim.AdamW(w.values(), RATE, fused=True, capturable=True)

    def norm(x: Any, gain: Any) -> Any:
        return functional.rms_norm(x, (GPT2.width,), gain, 1e-6).bfloat16()

    @torch.compile(dynamic=False)
    def layer(stream: Any, own: dict[str, Any]) -> Any:
        def linear(x: Any, name: str) -> Any:
            return functional.linear(x, own[f"{name}.weight"])

        x = norm(stream, own["before_mixer.gain"])
        q, k, v = (
            linear(x, f"mixer.{name}").unflatten(2, (GPT2.heads, -1)).transpose(1, 2)
            for name in ("query", "key", "value")
        )
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        stream = stream + linear(mixed.transpose(1, 2).flatten(2), "mixer.out")
        gate, value = linear(norm(stream, own["before_mlp.gain"]), "up").chunk(2, -1)
        return stream + linear(functional.silu(gate) * value, "down")

    @torch.compile(dynamic=False)
    def loss_of(stream: Any, targets: Any) -> Any:
        logits = functional.linear(norm(stream, w["norm.gain"]), w["tokens.weight"])
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())

    def learn(tokens: Any) -> Any:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            stream = functional.embedding(tokens[:, :-1], w["tokens.weight"]) + w["positions"]
            for prefix in (f"layers.{i}." for i in range(GPT2.layers)):
                stream = layer(stream, {x.removeprefix(prefix): w[x] for x in w if x.startswith(prefix)})
            loss = loss_of(stream, tokens[:, 1:])
        loss.backward()
        optimizer.step()
        return loss.detach()

    return timed_steps(_GraphedStep(learn)) | {"peak_bytes": torch.cuda.max_memory_allocated()}


class _GraphedStep:
    """The last step of the warm-up is captured in a CUDA graph, which the later ones replay."""

    def __init__(self, learn: Callable[[Any], Any]):
        import torch

        self._learn, self._count = learn, 0
        self._stream, self._graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        self._tokens = torch.zeros(GPT2.batch, GPT2.length + 1, dtype=torch.long, device="cuda")

    def __call__(self, tokens: NDArray[np.int32]) -> float:
        import torch

        self._count += 1
        self._tokens.copy_(torch.from_numpy(tokens))
        if self._count < WARM_UP:
            torch.cuda.synchronize()
            with torch.cuda.stream(self._stream):
                return float(self._learn(self._tokens).item())
        if self._count == WARM_UP:
            with torch.cuda.graph(self._graph):
                self._loss = self._learn(self._tokens)
        self._graph.replay()
        return float(self._loss.item())


if __name__ == "__main__":
    who, path = sys.argv[1], Path(sys.argv[2])
    print(json.dumps(in_tinygrad(path, who == "tinygrad") if who in ("tinytk", "tinygrad") else in_torch(path)))
