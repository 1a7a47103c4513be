"""Hopper's stores through the copy engine. Each warp stages its own rows in shared memory, and waits for no other."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from tinygrad import UOp
from tinygrad.uop.ops import Ops

from ...ir import uops
from ...ir.arithmetic import where
from ...ir.layout import FRAGMENT, matrix_layout
from ...ir.record import Record
from ...ir.scalar import Scalar, assume, divides, expression, known, scalar, uop
from ...ir.shared import Arrangement, SharedView
from ...ir.statements import Atomic, Loop, Nested, Statement, Store, walk
from ...ir.tensors import GlobalWindow, Interval, Parameter
from ...ir.tiles import Registers
from ...lowering import transfer
from ...lowering.emitter import Held
from . import ptx
from .hopper_emitter import HopperEmitter
from .lowering import FRAGMENT_LAYOUT, LANES, holds_whole_fragments
from .tensor_maps import Boxes, boxes

OWNER = "staging"  # of the shared memory that all staged stores use
WARP_BYTES = 4096


class StagedStore(Statement, reads="tile", writes="target"):
    """`overwrites` says that this statement may store to one place twice, so the earlier store must have landed."""

    target: GlobalWindow
    tile: Registers
    atomic: Atomic | None
    overwrites: bool


class DrainStores(Statement):
    """Shared memory goes when the block does, so the engine must have read it by then."""


def touched_once(record: Record) -> set[Parameter]:
    """Only stores to these may run in the background. Sums need no order among themselves, so they count as one."""
    accesses: Counter[Parameter] = Counter()
    summed = set()
    for statement in walk(record.body):
        tensors = [each for each in statement.reads + statement.writes if isinstance(each, Parameter)]
        if isinstance(statement, Store) and statement.atomic == "add":
            summed.update(tensors)
        else:
            accesses.update(tensors)
    accesses.update(summed)
    return {tensor for tensor, count in accesses.items() if count == 1}


def store_boxes(record: Record, target: GlobalWindow, tile: Registers) -> tuple[Boxes, Arrangement] | None:
    """None if the engine cannot take this tile or this tensor."""
    layout, dtype = record.formats[tile].layout, target.stored
    if dtype.itemsize not in (2, 4) or layout.has_copies(tile.warps * LANES) or not holds_whole_fragments(layout):
        return None
    widths = range(FRAGMENT, WARP_BYTES // FRAGMENT // dtype.itemsize + 1, FRAGMENT)
    within_warp = itertools.takewhile(lambda digit: digit.stride < LANES, layout.cols.digits)
    adjacent = math.prod(digit.size for digit in within_warp)
    cols = max(width for width in widths if adjacent % width == 0)
    arrangement = Arrangement.swizzled(FRAGMENT, cols, dtype)
    if not divides(16, target.matrix[1].extent * dtype.itemsize):
        return None
    if _skips_parts(target):
        target = replace(target, axes=(replace(target.matrix[0], low=scalar(0)), target.matrix[1]))
    return None if (found := boxes(target, arrangement)) is None else (found, arrangement)


def _skips_parts(target: GlobalWindow) -> bool:
    """Whether its first rows may not exist, and those are whole parts, which the engine is then not given."""
    rows = target.matrix[0]
    return not known((rows.low == 0) | (rows.start >= rows.low)) and divides(FRAGMENT, rows.start - rows.low)


def may_repeat(target: GlobalWindow, enclosing: Sequence[Nested]) -> bool:
    """Whether a loop inside a job may store to one place twice. It does not if the window moves by its own size."""
    inner = [statement.index for statement in enclosing if isinstance(statement, Loop)][1:]
    axes = (*target.matrix, *target.picked)
    return len(inner) > 1 or not all(any(_moves_with(index, axis) for axis in axes) for index in inner)


def _moves_with(index: UOp, axis: Interval) -> bool:
    nodes = expression(axis.start).toposort()
    users = [u for u in nodes if index in u.src]
    if len(users) != 1 or users[0].op is not Ops.MUL or users[0].src[1].op is not Ops.CONST:
        return False
    above = (u for u in nodes if index in u.backward_slice and u is not users[0])
    return all(u.op in (Ops.ADD, Ops.CAST) for u in above) and bool(abs(users[0].src[1].val) >= axis.size)


def store(code: HopperEmitter, statement: StagedStore) -> None:
    tile, staged = code.tiles[statement.tile], store_boxes(code.record, statement.target, statement.tile)
    assert staged is not None
    found, arrangement = staged
    usable = found.usable
    for axis in found.axes:  # the engine loads from before a tensor's start, but does not store there
        usable &= axis.start >= 0
    with code.only_if(usable):
        for r in range(0, tile.layout.rows.held, 2):
            for c in range(0, tile.layout.cols.held, arrangement.cols // 4):
                _store_part(code, statement, found, _staged_part(code, statement, arrangement, r, c), (r, c))
    if not known(usable):
        with code.only_if(~usable):
            transfer.store(code, statement.target, tile, statement.atomic)


def drain(code: HopperEmitter, statement: DrainStores) -> None:
    code.add(ptx.bulk_wait(reads_only=True)())


def _staged_part(code: HopperEmitter, store: StagedStore, arrangement: Arrangement, r: int, c: int) -> SharedView:
    """Puts the warp's fragments from register (r, c) on in its own part of shared memory."""
    tile, shape = code.tiles[store.tile], (arrangement.rows, arrangement.cols)
    memory = code.record.allocations[OWNER].memory
    staged = SharedView(memory, code.warp * WARP_BYTES, arrangement, (scalar(0), scalar(0)), shape)
    part = code.new_tile(matrix_layout(FRAGMENT_LAYOUT, shape, 1, LANES), arrangement.dtype, 1)
    part.fill_from(tile, r, c)
    code.add(ptx.bulk_wait(reads_only=not store.overwrites)(), ptx.SYNC_WARP())
    if arrangement.dtype.itemsize == 4 and arrangement.swizzle == 128:
        _store_without_conflicts(code, staged, part)
    else:
        transfer.store(code, staged, part)
    code.add(ptx.PROXY_FENCE(), ptx.SYNC_WARP())
    return staged


