"""One step of training under TinyJit, on one device or with the batch divided among several."""

from __future__ import annotations

import numpy as np
from model import LanguageModel
from numpy.typing import NDArray
from tinygrad import Context, Device, Tensor, TinyJit, nn


class Trainer:
    def __init__(self, model: LanguageModel, learning_rate: float, devices: int = 1):
        self.model, self._devices = model, tuple(Device.canonicalize(f"{Device.DEFAULT}:{i}") for i in range(devices))
        weights = nn.state.get_parameters(model)
        for weight in weights if devices > 1 else ():
            weight.shard_(self._devices)
        self.optimizer = nn.optim.AdamW(weights, lr=learning_rate)
        Tensor.realize(*self.state().values(), self.optimizer.lr)
        self._jitted_step, self._jitted_loss = TinyJit(self._step), TinyJit(model.loss)
        # Capture at once: an uncaptured step reuses no memory, and would nearly double the peak.
        self._jitted_step.cnt = self._jitted_loss.cnt = 1

    def state(self) -> dict[str, Tensor]:
        """All that a step changes, by the names that checkpoints use."""
        weights, optimizer = nn.state.get_state_dict(self.model), self.optimizer
        state = {f"model.{name}": weight for name, weight in weights.items()}
        state |= {"adam.b1_t": optimizer.b1_t, "adam.b2_t": optimizer.b2_t}
        for name, mean, variance in zip(weights, optimizer.m, optimizer.v, strict=True):
            state |= {f"adam.m.{name}": mean, f"adam.v.{name}": variance}
        return state

    def step(self, tokens: NDArray[np.int32]) -> float:
        """Learns from tokens [batch, length + 1], and returns the loss before that."""
        return float(self._jitted_step(self._placed(tokens)).item())

    def loss(self, tokens: NDArray[np.int32]) -> float:
        return float(self._jitted_loss(self._placed(tokens)).item())

    def _placed(self, tokens: NDArray[np.int32]) -> Tensor:
        if len(self._devices) == 1:
            return Tensor(tokens).realize()
        return Tensor(tokens).shard(self._devices, 0).contiguous().realize()

    @Context(TRAINING=1)
    def _step(self, tokens: Tensor) -> Tensor:
        loss = self.model.loss(tokens).backward()
        updated = self.optimizer.schedule_step()
        self.optimizer.zero_grad()  # before they are computed, so that the JIT can reuse the gradients' memory
        return loss.realize(*updated)
