"""Descriptors for Hopper's tensor copy engine (TMA). The host never sees addresses, so each block builds its own."""
from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass

from tinygrad import dtypes
from tinygrad.uop.ops import UOp

from .. import ir
from ..language.flow import only_if
from ..language.global_memory import Global, Window
from ..language.scalar import INT32, Scalar, alignment, bounds, known, uop
from ..language.shared_memory import Arrangement
from ..trace import emit
from . import ptx

MAP_BYTES, LARGEST_BOX, MOST_AXES = 128, 256, 5
_ELEMENT_CODES = {dtypes.int32: 3, dtypes.float16: 6, dtypes.float32: 7, dtypes.bfloat16: 10}
_SWIZZLE_CODES = {0: 0, 32: 1, 64: 2, 128: 3}


@dataclass(frozen=True)
class TensorMap:
    memory: UOp
    offset: int
    element: int
    swizzle: int
    extents: tuple[int, ...]  # the fastest axis first
    strides: tuple[int, ...]  # in bytes, of every axis but the fastest
    box: tuple[int, ...]

    def build(self, published: UOp, draft: UOp, lane: Scalar) -> None:
        """Run by one warp. `draft` is 128 bytes of shared memory."""
        memory, offset = draft.src
        emit(ir.store(ir.pointer(memory, offset + uop(lane * 4)), [ir.const(0, dtypes.uint32)]), ptx.SYNC_WARP())
        fields = [ptx.tensor_map_set(name, value) for name, value in (
            ("rank", len(self.extents) - 1), ("elemtype", self.element), ("interleave_layout", 0), ("swizzle_mode", self.swizzle),
            ("fill_mode", 0))]
        for name, values in (("box_dim", self.box), ("global_dim", self.extents), ("global_stride", self.strides),
                             ("element_stride", [1] * len(self.box))):
            fields += [ptx.tensor_map_set(name, value, axis) for axis, value in enumerate(values)]
        with only_if(lane == 0):
            emit(ptx.TENSOR_MAP_ADDRESS(draft, ir.pointer(self.memory, ir.const(self.offset, dtypes.int64))), *(f(draft) for f in fields))
        emit(ptx.SYNC_WARP(), ptx.TENSOR_MAP_PUBLISH(published, draft), ptx.TENSOR_MAP_ACQUIRE(published), ptx.BULK_COMMIT(),
             ptx.bulk_wait(reads_only=True)())


@dataclass(frozen=True)
class Boxes:
    """A window of global memory, cut into the boxes that fill a shared tile."""
    map: TensorMap
    axes: list[Window]
    usable: Scalar  # the engine knows only the tensor's own edges, so not where the window overhangs a slice

    def coordinates(self, row: Scalar | int, col: Scalar | int) -> list[UOp]:
        return [uop(axis.start + shift) for axis, shift in zip(self.axes, (col, row, 0, 0, 0), strict=False)]

    def corners(self, shape: tuple[int, int]) -> Iterator[tuple[int, int]]:
        rows = self.map.box[1] if len(self.map.box) > 1 else 1
        return ((row, col) for col in range(0, shape[1], self.map.box[0]) for row in range(0, shape[0], rows))


def boxes(window: Global, arrangement: Arrangement) -> Boxes | None:
    """None if the engine cannot make this copy: it converts nothing and needs 16-byte strides."""
    (rows, cols), size = window._matrix, window._stored.itemsize
    if window._stored != arrangement.dtype or cols.stride != 1 or (not arrangement.swizzle and arrangement.rows > LARGEST_BOX):
        return None
    has_rows = arrangement.rows > 1 or rows.stride > 0
    axes = [cols, rows][:1 + has_rows] + [axis for axis in window._picked if axis.stride]
    unmapped = [rows][has_rows:] + [axis for axis in window._picked if not axis.stride]
    usable = functools.reduce(operator.and_, [*map(_ends_at_edges, axes), *(axis.contains(0) for axis in unmapped)])
    if len(axes) > MOST_AXES or known(usable) == 0 or not all(map(_fits_coordinates, axes)):
        return None
    strides = tuple(axis.stride * size if axis.extent > 1 else 16 for axis in axes[1:])
    box_rows = arrangement.rows if arrangement.rows <= LARGEST_BOX else math.gcd(arrangement.rows, LARGEST_BOX)
    box = (arrangement.panel_cols, box_rows, 1, 1, 1)[:len(axes)]
    if 0 in strides or box[0] > LARGEST_BOX or alignment(*strides, window._offset * size, cols.start * size, box[0] * size) % 16:
        return None
    return Boxes(TensorMap(window._memory, window._offset * size, _ELEMENT_CODES[window._stored], _SWIZZLE_CODES[arrangement.swizzle],
                           tuple(axis.extent for axis in axes), strides, box), axes, usable)


def _fits_coordinates(axis: Window) -> bool:
    first, last = bounds(axis.start)
    return 0 < axis.extent <= INT32[1] and INT32[0] <= first and last + axis.size <= INT32[1]


def _ends_at_edges(axis: Window) -> Scalar:
    return ((axis.low == 0) | (axis.start >= axis.low)) & ((axis.high == axis.extent) | (axis.start + axis.size <= axis.high))
