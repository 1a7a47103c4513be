"""What swiglu computes. `xp` is numpy or a library like it."""

from __future__ import annotations

from typing import Any


def swiglu(xp: Any, x: Any, y: Any = None) -> Any:
    if y is None:
        x, y = x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]
    return x * (1 + xp.tanh(x / 2)) / 2 * y
