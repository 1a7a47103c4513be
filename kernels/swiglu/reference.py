"""What swiglu computes. `xp` is numpy or a library like it."""

from __future__ import annotations

from types import ModuleType
from typing import Any, TypeAlias

Array: TypeAlias = Any  # of xp


def swiglu(xp: ModuleType, x: Array, y: Array | None = None) -> Array:
    if y is None:
        half = x.shape[-1] // 2
        x, y = x[..., :half], x[..., half:]
    sigmoid = (1 + xp.tanh(x / 2)) / 2  # unlike exp, tanh cannot overflow
    return x * sigmoid * y
