"""Tiles in a block's shared memory."""

from __future__ import annotations

import numbers
from dataclasses import replace
from typing import Any

from tinygrad.dtype import DType

from ..errors import KernelError
from ..ir.scalar import Changing, Scalar, check_dtype, index, known, scalar
from ..ir.statements import Copy, Store
from ..ir.tiles import Shape, SharedBuffer, SharedWindow
from .global_memory import Global
from .memory import MemoryTile, slice_bounds
from .recorder import ScopeSize, current
from .slices import check_indexes_tiles
from .spans import Span


def shared_buffer(shape: Shape, dtype: DType, scope: ScopeSize) -> SharedBuffer:
    return SharedBuffer(shape, check_dtype(dtype), current().warps_of(scope))


class SharedTile(MemoryTile):
    """A tile in shared memory, or a part of one. Other warps see a store after `sync()`."""

    def __init__(self, window: SharedWindow, scope: ScopeSize, *, writable: bool):
        self._value: SharedWindow = window
        self._scope, self._is_authors = scope, writable

    @staticmethod
    def allocate(
        scope: Any, shape: Shape, dtype: DType, *, copies: int = 1, transposed: bool = False, reusable: bool = False
    ) -> SharedTile:
        """`scope.shared(*shape, dtype)`, stored by columns if `transposed`. The passes decide the other two options."""
        tile: SharedTile = scope.shared(*shape[::-1], dtype).T if transposed else scope.shared(*shape, dtype)
        return tile

    @staticmethod
    def allocate_for(scope: Any, source: Global, copies: int, reusable: bool) -> SharedTile:
        """Stored the way round that `source` is, so that copying it needs no transpose."""
        return SharedTile.allocate(scope, source._shape2d, source.dtype, transposed=source._operand.is_by_columns)

    @property
    def shape(self) -> Shape:
        return self._value.shape

    @property
    def dtype(self) -> DType:
        return self._value.dtype

    @property
    def T(self) -> SharedTile:
        return SharedTile(self._value.T, self._scope, writable=self._writable)

    def __getitem__(self, key: Any) -> SharedTile:
        keys = key if isinstance(key, tuple) else (key,)
        if len(keys) > 2:
            raise KernelError(f"too many indices for {self!r}")
        keys += (slice(None),) * (2 - len(keys))
        spans = [self._span(k, size) for k, size in zip(keys, self.shape, strict=True)]
        window = self._value
        rows, cols = reversed(spans) if window.transposed else spans
        corner = window.corner[0] + rows.start, window.corner[1] + cols.start
        part = replace(window, corner=corner, size=(rows.size, cols.size))
        result = SharedTile(part, self._scope, writable=self._writable)
        result._origin = self, key
        return result

    def store(self, value: Any) -> None:
        """Writes a number, a register tile or a window of global memory here. `tile[key] = value` does the same."""
        if isinstance(value, Global) and value._shape2d == self.shape:
            current().add(Copy(self._value, value._operand))
        else:
            current().add(Store(self._value, self._to_store(value, self._scope)))

    def __repr__(self) -> str:
        return f"SharedTile({self.shape}, {self.dtype})"

    @property
    def _operand(self) -> SharedWindow:
        return self._value

    @property
    def _writable(self) -> bool:
        return self._is_authors

    def _span(self, key: object, size: int) -> Span:
        if isinstance(key, slice):
            start, stop = slice_bounds(key, size)
            if (length := known(stop - start)) is not None:
                key = Span(start, length)
        if isinstance(key, numbers.Integral | Scalar | Changing):
            key = Span(index(key), 1)
        if not isinstance(key, Span):
            raise KernelError(f"a shared tile is indexed by integers, spans, or slices of a static length, not {key!r}")
        check_indexes_tiles(key)
        if known((scalar(key.start) < 0) | (key.stop > size)):
            raise KernelError(f"this part lies outside {self!r}")
        return key
