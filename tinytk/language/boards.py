"""Lets scalars read a register tile's elements, which lie with other threads."""

from __future__ import annotations

from tinygrad import dtypes
from tinygrad.dtype import AddrSpace

from ..ir import uops
from ..ir.record import group_index
from ..ir.statements import Publish
from ..ir.tensors import GlobalWindow, Interval, Parameter
from ..ir.tiles import Registers
from .recorder import current


def publish(tile: Registers) -> GlobalWindow:
    """A copy in shared memory, addressed as a tensor is. It holds until this line runs again."""
    recorder, (rows, cols) = current(), tile.shape
    warps = recorder.warps_of(None)
    size = warps // tile.warps * rows * cols * tile.dtype.itemsize
    memory = uops.buffer("board", size, dtypes.uint8, AddrSpace.LOCAL)
    board = Parameter("board", memory, tile.dtype, group_index(tile.warps, warps) * (rows * cols), written=False)
    window = GlobalWindow(board, (Interval.whole(rows, cols), Interval.whole(cols, 1)))
    recorder.add(Publish(window, tile), [board, memory])
    return window
