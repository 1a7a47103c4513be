"""What all NVIDIA targets have: mma.sync, ldmatrix, cp.async and mbarriers."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import TypeGuard

from tinygrad import UOp, dtypes
from tinygrad.dtype import DType
from tinygrad.uop.ops import AxisType, Ops

from ...ir import uops
from ...ir.arithmetic import where
from ...ir.layout import Axis, Digit, Layout
from ...ir.planned import Reserve
from ...ir.scalar import Int, Scalar, divides, known, uop
from ...ir.shared import Allocation, SharedView
from ...ir.statements import Atomic
from ...ir.tensors import GlobalWindow
from ...lowering import transfer
from ...lowering.emitter import ANY_THREAD, Held, Memory
from ...lowering.fragments import Fragment, FragmentEmitter, Kinds
from . import ptx

LANES = 32
FRAGMENT_LAYOUT = Layout(Axis.of(Digit(8, 4), Digit(2)), Axis.of(Digit(2), Digit(4, 1), Digit(2)))
_MBARRIER_BYTES = 8


class NvidiaEmitter(FragmentEmitter):
    fragment = right_fragment = FRAGMENT_LAYOUT

    def uniform(self, value: UOp) -> UOp:
        return ptx.UNIFORM(value, dtype=value.dtype)

    def shuffle_word(self, value: UOp, lane_bits: int) -> UOp:
        return ptx.SHUFFLE(value, uop(lane_bits), dtype=value.dtype)

    def integer_atomic(self, kind: Atomic, target: UOp, value: UOp) -> None:
        self.add(ptx.integer_atomic(kind, value.dtype)(target, value))

    def pack(self, low: Scalar, high: Scalar, dtype: DType) -> UOp:
        return ptx.pack(dtype)(uop(low, dtypes.float32), uop(high, dtypes.float32), dtype=dtypes.uint32)

    def pointer(self, memory: Memory, row: Int, col: Int) -> UOp:
        """A constant can be part of the instruction, if the compiler does not mix it into the rest of the address."""
        common, constant = memory.split_offset(row, col)
        if known(constant) is not None or known(common) is not None:
            return super().pointer(memory, row, col)
        dtype = dtypes.int32 if isinstance(memory, SharedView) else (common + constant).dtype
        marked = ptx.COMMON_OFFSET(uop(common, dtype), dtype=dtype)
        return uops.pointer(memory.memory, UOp(Ops.ADD, src=(marked, uop(constant, dtype))))

    def load_fragments(self, tile: Held, source: Memory, by_rows: bool = False) -> bool:
        """A load fills four adjacent registers, down a fragment's columns first unless `by_rows`."""
        if not moves_as_matrices(source, tile.layout):
            return False
        offsets = sorted(word_offsets(tile)) if by_rows else word_offsets(tile)
        for r, c, address in self.matrices(source, tile, by_rows):
            self.add(ptx.load_matrices(offsets, source.transposed)(tile.cell(r, c), address))
        return True

    def load_right(self, tile: Held, source: SharedView) -> None:
        """mma.sync wants each row's two registers adjacent. In the other order, most of the loop would be moves."""
        if not self.load_fragments(tile, source, by_rows=True):
            super().load_right(tile, source)

    def multiply(self, result: Fragment, a: Fragment, b: Fragment, kinds: Kinds) -> None:
        instruction = ptx.mma_sync(kinds, accumulator_offsets(result.tile, 8))
        left = [a.word(r, c) for c in (0, 2) for r in (0, 1)]
        for half in (0, 1):
            self.add(instruction(result.cell(0, half * 2), *left, b.word(half, 0), b.word(half, 2)))

    def matrices(self, memory: SharedView, tile: Held, by_rows: bool = False) -> Iterator[tuple[Scalar, Scalar, UOp]]:
        """Visits a warp's fragments. Each is four 8 x 8 matrices, and each lane gives the address of one stored row."""
        lane, first_lane, layout = self.lane, tile.thread // LANES * LANES, tile.layout
        down, across = (lane // 16 * 8, lane // 8 % 2 * 8) if by_rows else (lane // 8 % 2 * 8, lane // 16 * 8)
        down, across = (down, across + lane % 8) if memory.transposed else (down + lane % 8, across)
        for m in self.at_once(layout.rows.held // 2):
            for n in self.at_once(layout.cols.held // 4):
                row, col = layout.rows.position(first_lane, m * 2), layout.cols.position(first_lane, n * 4)
                yield m * 2, n * 4, self.pointer(memory, row + down, col + across)

    def copy_async(
        self, target: SharedView, source: GlobalWindow, thread: Scalar, threads: int, kind: AxisType
    ) -> bool:
        """Copies in the background if 16 bytes can move at a time unconverted, and says whether it did."""
        width = 16 // target.dtype.itemsize
        if source.casts or source.run < width or target.run < width:
            transfer.copy(self, target, source, thread, threads)
            return False
        runs = transfer.Runs(self, target.shape, width, thread, threads)
        for step in self.loop(runs.steps, kind):
            with runs.at(step) as (row, col):
                size = uop(where(source.contains(row, col), 16, 0))
                self.add(ptx.COPY_ASYNC(self.pointer(target, row, col), self.pointer(source, row, col), size))
        return True

    def mbarrier(self, owner: Hashable, index: Int) -> UOp:
        """One of those that `reserve_mbarriers` made."""
        return uops.pointer(self.record.allocations[owner].memory, uop(index * _MBARRIER_BYTES))

    def initialise_mbarriers(self, owner: Hashable, arrivals: int) -> None:
        with self.at_start(), self.only_if(ANY_THREAD == 0):
            for i in self.in_turn(self.record.allocations[owner].size // _MBARRIER_BYTES):
                self.add(ptx.MBARRIER_INIT(self.mbarrier(owner, i), uop(arrivals)))


def reserve_mbarriers(owner: Hashable, count: int) -> Reserve:
    return Reserve(owner, Allocation(count * _MBARRIER_BYTES, _MBARRIER_BYTES))


def moves_as_matrices(memory: Memory, layout: Layout) -> TypeGuard[SharedView]:
    if not isinstance(memory, SharedView) or memory.dtype not in uops.HALVES or not divides(8, memory.corner[1]):
        return False
    return memory.arrangement.cols % 8 == 0 and holds_whole_fragments(layout)


def holds_whole_fragments(layout: Layout) -> bool:
    """Whether each warp does."""

    def starts_with(axis: Axis, part: Axis) -> bool:
        *lower, last = part.digits
        *found, top = axis.digits[: len(part.digits)] or (Digit(1),)
        return found == lower and top.stride == last.stride and top.size % last.size == 0

    return starts_with(layout.rows, FRAGMENT_LAYOUT.rows) and starts_with(layout.cols, FRAGMENT_LAYOUT.cols)


def word_offsets(tile: Held) -> list[int]:
    """A packed fragment's four registers, in the order that instructions name them."""
    return [r * tile.format.row_words + c for c in (0, 1) for r in (0, 1)]


def accumulator_offsets(tile: Held, cols: int) -> list[int]:
    return [r * tile.format.row_words + pair * 2 + c for pair in range(cols // 8) for r in (0, 1) for c in (0, 1)]
