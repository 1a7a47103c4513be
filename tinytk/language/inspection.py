"""Looking at tiles: where their elements are held, and in the simulator, their values."""
from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any

from ..ir import Instruction
from ..trace import backend, emit
from .layout import Axis, Layout
from .scalar import known, uop

if TYPE_CHECKING:
    from .registers import RegisterTile


def picture(layout: Layout, threads: int, lanes: int) -> str:
    """A grid of the lowest thread that holds each element."""
    down, across = _owners(layout.rows, threads), _owners(layout.cols, threads)
    held = layout.rows.held * layout.cols.held
    copies, width = threads * held // (len(down) * len(across)), len(str(max(down) + max(across)))
    title = f"{len(down)} x {len(across)}: {threads} threads in warps of {lanes} hold {held} each" + f", in {copies} copies" * (copies > 1)
    return "\n".join([title, *(" ".join(f"{row + col:{width}}" for col in across) for row in down)])


def _owners(axis: Axis, threads: int) -> list[int]:
    """Each position's share of a thread's number. The two axes use different digits of it, so their shares add."""
    owners: dict[Any, int] = {}
    for thread, register in itertools.product(range(threads), range(axis.held)):
        owners.setdefault(known(axis.position(thread, register)), thread)
    return [owners[position] for position in range(axis.size)]


def print_tile(tile: RegisterTile, label: str) -> None:
    """Each thread reports its own elements. That takes no barrier, so it hides no race."""
    scope = tile._scope
    for r, c in tile._each():
        emit(Instruction("report_elements", "/* print */")(*map(uop, tile._position(r, c)), tile._get(r, c)._uop))
    emit(Instruction("print_tile", "/* print */", (backend().trace.tick(), label, tile.shape, scope._warps, scope.count))())
