"""The small layers that a model is made of, in plain tinygrad."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from tinygrad import Device, Tensor, dtypes

EPSILON = 1e-6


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


class Projection:
    def __init__(self, maker: Maker, inputs: int, outputs: int, residual: bool = False):
        self.weight = maker.weight(outputs, inputs, size=0.02 / (2 * maker.settings.layers if residual else 1) ** 0.5)

    def __call__(self, x: Tensor) -> Tensor:
        return x @ self.weight.cast(x.dtype).T


class Norm:
    def __init__(self, maker: Maker):
        self.gain = Tensor(np.ones(maker.settings.width, np.float32))

    def __call__(self, x: Tensor) -> Tensor:
        """The result has the dtype of the layers that follow."""
        dtype = dtypes.float32 if Device.DEFAULT == "CPU" else dtypes.bfloat16  # the CPU has no fast 16-bit arithmetic
        x = x.float()
        return (x * (x.square().mean(-1, keepdim=True) + EPSILON).rsqrt() * self.gain).cast(dtype)


def gated(gate: Tensor, value: Tensor) -> Tensor:
    return (gate.float().silu() * value).cast(gate.dtype)
