"""A kernel's tensors, and tiles of them."""
from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

from tinygrad import dtypes
from tinygrad.dtype import DType
from tinygrad.uop.ops import UOp

from .. import ir
from ..errors import KernelError
from ..trace import Role, backend, emit
from .flow import only_if
from .memory import MemoryTile, slice_bounds
from .registers import check_dtype
from .scalar import Int, Scalar, alignment, bounds, integer, known, maximum, minimum, scalar, split_constant, uop
from .spans import Span
from .tile import Shape


@dataclass(frozen=True, eq=False)
class Window:
    """`size` indices from `start` along one axis of a tensor. Only those from `low` up to `high` exist."""
    stride: int
    extent: int  # of the whole tensor
    size: int
    start: Scalar
    low: Scalar
    high: Scalar

    @staticmethod
    def whole(extent: int, stride: int) -> Window:
        return Window(stride if extent > 1 else 0, extent, extent, scalar(0), scalar(0), scalar(extent))

    def contains(self, index: Int) -> Scalar:
        return (self.start + index >= self.low) & (self.start + index < self.high)

    def part(self, start: Scalar, size: int) -> Window:
        """What overhangs this window does not exist for the part either."""
        first, last = bounds(start)
        return replace(self, start=self.start + start, size=size, low=self.low if first >= 0 else maximum(self.low, self.start),
                       high=self.high if last + size <= self.size else minimum(self.high, self.start + self.size))

    def cut(self, start: Scalar, stop: Scalar) -> Window:
        """A slice whose length is known only at run time. Its static size is the most that it can be."""
        part = self.part(start, max(min(bounds(stop - start)[1], self.size), 0))
        return replace(part, high=minimum(part.high, self.start + stop))


