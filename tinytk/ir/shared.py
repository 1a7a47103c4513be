"""Where a shared tile's elements lie."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

from tinygrad import UOp, dtypes
from tinygrad.dtype import AddrSpace, DType
from tinygrad.helpers import round_up

from . import uops
from .scalar import Int, Scalar, alignment, scalar, split_constant, uop
from .tiles import Shape


@dataclass(frozen=True)
class Arrangement:
    """How a matrix lies in shared memory, so that a column spans all banks: as padded rows, or as swizzled panels.

    A panel holds whole rows of some columns, with their 16-byte chunks permuted. Hopper's copy engine and tensor
    cores expect that.
    """

    rows: int
    cols: int
    dtype: DType
    swizzle: int = 0  # a panel's width in bytes, or 0 for plain rows
    padding: int = 0  # bytes after each plain row
    skew: int = 0  # more bytes after each 8 plain rows, which would otherwise start in the same bank
    transposed: bool = False  # whether these rows are the tile's columns

    @staticmethod
    def swizzled(rows: int, cols: int, dtype: DType) -> Arrangement:
        """With the widest panels that fit, if any do."""
        widths = (width for width in (128, 64, 32) if rows % 8 == 0 and cols * dtype.itemsize % width == 0)
        return Arrangement(rows, cols, dtype, swizzle=next(widths, 0))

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
        return round_up(self.rows * self.row_bytes + (self.rows - 1) // 8 * self.skew, self.alignment)

    def offset(self, row: Scalar, col: Scalar, swizzled: bool = True) -> Scalar:
        if not self.swizzle:
            return row * self.row_bytes + row // 8 * self.skew + col * self.dtype.itemsize
        within = col % self.panel_cols * self.dtype.itemsize
        if swizzled:
            within ^= row % 8 // (128 // self.swizzle) * 16
        return col // self.panel_cols * self.panel_bytes + row * self.swizzle + within


@dataclass(frozen=True, eq=False)
class Allocation:
    """Some of a block's shared memory."""

    size: int
    alignment: int
    copies: int = 1  # of the tile that it holds, for each group of warps
    # Every write to it follows a barrier of the whole block, so others may use its bytes outside its lifetime.
    reusable: bool = False
    named: UOp | None = None  # its memory, if expressions already read that

    @functools.cached_property
    def memory(self) -> UOp:
        return uops.buffer("shared", self.size, dtypes.uint8, AddrSpace.LOCAL) if self.named is None else self.named


@dataclass(frozen=True, eq=False)
class SharedView:
    """A window on shared memory that has been arranged and allocated."""

    memory: UOp
    base: Scalar
    arrangement: Arrangement
    corner: tuple[Scalar, Scalar]  # as stored, like `size`
    size: Shape
    transposed: bool = False

    @property
    def shape(self) -> Shape:
        return (self.size[1], self.size[0]) if self.transposed else self.size

    @property
    def dtype(self) -> DType:
        return self.arrangement.dtype

    @property
    def stored(self) -> DType:
        return self.arrangement.dtype

    @property
    def T(self) -> SharedView:
        return replace(self, transposed=not self.transposed)

    def part(self, row: Int, col: Int, shape: Shape) -> SharedView:
        size = (shape[1], shape[0]) if self.transposed else shape
        return replace(self, corner=self._stored_at(row, col), size=size)

    def in_halves(self) -> SharedView:
        """The same bytes as 16-bit elements, which is how products load operands of any size."""
        if (size := self.dtype.itemsize) == 2:
            return self
        arrangement = replace(self.arrangement, cols=self.arrangement.cols * size // 2, dtype=dtypes.float16)
        corner, extent = (self.corner[0], self.corner[1] * size // 2), (self.size[0], self.size[1] * size // 2)
        return replace(self, arrangement=arrangement, corner=corner, size=extent)

    def contains(self, row: Int, col: Int) -> Scalar:
        return scalar(True)

    def offset(self, row: Int, col: Int, swizzled: bool = True) -> Scalar:
        """In bytes."""
        offset = self.base + self.arrangement.offset(*self._stored_at(row, col), swizzled)
        return offset if offset.dtype == dtypes.int32 else Scalar(uop(offset))

    def split_offset(self, row: Int, col: Int) -> tuple[Scalar, Scalar]:
        """A swizzle repeats with every 8 rows and every panel, so steps of those sizes add a constant."""
        arrangement, (down, across) = self.arrangement, self._stored_at(row, col)
        down, more_down = split_constant(down, 8)
        across, more_across = split_constant(across)
        within = more_across % arrangement.panel_cols if arrangement.swizzle else scalar(0)
        constant = arrangement.offset(more_down, more_across - within, swizzled=False)
        return self.base + arrangement.offset(down, across + within), constant

    @property
    def run(self) -> int:
        """How many elements of a row one access may take."""
        widest = (self.arrangement.padding or 16) // self.dtype.itemsize
        return 1 if self.transposed else alignment(widest, self.arrangement.cols, self.corner[1], self.size[1])

    def _stored_at(self, row: Int, col: Int) -> tuple[Scalar, Scalar]:
        down, across = (col, row) if self.transposed else (row, col)
        return self.corner[0] + down, self.corner[1] + across
