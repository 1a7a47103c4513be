"""What matmul computes. `xp` is numpy or a library like it."""

from __future__ import annotations

from types import ModuleType
from typing import Any, TypeAlias

Array: TypeAlias = Any  # of xp


def matmul(xp: ModuleType, a: Array, b: Array) -> Array:
    return a @ b
