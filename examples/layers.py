"""The small layers that a model is made of, on tinytk's kernels or on plain tinygrad."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import fused
import numpy as np
import plain
from tinygrad import Device, Tensor, dtypes


@dataclass(frozen=True)
class Settings:
    mixer: str = "attention"
    layers: int = 2
    width: int = 64
    heads: int = 2
    length: int = 128
    vocabulary: int = 256


class Maker:
    """What layers are made from. Weights depend on the seed alone, not on the device or the ops."""

    def __init__(self, settings: Settings, baseline: bool, seed: int):
        self.settings, self.baseline, self._random = settings, baseline, np.random.default_rng(seed)

    def weight(self, *shape: int, size: float = 0.02) -> Tensor:
        return Tensor(self._random.standard_normal(shape, np.float32) * np.float32(size))


class Module:
    def __init__(self, maker: Maker):
        self.baseline = maker.baseline

    @property
    def ops(self) -> Any:
        return plain if self.baseline else fused


class Projection(Module):
    def __init__(self, maker: Maker, inputs: int, outputs: int, residual: bool = False):
        super().__init__(maker)
        self.weight = maker.weight(outputs, inputs, size=0.02 / (2 * maker.settings.layers if residual else 1) ** 0.5)

    def __call__(self, x: Tensor) -> Tensor:
        y: Tensor = self.ops.matmul(x, self.weight.cast(x.dtype).contiguous().T)
        return y


class Norm(Module):
    def __init__(self, maker: Maker):
        super().__init__(maker)
        self.gain = Tensor(np.ones(maker.settings.width, np.float32))

    def __call__(self, stream: Tensor, update: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The sum of the two, and its norm in the dtype of the layers that follow."""
        dtype = dtypes.float32 if Device.DEFAULT == "CPU" else dtypes.bfloat16  # the CPU has no fast 16-bit arithmetic
        total, normed = self.ops.add_and_norm(stream, update, self.gain, dtype)
        return total, normed
