"""A kernel's tensors, and tiles of them."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tinygrad import dtypes
from tinygrad.dtype import DType

from ..errors import KernelError
from ..ir import uops
from ..ir.arithmetic import maximum, minimum
from ..ir.scalar import Int, Scalar, assume, check_dtype, integer, known, scalar
from ..ir.statements import Atomic, Store
from ..ir.tensors import GlobalWindow, Interval, Parameter, at_position
from .gather import Gather
from .memory import MemoryTile, slice_bounds
from .recorder import current
from .spans import Span
from .tile import Tile

_WHOLE = object()  # the index of an axis that a key leaves out


def whole_tensor(
    tensor: Parameter, shape: Sequence[Int], strides: Sequence[Int], lengths: Sequence[Scalar | None]
) -> Global:
    """`lengths` has the real length of each symbolic axis that is compiled for its largest size."""
    axes = [Interval.whole(shape[axis], stride, axis) for axis, stride in enumerate(strides)]
    for axis, length in enumerate(lengths):
        if length is not None:
            axes[axis] = replace(axes[axis], high=assume(length, 0, axes[axis].size))
    return Global(GlobalWindow(tensor, tuple(axes)))


class Global(MemoryTile):
    """A tensor in global memory, or a window on one. What overhangs the tensor loads as zero and is not stored.

    An integer index picks one position and drops the axis; a Span or a slice keeps it; None adds one; a tile of
    integers gathers. With two axes left it is a tile, with one a column, and with none a number that `item()` reads.
    """

    def __init__(self, window: GlobalWindow):
        self._value: GlobalWindow = window

    @property
    def shape(self) -> tuple[Any, ...]:
        """Python ints, but a Scalar for each axis that the kernel lists in `runtime`."""
        return tuple(self.length(i) if axis.varies else axis.size for i, axis in enumerate(self._value.axes))

    def length(self, axis: int) -> Int:
        """How far the window really reaches. `shape` has the most that it can, for a symbolic size or a slice."""
        interval = self._value.axes[axis]
        found = maximum(minimum(interval.high - interval.start, interval.size), 0)
        return found if (static := known(found)) is None else static

    @property
    def dtype(self) -> DType:
        return self._value.dtype

    @property
    def T(self) -> Global:
        """The last two axes swapped. A vector becomes a row."""
        return Global(self._value.T)

    def cast(self, dtype: DType) -> Global:
        """The same window, converted to `dtype` as it is loaded."""
        window = self._value
        if check_dtype(dtype) == window.dtype:
            return self
        casts = window.casts
        if casts[-1:] == (dtypes.float32,) and (window.stored, *casts)[-2] in uops.HALVES:  # that one lost nothing
            casts = casts[:-1]
        return Global(replace(window, casts=casts if (window.stored, *casts)[-1] == dtype else (*casts, dtype)))

    def __getitem__(self, key: Any) -> Global:
        window, keys = self._value, list(key) if isinstance(key, tuple) else [key]
        if (spare := len(window.axes) - sum(k is not None and k is not ... for k in keys)) < 0:
            raise KernelError(f"too many indices for {self!r}")
        rest = next((place for place, k in enumerate(keys) if k is ...), len(keys))
        keys = [*keys[:rest], *[_WHOLE] * spare, *(k for k in keys[rest:] if k is not ...)]
        alone = not any(k is None or k is _WHOLE or isinstance(k, Span | slice) for k in keys)
        gather = Gather([k for k in keys if isinstance(k, Tile)], alone)
        remaining, picked = iter(window.axes), window.picked
        kept: list[Interval] = []
        for k in keys:
            if k is None:
                kept.append(Interval.whole(1, 0))
            elif k is _WHOLE:
                kept.append(next(remaining))
            elif isinstance(k, Span | slice):
                kept.append(_part(next(remaining), k))
            else:
                axis = next(remaining)
                kept += gather.new_axes() if isinstance(k, Tile) else ()
                dropped = axis.part(gather.index(k, axis.size), 1) if isinstance(k, Tile) else _position(axis, k)
                picked = (*at_position(picked, dropped, 0), replace(dropped, position=None))
        result = Global(replace(window, axes=tuple(kept), picked=picked))
        result._origin = self, key
        return result

    def item(self) -> Scalar:
        """The one element, as a scalar that can bound a loop, index a tensor or decide a branch."""
        window = self._value
        if math.prod(axis.size for axis in window.axes) != 1:
            raise KernelError(f"item() needs one element, and this window has shape {self.shape}")
        if window.tensor.written:  # loading warps run ahead of the stores, so they must be handed it
            return super().item()
        check_dtype(window.stored)
        return current().let(self[(0,) * len(window.axes)]._value.element(0, 0), "item")

    def store(self, value: Any) -> None:
        """Writes a tile or a number here, converting it. `tensor[key] = value` does the same."""
        self._write(value, None)

    def atomic_add(self, value: Any) -> None:
        """Adds a tile into memory of 32 or 64 bits. Blocks may add to the same place, in no fixed order."""
        self._write(value, "add")

    def atomic_max(self, value: Any) -> None:
        self._write(value, "max")

    def atomic_min(self, value: Any) -> None:
        self._write(value, "min")

    def __repr__(self) -> str:
        return f"{self._value.tensor.name}{list(self.shape)}"

    @property
    def _operand(self) -> GlobalWindow:
        axes = self._value.axes
        if len(axes) > 2:
            raise KernelError(f"a tile has at most two axes, and {self!r} has {len(axes)}. Index the others")
        if any(axis.varies for axis in axes):
            raise KernelError(f"{self!r} has a run-time length, and a tile cannot. Index that axis with a Span")
        if any(axis.size == 0 for axis in axes):
            raise KernelError(f"{self!r} is empty, and a tile cannot be. Index it with a Span")
        check_dtype(self._value.stored)
        return self._value

    @property
    def _writable(self) -> bool:
        return self._value.tensor.written and not self._value.casts

    def _write(self, value: object, atomic: Atomic | None) -> None:
        if not (tensor := self._value.tensor).written:
            raise KernelError(f"{tensor.name} is an input, and a kernel writes only to an Output or an InPlace")
        if atomic and tensor.dtype.itemsize < 4:
            raise KernelError(
                f"atomic_{atomic} needs a float32 tensor or one of 32- or 64-bit integers, not {tensor.dtype}"
            )
        tile = self._to_store(value)
        current().add(Store(replace(self._operand, casts=()), tile, atomic))


def _part(axis: Interval, key: Span | slice) -> Interval:
    if isinstance(key, Span):
        part = axis.part(scalar(key.start), key.size)
        return part if key.low is None else replace(part, low=maximum(part.low, axis.start + key.low))
    start, stop = slice_bounds(key, axis.size)
    size = None if axis.varies and key.stop is None else known(stop - start)
    return axis.cut(start, stop) if size is None else axis.part(start, max(size, 0))


def _position(axis: Interval, key: object) -> Interval:
    if isinstance(key, numbers.Integral) and not 0 <= int(key) < axis.size:
        raise KernelError(f"index {key} is outside an axis of size {axis.size}")
    return axis.part(+integer(key), 1)
