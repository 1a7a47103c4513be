"""Hopper's stores through the copy engine. Each warp stages its own rows in shared memory, so no warp waits for another."""
from __future__ import annotations

from typing import TYPE_CHECKING

from tinygrad import dtypes
from tinygrad.uop.ops import AxisType, Ops, UOp

from ..language import transfer
from ..language.flow import only_if
from ..language.global_memory import Global, Window
from ..language.layout import FRAGMENT
from ..language.registers import RegisterTile
from ..language.scalar import known, scalar
from ..language.shared_memory import Arrangement, SharedTile
from ..trace import emit
from . import ptx
from .nvidia import LANES
from .tensor_maps import Boxes, boxes

if TYPE_CHECKING:
    from .hopper import Hopper

WARP_BYTES = 4096


def store(back: Hopper, target: Global, tile: RegisterTile, add: bool) -> bool:
    """False if the engine cannot take this tile or this tensor."""
    layout, dtype = tile._layout, target._stored
    if dtype == dtypes.bool or layout.has_copies(tile._scope._threads) or not back.tiles_fragments(layout):
        return False
    own_cols = layout.cols.held * 4
    cols = max(n for n in range(FRAGMENT, WARP_BYTES // FRAGMENT // dtype.itemsize + 1, FRAGMENT) if own_cols % n == 0)
    arrangement = Arrangement(FRAGMENT, cols, dtype)
    if target._matrix[1].extent * dtype.itemsize % 16 or (found := boxes(target, arrangement)) is None:
        return False
    overwrites = not add and _may_repeat(back, target)  # then the earlier store must have landed, not only been read
    usable = found.usable
    for axis in found.axes:  # the engine loads from before a tensor's start, but does not store there
        usable &= axis.start >= 0
    with only_if(usable):
        _stage(back, found, arrangement, tile, add, overwrites)
    if known(usable):
        back.note_access(target._memory)
    else:
        with only_if(~usable):
            transfer.store(target, tile, add)
    return True


def _may_repeat(back: Hopper, target: Global) -> bool:
    """Whether a loop inside a job may store to one place twice. It does not if the window is at that loop's own span, and no larger."""
    inner = [s.uop for s in back.trace.open if s.uop.op is Ops.RANGE and s.uop.arg[-1] is AxisType.LOOP][1:]

    def moves_with(index: UOp, axis: Window) -> bool:
        users = [u for u in axis.start._uop.toposort() if index in u.src]
        is_sum = all(u.op in (Ops.ADD, Ops.CAST) for u in axis.start._uop.toposort() if index in u.backward_slice and u not in users)
        return len(users) == 1 and is_sum and users[0].op is Ops.MUL and users[0].src[1].op is Ops.CONST and abs(users[0].src[1].val) >= axis.size

    return len(inner) > 1 or not all(any(moves_with(index, axis) for axis in (*target._matrix, *target._picked)) for index in inner)


def _stage(back: Hopper, found: Boxes, arrangement: Arrangement, tile: RegisterTile, add: bool, overwrites: bool) -> None:
    layout, shape = tile._layout, (arrangement.rows, arrangement.cols)
    warp, first_lane = back.block.warp, back.warp % tile._scope._warps * LANES
    staged = SharedTile(warp, back.staging_memory, back.warp * WARP_BYTES, arrangement, (scalar(0), scalar(0)), shape, False)
    for r in range(0, layout.rows.held, 2):
        for c in range(0, layout.cols.held, arrangement.cols // 4):
            part = RegisterTile(warp, warp._layout(shape), arrangement.dtype)
            part._fill(lambda down, across, r=r, c=c: tile._get(down + r, across + c))  # type: ignore[misc]
            emit(ptx.bulk_wait(reads_only=not overwrites)(), ptx.SYNC_WARP())
            transfer.store(staged, part)
            emit(ptx.PROXY_FENCE(), ptx.SYNC_WARP())
            row, col = layout.rows.position(first_lane, r), layout.cols.position(first_lane, c)
            with only_if(back.lane == 0):
                for _, across in found.corners(shape):
                    emit(ptx.tensor_store(len(found.axes), add)(staged._pointer(0, across), back.tensor_map(found.map),
                                                                *found.coordinates(row, col + across)))
                emit(ptx.BULK_COMMIT())
