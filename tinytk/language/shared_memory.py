"""Tiles in a block's shared memory."""
from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from tinygrad import dtypes
from tinygrad.dtype import DType
from tinygrad.uop.ops import UOp

from ..errors import KernelError
from ..trace import backend
from .global_memory import Global
from .memory import MemoryTile, static_span
from .registers import check_dtype
from .scalar import Int, Scalar, alignment, known, scalar, split_constant, uop
from .tile import Shape

if TYPE_CHECKING:
    from .scope import Scope


@dataclass(frozen=True)
class Arrangement:
    """How a matrix lies in shared memory, so that a column spans all banks: as padded rows, or as swizzled panels.

    A panel holds whole rows of some columns, with their 16-byte chunks permuted. Hopper's copy engine and tensor cores expect that.
    """
    rows: int
    cols: int
    dtype: DType

    @property
    def swizzle(self) -> int:
        """A panel's width in bytes, or 0 for plain rows."""
        fits = self.rows % 8 == 0 and backend().target.is_gpu and not backend().row_padding
        return next((width for width in (128, 64, 32) if fits and self.cols * self.dtype.itemsize % width == 0), 0)

    @property
    def padding(self) -> int:
        return backend().row_padding if self.rows > 1 and self.cols * self.dtype.itemsize % 32 == 0 else 0

    @property
    def row_bytes(self) -> int:
        return self.cols * self.dtype.itemsize + self.padding

    @property
    def panel_cols(self) -> int:
        return self.swizzle // self.dtype.itemsize or self.cols

    @property
    def panel_bytes(self) -> int:
        return self.rows * self.panel_cols * self.dtype.itemsize

    @property
    def alignment(self) -> int:
        return 8 * self.swizzle or 128

    @property
    def bytes(self) -> int:
        return -(-self.rows * self.row_bytes // self.alignment) * self.alignment

    def offset(self, row: Scalar, col: Scalar, swizzled: bool = True) -> Scalar:
        if not self.swizzle:
            return row * self.row_bytes + col * self.dtype.itemsize
        within = col % self.panel_cols * self.dtype.itemsize
        if swizzled:
            within ^= row % 8 // (128 // self.swizzle) * 16
        return col // self.panel_cols * self.panel_bytes + row * self.swizzle + within


@dataclass(frozen=True, eq=False, repr=False)
class SharedTile(MemoryTile):
    """A tile in shared memory, or a part of one. Other warps see a store after `sync()`."""
    _scope: Scope
    _memory: UOp
    _base: Scalar
    _arrangement: Arrangement
    _corner: tuple[Scalar, Scalar]  # as stored, like _size
    _size: Shape
    _transposed: bool

    @staticmethod
    def allocate(scope: Scope, shape: Shape, dtype: DType, *, copies: int = 1, transposed: bool = False,
                 reusable: bool = False) -> SharedTile:
        """The first of `copies` tiles for each of the block's scopes."""
        if check_dtype(dtype) == dtypes.bool:
            raise KernelError("a shared tile cannot be bool. Cast it to int32")
        size = (shape[1], shape[0]) if transposed else shape
        arrangement = Arrangement(*size, dtype)
        memory = backend().allocate_shared(arrangement.bytes * copies * scope.count, arrangement.alignment, reusable)
        return SharedTile(scope, memory, scope.index * (arrangement.bytes * copies), arrangement, (scalar(0), scalar(0)), size, transposed)

    @staticmethod
    def allocate_for(scope: Scope, source: Global, copies: int, reusable: bool) -> SharedTile:
        """Stored the way round that `source` is, so that copying it needs no transpose."""
        rows, cols = source._matrix
        return SharedTile.allocate(scope, source._shape2d, source.dtype, copies=copies, transposed=rows.stride == 1 and cols.stride != 1,
                                   reusable=reusable)

    @property
    def shape(self) -> Shape:
        return (self._size[1], self._size[0]) if self._transposed else self._size

    @property
    def _stored(self) -> DType:  # type: ignore[override]
        return self._arrangement.dtype

    @property
    def T(self) -> SharedTile:
        return replace(self, _transposed=not self._transposed)

    def __getitem__(self, key: Any) -> SharedTile:
        keys = key if isinstance(key, tuple) else (key,)
        if len(keys) > 2:
            raise KernelError(f"too many indices for {self!r}")
        spans = [static_span(k, size) for k, size in zip((*keys, slice(None), slice(None)), self.shape, strict=False)]
        if any(known((scalar(span.start) < 0) | (span.stop > size)) for span, size in zip(spans, self.shape, strict=True)):
            raise KernelError(f"this part lies outside {self!r}")
        rows, cols = reversed(spans) if self._transposed else spans
        return replace(self, _corner=(self._corner[0] + rows.start, self._corner[1] + cols.start), _size=(rows.size, cols.size))

    def store(self, value: Any) -> None:
        """Writes a number, a register tile or a window of global memory here. `tile[key] = value` does the same."""
        from .transfer import copy, store, to_store
        back = backend()
        back.finish_products(self._memory, overwrite=True)
        if isinstance(value, Global) and value._shape2d == self.shape:
            copy(self, value, self._scope._thread, self._scope._threads)
        else:
            store(self, to_store(value, self, self._scope))
        back.publish_shared(self)

    def __repr__(self) -> str:
        return f"SharedTile({self.shape}, {self.dtype})"

    def _copy_number(self, index: Int) -> SharedTile:
        return replace(self, _base=self._base + index * self._arrangement.bytes)

    def _offset(self, row: Int, col: Int, swizzled: bool = True) -> Scalar:
        down, across = (col, row) if self._transposed else (row, col)
        return self._base + self._arrangement.offset(self._corner[0] + down, self._corner[1] + across, swizzled)

    def _pointer(self, row: Int, col: Int) -> UOp:
        return backend().pointer(self._memory, Scalar(uop(self._offset(row, col))), lambda: self._split_offset(row, col))

    def _split_offset(self, row: Int, col: Int) -> tuple[Scalar, Scalar]:
        """A swizzle repeats with every 8 rows and every panel, so steps of those sizes add a constant."""
        arrangement, (down, across) = self._arrangement, (col, row) if self._transposed else (row, col)
        (down, more_down), (across, more_across) = split_constant(self._corner[0] + down, 8), split_constant(self._corner[1] + across)
        within = more_across % arrangement.panel_cols if arrangement.swizzle else scalar(0)
        return self._base + arrangement.offset(down, across + within), arrangement.offset(more_down, more_across - within, swizzled=False)

    def _contains(self, row: Int, col: Int) -> Scalar:
        return scalar(True)

    @property
    def _run(self) -> int:
        widest = (self._arrangement.padding or 16) // self.dtype.itemsize
        return 1 if self._transposed else alignment(widest, self._arrangement.cols, self._corner[1], self._size[1])
