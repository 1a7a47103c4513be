"""Reading a 16-bit operand across the rows that LDS stores, never two bytes at a time.

Each `load_` function says whether it could. None is needed for a tile that was transposed on its way into LDS.
"""

from __future__ import annotations

from typing import TypeGuard

from tinygrad import UOp, dtypes

from ...ir import uops
from ...ir.arithmetic import where
from ...ir.layout import FRAGMENT, Axis, Digit
from ...ir.scalar import Scalar, uop
from ...ir.shared import SharedView
from ...lowering.emitter import Emitter, Held, Memory
from ...lowering.fragments import FragmentEmitter
from .instructions import HIGH_HALVES, LOW_HALVES, PICK_BYTES, READ_TRANSPOSED

_OWN_FIRST, _OWN_LAST = LOW_HALVES, 0x03020706  # the low halves in order, and the high halves exchanged


def halves(first: UOp, second: UOp, *, half: int) -> UOp:
    """One word from the low halves of two, or from their high halves."""
    return PICK_BYTES(second, first, uops.unsigned(HIGH_HALVES if half else LOW_HALVES), dtype=dtypes.uint32)


def load_interleaved(code: FragmentEmitter, tile: Held, source: SharedView) -> bool:
    """A lane reads adjacent columns of the right operand, and gives one to each of the tile's fragments.

    The columns are chosen so that their sums arrive in the right thread, with only the registers out of order.
    """
    count = tile.layout.rows.held
    if not _is_across(source, tile, count) or count == 1:
        return False
    held = code.fragment.cols.held
    in_fragment = code.right_fragment.rows.position(code.lane, 0)
    result_cols = Axis.of(*code.fragment.cols.digits, Digit(count))
    first = result_cols.position(in_fragment // held * FRAGMENT, in_fragment % held * count)
    for pair in code.at_once(tile.layout.cols.held // 2):
        depth = tile.layout.cols.position(code.lane, 2 * pair)
        even, odd = (uops.load(code.pointer(source, first, depth + i), dtypes.uint32, count // 2) for i in (0, 1))
        words = [halves(even[n // 2], odd[n // 2], half=n % 2) for n in range(count)]
        code.add(uops.together([uops.store(tile.cell(n, 2 * pair), [word]) for n, word in enumerate(words)]))
    return True


def load_by_neighbours(code: Emitter, tile: Held, source: Memory) -> bool:
    """Two lanes with adjacent rows each read one column of a 2 x 2 block, and exchange them."""
    if not _is_across(source, tile, 2) or (distance := _lanes_between_rows(tile, 2)) not in (1, 2):
        return False
    is_odd = code.lane // distance % 2
    order = uop(where(is_odd == 1, _OWN_LAST, _OWN_FIRST), dtypes.uint32)
    for r, c in tile.each(2):
        row, col = _position(tile, r, c, distance, 2)
        (own,) = uops.load(code.pointer(source, row, col + is_odd), dtypes.uint32)
        word = PICK_BYTES(code.shuffle(own, distance), own, order, dtype=dtypes.uint32)
        code.add(uops.store(tile.cell(r, c), [word]))
    return True


def load_by_instruction(code: Emitter, tile: Held, source: Memory) -> bool:
    """gfx950's: 16 lanes give the addresses of a block of 4 stored rows, and each gets one of its columns."""
    if not _is_across(source, tile, 4) or _lanes_between_rows(tile, FRAGMENT) != 1 or tile.layout.cols.run % 4:
        return False
    for r, c in tile.each(4):
        row, col = _position(tile, r, c, 1, FRAGMENT)
        address = code.pointer(source, row + code.lane % 4 * 4, col + code.lane // 4 % 4)
        code.add(READ_TRANSPOSED(tile.cell(r, c), address))
    return True


def _is_across(source: Memory, tile: Held, run: int) -> TypeGuard[SharedView]:
    """Whether the tile's rows are adjacent in shared memory, in aligned runs of this many."""
    is_paired = tile.packed and tile.layout.cols.run % 2 == 0
    return is_paired and isinstance(source, SharedView) and source.transposed and source.T.run >= run


def _lanes_between_rows(tile: Held, rows: int) -> int:
    """0 unless so many adjacent rows are in as many lanes."""
    size, stride = (*tile.layout.rows.digits, Digit(1))[0]
    return 0 if size % rows else stride


def _position(tile: Held, r: Scalar, c: Scalar, distance: int, rows: int) -> tuple[Scalar, Scalar]:
    """Of the first of the lanes that work together."""
    _, *higher = tile.layout.rows.digits
    groups = Axis.of(Digit(tile.layout.rows.digits[0].size // rows, distance * rows), *higher)
    return groups.position(tile.thread, r) * rows, tile.layout.cols.position(tile.thread, c)