def _store_without_conflicts(code: HopperEmitter, staged: SharedView, part: Held) -> None:
    """The swizzle puts a 32-bit fragment's neighbouring rows in the same banks, so odd rows start 16 columns on."""
    is_odd = code.lane // 4 % 2 == 1
    for c in range(0, 8, 2):  # a thread's pairs in one panel, which has 32 columns
        for r in code.at_once(2):
            for panel in code.at_once(part.layout.cols.held // 8):
                own, other = panel * 8 + c, panel * 8 + (c ^ 4)
                pair = [where(is_odd, part.get(r, other + i), part.get(r, own + i)) for i in range(2)]
                row, first = part.position(r, 0)
                col = assume(first + (4 * c ^ where(is_odd, 16, 0)), 0, 31) + panel * 32
                code.add(uops.store(code.pointer(staged, row, col), [uop(x, part.buffer.dtype) for x in pair]))


def _store_part(code: HopperEmitter, store: StagedStore, found: Boxes, staged: SharedView, at: tuple[int, int]) -> None:
    row, col = _warps_corner(code, code.tiles[store.tile], *at)
    instruction, tensor_map = ptx.tensor_store(len(found.axes), bool(store.atomic)), code.tensor_map(found.map)
    rows = store.target.matrix[0]
    exists = rows.start + row >= rows.low if _skips_parts(store.target) else scalar(True)
    with code.only_if(exists):
        for _, across in found.corners(staged.shape):
            code.add(instruction(code.pointer(staged, 0, across), tensor_map, *found.coordinates(row, col + across)))
        code.add(ptx.BULK_COMMIT())


def _warps_corner(code: HopperEmitter, tile: Held, r: int, c: int) -> tuple[Scalar, Scalar]:
    first_lane = code.warp % tile.warps * LANES
    return tile.layout.rows.position(first_lane, r), tile.layout.cols.position(first_lane, c)
