"""Hopper's warpgroup products, which read shared memory directly and run in the background."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from tinygrad import UOp, dtypes

from ...ir import uops
from ...ir.layout import FRAGMENT
from ...ir.planned import StartProduct, WaitForProducts
from ...ir.record import Record
from ...ir.scalar import Scalar, alignment, divides, scalar, uop
from ...ir.shared import SharedView
from ...ir.statements import Product
from ...ir.tiles import Registers, SharedWindow
from ...ir.variables import warp_index
from ...lowering.emitter import Emitter
from . import ptx
from .hopper_emitter import GROUP
from .lowering import LANES, accumulator_offsets, word_offsets

_ROWS, _MOST_COLS = 64, 256  # of one instruction
_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}


class _Division(NamedTuple):
    """Of a warpgroup's part of the result among instructions."""

    first_rows: list[Scalar]
    first_col: Scalar
    own_cols: int
    cols: int  # of each


def suits(record: Record, product: Product) -> bool:
    return _divide(record, product) is not None


def start(code: Emitter, product: StartProduct) -> None:
    division = _divide(code.record, product)
    assert division is not None
    result, b = code.tiles[product.result], code.record.view(product.b).in_halves().T
    a = code.tiles[product.a] if isinstance(product.a, Registers) else code.record.view(product.a).in_halves()
    _pin(code, product.settled)
    code.add(ptx.WGMMA_FENCE())
    a_offsets, a_transposed = (None, a.transposed) if isinstance(a, SharedView) else (word_offsets(a), False)
    offsets = accumulator_offsets(result, division.cols)
    instruction = ptx.wgmma((product.a.dtype, product.b.dtype), offsets, a_offsets, (a_transposed, b.transposed))
    for k in code.in_turn(b.shape[1] // FRAGMENT):
        adds = uop(1 if product.accumulate else k)
        for m, row in enumerate(division.first_rows):
            left = _descriptor(a, row, k * FRAGMENT) if isinstance(a, SharedView) else [a.cell(m * 2, k * 4)]
            for col in range(0, division.own_cols, division.cols):
                right = _descriptor(b, division.first_col + col, k * FRAGMENT)
                code.add(instruction(result.cell(m * 2, col // 4), adds, *right, *left))
    code.add(ptx.WGMMA_COMMIT())


def wait(code: Emitter, statement: WaitForProducts) -> None:
    code.add(ptx.wgmma_wait(statement.newer)())
    _pin(code, statement.finished)


def _pin(code: Emitter, tiles: Iterable[Registers]) -> None:
    for tile in map(code.tiles.__getitem__, tiles):
        for i in code.at_once(tile.format.words):
            code.add(ptx.pin(tile.buffer.dtype)(uops.pointer(tile.buffer, uop(i))))


def _divide(record: Record, product: Product | StartProduct) -> _Division | None:
    """None if these tiles do not suit the instruction."""
    assert isinstance(product.b, SharedWindow)
    layout = record.formats[product.result].layout
    if not any(stride == LANES and size % 4 == 0 for size, stride in layout.rows.digits):
        return None
    first_thread = warp_index(record.warps) % product.result.warps // 4 * GROUP
    first_rows = [layout.rows.position(first_thread, r) for r in range(0, layout.rows.held, 2)]
    if isinstance(product.a, SharedWindow):
        a = record.view(product.a).in_halves()
        if any(_rows_per_descriptor(a, row, _ROWS, _ROWS) != _ROWS for row in first_rows):
            return None
    first_col, own_cols = layout.cols.position(first_thread, 0), layout.cols.held * 4
    cols = _rows_per_descriptor(record.view(product.b).in_halves().T, first_col, own_cols, _MOST_COLS)
    if product.b.dtype == dtypes.int8 and cols % FRAGMENT:  # that instruction comes in fewer widths
        return None
    return _Division(first_rows, first_col, own_cols, cols) if cols else None


def _rows_per_descriptor(tile: SharedView, first: Scalar, count: int, most: int) -> int:
    """How many of `count` rows from `first` one can cover, or 0. The tile's columns are the axis that is summed."""
    arrangement = tile.arrangement
    start, depth = tile.corner[::-1] if tile.transposed else tile.corner
    if not arrangement.swizzle or not divides(8, start + first) or not divides(FRAGMENT, depth):
        return 0
    offset = alignment(start + first, arrangement.panel_cols)
    if tile.transposed and (offset < arrangement.panel_cols or count > most):  # one that starts in a panel ends in it
        return math.gcd(count, offset)
    return max(span for span in range(8, min(count, most) + 1, 8) if count % span == 0)


def _descriptor(tile: SharedView, row: Scalar, col: Scalar) -> list[UOp]:
    """Its low and high words. The hardware applies the swizzle to the addresses that it computes from these."""
    arrangement = tile.arrangement
    base = Scalar(ptx.SHARED_ADDRESS(uops.pointer(tile.memory, uop(0)), dtype=dtypes.int32), 0, 2**18)
    between_panels = arrangement.panel_bytes if tile.transposed else 16

    def starting_at(col: Scalar) -> Scalar:
        return (base + tile.offset(row, col, swizzled=False)) // 16 % 2**14 + (between_panels // 16 << 16)

    if tile.transposed or divides(arrangement.panel_cols, tile.corner[1]):
        # Only the offset within the tile differs between a product's instructions, so it is added last, as a constant.
        down, across = (col, scalar(0)) if tile.transposed else (scalar(0), col)
        low = starting_at(scalar(0)) + arrangement.offset(down, across, swizzled=False) // 16
    else:
        low = starting_at(col)
    return [uop(low), uops.unsigned(8 * arrangement.swizzle // 16 | _SWIZZLE_MODES[arrangement.swizzle] << 30)]
