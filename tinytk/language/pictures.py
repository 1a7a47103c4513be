"""Shows which thread holds each element of a register tile."""

from __future__ import annotations

import itertools

from ..ir.layout import Axis, Layout
from ..ir.scalar import known


def picture(layout: Layout, warps: int, lanes: int) -> str:
    """A grid of the lowest thread that holds each element."""
    threads, held = warps * lanes, layout.rows.held * layout.cols.held
    down, across = _owners(layout.rows, threads), _owners(layout.cols, threads)
    title = f"{len(down)} x {len(across)}: {threads} threads in warps of {lanes} hold {held} each"
    if (copies := threads * held // (len(down) * len(across))) > 1:
        title += f", in {copies} copies"
    width = len(str(max(down) + max(across)))
    return "\n".join([title, *(" ".join(f"{row + col:{width}}" for col in across) for row in down)])


def _owners(axis: Axis, threads: int) -> list[int]:
    """Each position's share of a thread's number. The two axes use different digits of it, so their shares add."""
    firsts = [known(axis.position(thread, 0)) or 0 for thread in range(threads)]
    steps = [known(axis.position(0, register)) or 0 for register in range(axis.held)]
    owners: dict[int, int] = {}
    for (thread, first), step in itertools.product(enumerate(firsts), steps):
        owners.setdefault(first + step, thread)
    return [owners[position] for position in range(axis.size)]