@dataclass(frozen=True, eq=False, repr=False)
class Global(MemoryTile):
    """A tensor in global memory, or a window on one. What overhangs the tensor loads as zero and is not stored.

    An integer index picks one position and drops the axis; a Span or a slice keeps it; None adds one. With two axes left it is a tile,
    with one a column vector, and with none a number that `item()` reads.
    """
    _memory: UOp
    _stored: DType
    _offset: int
    _axes: tuple[Window, ...]
    _picked: tuple[Window, ...] = ()
    _read_as: DType | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self._axes)

    def length(self, axis: int) -> Int:
        """How far the window really reaches along `axis`. `shape` has the most that it can, for a symbolic size or a run-time slice."""
        window = self._axes[axis]
        found = maximum(minimum(window.high - window.start, window.size), 0)
        return found if (static := known(found)) is None else static

    @property
    def dtype(self) -> DType:
        return self._read_as or self._stored

    @property
    def T(self) -> Global:
        """The last two axes swapped. A vector becomes a row."""
        *outer, rows, cols = self._axes if len(self._axes) > 2 else self._matrix
        return replace(self, _axes=(*outer, cols, rows))

    def cast(self, dtype: DType) -> Global:
        """The same window, converted to `dtype` as it is loaded."""
        return replace(self, _read_as=check_dtype(dtype))

    def __getitem__(self, key: Any) -> Global:
        keys, remaining, kept, picked = list(key if isinstance(key, tuple) else (key,)), list(self._axes), [], list(self._picked)
        if (spare := len(remaining) - sum(k is not None and k is not ... for k in keys)) < 0:
            raise KernelError(f"too many indices for {self!r}")
        for k in keys:
            if k is None:
                kept.append(Window.whole(1, 0))
            elif k is ...:
                kept, remaining, spare = kept + remaining[:spare], remaining[spare:], 0
            elif isinstance(k, Span):
                kept.append(remaining.pop(0).part(scalar(k.start), k.size))
            elif isinstance(k, slice):
                axis = remaining.pop(0)
                start, stop = slice_bounds(k, axis.size)
                kept.append(axis.cut(start, stop) if (size := known(stop - start)) is None else axis.part(start, max(size, 0)))
            else:
                if isinstance(k, int) and not 0 <= k < remaining[0].size:
                    raise KernelError(f"index {k} is outside an axis of size {remaining[0].size}")
                picked.append(remaining.pop(0).part(integer(k), 1))
        return replace(self, _axes=(*kept, *remaining), _picked=tuple(picked))

    def item(self) -> Scalar:
        """Reads the one element of an input, as a scalar that can bound a loop or index a tensor."""
        from .transfer import read_element
        if math.prod(self.shape) != 1:
            raise KernelError(f"item() needs one element, and this window has shape {self.shape}")
        if self._memory in backend().outputs:
            raise KernelError("item() reads inputs only, since loads may run ahead of stores. Load an output as a tile")
        trace, dtype = backend().trace, dtypes.float32 if self._stored in ir.HALVES else check_dtype(self._stored)
        element = replace(self, _axes=(), _picked=self._picked + self._axes)
        with trace.running_on(Role.BOTH):
            cell = ir.pointer(trace.registers("item", 1, dtype), uop(0))
            emit(ir.store(cell, [uop(0, dtype)]))
            with only_if(element._contains(0, 0)):
                emit(ir.store(cell, [read_element(element._pointer(0, 0), self._stored)]))
        return Scalar(ir.load(cell, dtype)[0])

    def store(self, value: Any) -> None:
        """Writes a tile or a number here, converting it. `tensor[key] = value` does the same."""
        self._write(value, add=False)

    def atomic_add(self, value: Any) -> None:
        """Adds a tile into float32 memory. Blocks may add to the same place, in no fixed order."""
        if self._stored != dtypes.float32:
            raise KernelError(f"atomic_add needs a float32 tensor, and this one is {self._stored}")
        self._write(value, add=True)

    def __repr__(self) -> str:
        return f"{self._memory.tag}{list(self.shape)}"

    def _write(self, value: Any, add: bool) -> None:
        from .transfer import to_store
        if self._memory not in backend().outputs:
            raise KernelError(f"{self._memory.tag} is an input, and a kernel writes only to arguments given as tinytk.Output")
        backend().store_global(self, to_store(value, self), add)

    @property
    def _matrix(self) -> tuple[Window, Window]:
        if len(self._axes) > 2:
            raise KernelError(f"a tile has at most two axes, and {self!r} has {len(self._axes)}. Index the others")
        rows, cols, *_ = *self._axes, Window.whole(1, 0), Window.whole(1, 0)
        return rows, cols

    @property
    def _shape2d(self) -> Shape:
        if 0 in self.shape:
            raise KernelError(f"{self!r} is empty, and a tile cannot be. Index it with a Span")
        return self._matrix[0].size, self._matrix[1].size

    def _pointer(self, row: Int, col: Int) -> UOp:
        backend().note_access(self._memory)
        (rows, cols), size = self._matrix, self._stored.itemsize
        corner = sum((axis.start * (axis.stride * size) for axis in (*self._picked, rows, cols)), scalar(self._offset * size))

        def step(down: Int, across: Int) -> Scalar:
            return scalar(down * (rows.stride * size) + across * (cols.stride * size))

        def split() -> tuple[Scalar, Scalar]:
            common, constant = map(step, split_constant(row), split_constant(col))
            return corner + common, constant

        return backend().pointer(self._memory, corner + step(row, col), split)

    def _contains(self, row: Int, col: Int) -> Scalar:
        inside = self._matrix[0].contains(row) & self._matrix[1].contains(col)
        for axis in self._picked:
            inside &= axis.contains(0)
        return inside

    @property
    def _run(self) -> int:
        rows, cols = self._matrix
        if cols.stride != 1:
            return 1
        edges = [edge for edge, index in ((cols.low, 0), (cols.high, cols.size - 1)) if not known(cols.contains(index))]
        steps = [axis.start * axis.stride for axis in (*self._picked, rows)]
        return alignment(16 // self._stored.itemsize, self._offset, rows.stride if rows.size > 1 else 0, cols.start, cols.size, *steps, *edges)
