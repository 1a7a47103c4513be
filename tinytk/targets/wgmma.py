"""Hopper's warpgroup products. They run in the background; this file starts them, and waits where their memory is next touched."""
from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tinygrad import dtypes
from tinygrad.uop.ops import UOp

from .. import ir
from ..language.flow import at_once, in_turn
from ..language.layout import FRAGMENT
from ..language.registers import RegisterTile
from ..language.scalar import Scalar, alignment, divides, uop
from ..language.shared_memory import SharedTile
from ..trace import emit
from . import ptx
from .nvidia import LANES, accumulator_offsets, word_offsets

if TYPE_CHECKING:
    from .hopper import Hopper

ROWS, MOST_COLS = 64, 256
_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}


@dataclass(frozen=True, eq=False)
class _Running:
    result: RegisterTile
    reads: tuple[UOp, ...]
    depth: int  # of the loops and branches around its start


class Products:
    def __init__(self, backend: Hopper):
        self._backend = backend
        self._running: list[_Running] = []

    def start(self, result: RegisterTile, a: RegisterTile | SharedTile, b: SharedTile, accumulate: bool) -> bool:
        """False if these tiles do not suit the instruction."""
        layout, first_thread = result._layout, self._backend.warp % result._scope._warps // 4 * (4 * LANES)
        if not any(stride == LANES and size % 4 == 0 for size, stride in layout.rows.digits):
            return False
        first_col, own_cols = layout.cols.position(first_thread, 0), layout.cols.held * 4
        cols = _span_per_instruction(b.T, first_col, own_cols, MOST_COLS)
        first_rows = [layout.rows.position(first_thread, r) for r in range(0, layout.rows.held, 2)]
        if not cols or (isinstance(a, SharedTile) and any(_span_per_instruction(a, row, ROWS, ROWS) != ROWS for row in first_rows)):
            return False

        if accumulate and not any(running.result is result for running in self._running):
            pin(result)
        if isinstance(a, RegisterTile) and not any(a._buffer in running.reads for running in self._running):
            pin(a)
        emit(ptx.WGMMA_FENCE())
        instruction = ptx.wgmma(b.dtype, accumulator_offsets(result, cols), word_offsets(a) if isinstance(a, RegisterTile) else None,
                                (isinstance(a, SharedTile) and a._transposed, b.T._transposed))
        for k in in_turn(b.shape[0] // FRAGMENT):
            for m, row in enumerate(first_rows):
                left = [a._cell(m * 2, k * 4)] if isinstance(a, RegisterTile) else _descriptor(a, row, k * FRAGMENT)
                for col in range(0, own_cols, cols):
                    right = _descriptor(b.T, first_col + col, k * FRAGMENT)
                    emit(instruction(result._cell(m * 2, col // 4), uop(1 if accumulate else k), *right, *left))
        emit(ptx.WGMMA_COMMIT())
        self._running.append(_Running(result, (a._buffer if isinstance(a, RegisterTile) else a._memory, b._memory), self._depth))
        return True

    def finish(self, memory: UOp | None, overwrite: bool) -> None:
        """Products finish in the order started, so waiting for one is waiting for all before it."""
        needed = [running for running in self._running
                  if memory is None or running.result._buffer is memory or (overwrite and memory in running.reads)]
        if needed:
            self._finish_through(needed[-1])

    def _finish_through(self, last: _Running) -> None:
        while (outermost := self._running[0].depth) < last.depth:
            self._wait_for([running for running in self._running if running.depth == outermost][-1])
        self._wait_for(last)

    def _wait_for(self, last: _Running) -> None:
        """The wait stands outside any loop or branch entered since the product began: ptxas serializes all products otherwise."""
        count = self._running.index(last) + 1
        done, self._running = self._running[:count], self._running[count:]
        with self._backend.trace.at_depth(last.depth):
            emit(ptx.wgmma_wait(sum(running.depth == last.depth for running in self._running))())
            for result in dict.fromkeys(running.result for running in done):
                if not any(running.result is result for running in self._running):
                    pin(result)

    @contextlib.contextmanager
    def region(self) -> Iterator[None]:
        """A loop's or branch's body finishes the products that it starts."""
        yield
        if self._running and self._running[-1].depth == self._depth:
            self._finish_through(self._running[-1])

    @property
    def _depth(self) -> int:
        return len(self._backend.trace.open)


def pin(tile: RegisterTile) -> None:
    for i in at_once(tile._words):
        emit(ptx.pin(tile._buffer.dtype)(ir.pointer(tile._buffer, uop(i))))


def _span_per_instruction(tile: SharedTile, first: Scalar, count: int, most: int) -> int:
    """How many of `count` rows from `first` one descriptor can cover, or 0. The tile's columns are the axis that is summed over."""
    arrangement, (start, depth) = tile._arrangement, tile._corner[::-1] if tile._transposed else tile._corner
    if not arrangement.swizzle or not divides(8, start + first) or not divides(FRAGMENT, depth):
        return 0
    panel, offset = arrangement.panel_cols, alignment(start + first, arrangement.panel_cols)
    if tile._transposed and (offset < panel or count > most):  # a descriptor that starts inside a panel must end in it
        return math.gcd(count, offset)
    return max(span for span in range(8, min(count, most) + 1, 8) if count % span == 0)


def _descriptor(tile: SharedTile, row: Scalar, col: Scalar) -> list[UOp]:
    """Its low and high words. The hardware applies the swizzle to the addresses that it computes from these."""
    arrangement = tile._arrangement
    base = Scalar(ptx.SHARED_ADDRESS(ir.pointer(tile._memory, uop(0)), dtype=dtypes.int32), 0, 2**18)
    between_panels = arrangement.panel_bytes if tile._transposed else 16
    # Only the offset within the tile differs between a product's instructions, so it is added last, as a constant.
    corner = (base + tile._offset(row, 0, swizzled=False)) // 16 % 2**14 + (between_panels // 16 << 16)
    same_panel = divides(arrangement.panel_cols, tile._corner[1]) or tile._transposed
    step = arrangement.offset(*((col, col * 0) if tile._transposed else (col * 0, col)), swizzled=False)
    low = corner + step // 16 if same_panel else (base + tile._offset(row, col, swizzled=False)) // 16 % 2**14 + (1 << 16)
    return [uop(low), ir.const(8 * arrangement.swizzle // 16 | _SWIZZLE_MODES[arrangement.swizzle] << 30, dtypes.uint32)]
