"""What matmul computes. `xp` is numpy or a library like it."""

from __future__ import annotations

from typing import Any


def matmul(xp: Any, a: Any, b: Any) -> Any:
    return a @ b
