"""What matmul computes. `xp` is numpy or a library like it."""

from __future__ import annotations

from types import ModuleType
from typing import Any, TypeAlias

Array: TypeAlias = Any  # of xp


def matmul(
    xp: ModuleType, a: Array, b: Array, *, scale_a: Array = 1.0, scale_b: Array = 1.0, use_fast_accum: bool = False
) -> Array:
    """Each scale broadcasts to its operand."""
    return (a * scale_a) @ (b * scale_b)
