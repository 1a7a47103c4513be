"""Decides which of a call's sizes, strides and scalars are passed at its launch, and what the kernel knows of each."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
from tinygrad import UOp, dtypes
from tinygrad.dtype import DType
from tinygrad.uop.ops import sint

from ..ir.scalar import INT32, INT64
from .views import Strided

RuntimeAxes: TypeAlias = Sequence[int] | Mapping[str, Sequence[int]]
_ACCESS_BYTES = 16  # of the widest load
_SIZE_CLASSES = (2**20, 2**30, 2**40)  # sums of a few sizes in the first still fit in 32 bits
_STRIDE_CLASSES = (INT32[1], 2**40)
_ROW_STRIDE_CLASSES = (_SIZE_CLASSES[0], *_STRIDE_CLASSES)  # in the first, 32 bits reach across a tile


@dataclass(frozen=True)
class Number:
    """The value in one slot of a launch. A kernel is compiled for all values that fit this description."""

    slot: int
    low: int
    high: int
    multiple: int = 1
    dtype: DType | None = None  # float32 or bool, if it is no integer. A float is passed as its bits


Size: TypeAlias = int | Number


@dataclass(frozen=True)
class Argument:
    """What a kernel knows about a tensor."""

    name: str
    dtype: DType
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    offset: Size = 0
    lengths: tuple[Number | None, ...] = ()  # the real one, for a symbolic axis that is compiled for its largest size
    written: bool = False
    initialised: bool = True


def axes_of(runtime: RuntimeAxes, path: str, rank: int) -> set[int]:
    """The run-time axes of a tensor. In a mapping the longest key that starts its path decides, or else "*"."""
    if isinstance(runtime, Mapping):
        while path and path not in runtime:
            path = path.rpartition(".")[0]
        runtime = runtime.get(path or "*", ())
    return {axis % rank for axis in runtime if -rank <= axis < rank}


class Numbers:
    """Those of one call. `values` has each by its slot."""

    def __init__(self) -> None:
        self.values: list[sint] = []
        self._symbolic: dict[tuple[UOp, int], Number] = {}

    @property
    def largest(self) -> list[int]:
        return [int(value.vmax) if isinstance(value, UOp) else value for value in self.values]

    def describe(self, name: str, view: Strided, shape: Sequence[sint], runtime: Collection[int]) -> Argument:
        """`view` has the tensor at its largest, and `shape` its real sizes."""
        unit = _ACCESS_BYTES // view.dtype.itemsize
        sizes: list[Size] = []
        lengths = []
        for axis, (real, largest) in enumerate(zip(shape, view.shape, strict=True)):
            is_symbolic = isinstance(real, UOp)
            if axis in runtime:
                sizes.append(self._size(real if is_symbolic else largest, unit if view.strides[axis] == 1 else 1))
            else:
                sizes.append(largest)
            lengths.append(self._of_symbol(real, 1) if isinstance(real, UOp) and axis not in runtime else None)
        argument = Argument(name, view.dtype, tuple(sizes), view.strides, view.offset, tuple(lengths))
        if not runtime:
            return argument
        # Only the axes that are slower than a run-time one have strides that depend on it.
        fastest = min((view.strides[axis] for axis in runtime if view.strides[axis]), default=max(view.strides))
        row_stride = min((x for x in view.strides if x > 1), default=0) if fastest == 1 else 0
        strides = tuple(
            x if x <= max(fastest, 1) else self._distance(x, unit, fastest, of_rows=x == row_stride)
            for x in view.strides
        )
        return replace(argument, strides=strides, offset=view.offset and self._distance(view.offset, unit, fastest))

    def scalar(self, name: str, value: float | UOp) -> Number:
        if isinstance(value, bool):
            return self._add(int(value), 0, 1, dtype=dtypes.bool)
        if isinstance(value, float):
            with np.errstate(over="ignore"):
                return self._add(int(np.float32(value).view(np.int32)), *INT32, dtype=dtypes.float32)
        if isinstance(value, UOp) and not (dtypes.is_int(value.dtype) and value.device is None and value.shape == ()):
            raise TypeError(f"{name} must be an integer expression of bound Variables, got a UOp of {value.dtype}")
        low, high = (value.vmin, value.vmax) if isinstance(value, UOp) else (value, value)
        for limits in INT32, INT64:
            if limits[0] <= low and high <= limits[1]:
                return self._add(value, *limits)
        raise ValueError(f"{name} must fit in 64 bits with its sign, got {value}")

    def _size(self, size: sint, unit: int) -> Size:
        """0 and 1 are compiled in, since they mean an empty tensor and broadcasting."""
        if isinstance(size, UOp):
            return self._of_symbol(size, unit if size.divides(unit) is not None else 1)
        return size if size <= 1 else self._add(size, 1, _class(size, _SIZE_CLASSES), unit if size % unit == 0 else 1)

    def _of_symbol(self, size: UOp, multiple: int) -> Number:
        """A symbol that several tensors share is one number, so the kernel knows that their lengths are equal."""
        if (size, multiple) not in self._symbolic:
            low, high = int(size.vmin >= 1), _class(int(size.vmax), _SIZE_CLASSES)
            self._symbolic[size, multiple] = self._add(size, low, high, multiple)
        return self._symbolic[size, multiple]

    def _distance(self, elements: int, unit: int, fastest: int, of_rows: bool = False) -> Number:
        """A stride or an offset. It is either fully aligned or as aligned as it would be at any length."""
        multiple = unit if elements % unit == 0 else math.gcd(elements, unit, fastest)
        return self._add(elements, 1, _class(elements, _ROW_STRIDE_CLASSES if of_rows else _STRIDE_CLASSES), multiple)

    def _add(self, value: sint, low: int, high: int, multiple: int = 1, dtype: DType | None = None) -> Number:
        self.values.append(value)
        return Number(len(self.values) - 1, low, high, multiple, dtype)


def _class(value: int, classes: Sequence[int]) -> int:
    return next((bound for bound in classes if value <= bound), value)
