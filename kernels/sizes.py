"""Arithmetic on lengths. At a call one is an int or symbolic, and inside a kernel an int or a Scalar."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias, TypeVar

from tinygrad import UOp

import tinytk as tk

Size: TypeAlias = int | UOp
AnySize = TypeVar("AnySize", int, Size, tk.Int)

EVERY_AXIS = range(32)  # for a kernel's `runtime`


def is_one(size: Size | tk.Int) -> bool:
    """Whether an axis is broadcast, which is always known while tracing."""
    return isinstance(size, int) and size == 1


def largest(size: Size) -> int:
    return size if isinstance(size, int) else int(size.vmax)


def smallest(size: Size) -> int:
    return size if isinstance(size, int) else int(size.vmin)


def last_symbolic_axis(shape: Sequence[Size]) -> int:
    return max(axis for axis, size in enumerate(shape) if not isinstance(size, int))


def at_least(size: AnySize, floor: int) -> AnySize:
    if isinstance(size, int):
        return max(size, floor)
    return size.maximum(floor) if isinstance(size, UOp) else tk.maximum(size, floor)


def ceildiv(size: AnySize, unit: AnySize) -> AnySize:
    """How many units cover `size`."""
    return (size + (unit - 1)) // unit


def power_of_two_from(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def size_class(size: int, classes: Sequence[int]) -> int:
    """The first that holds `size`, or the last. A kernel is compiled for each class, so there should be few."""
    return next((each for each in classes if size <= each), classes[-1])


def clamped(value: tk.Int, lowest: tk.Int, highest: tk.Int) -> tk.Scalar:
    return tk.minimum(tk.maximum(value, lowest), highest)
