"""Which warps agree on a scalar. A tile that is read at such a place, or made from it, can belong to no more."""

from __future__ import annotations

from collections.abc import Iterator

from tinygrad import UOp

from ..ir.record import group_index
from ..ir.scalar import Scalar, expression, known
from ..ir.tensors import GlobalWindow
from ..ir.tiles import SharedWindow
from ..ir.variables import ANY_WARP

WARPGROUP = 4


class Agreement:
    def __init__(self) -> None:
        self._warps = {expression(ANY_WARP): 1}  # that agree on each variable, where that is fewer than all

    def note(self, variable: Scalar, value: Scalar, block_warps: int) -> None:
        if (warps := self.of(variable, value, block_warps=block_warps)) is not None:
            self._warps[expression(variable)] = warps

    def of(self, *values: object, block_warps: int) -> int | None:
        """The size of the scope whose warps agree on all these scalars and windows, or None for the whole block."""
        group = group_index(WARPGROUP, block_warps)
        sizes = self._warps if known(group) is not None else self._warps | {expression(group): WARPGROUP}
        pending, seen = [expression(x) for value in values for x in _scalars_in(value)], set[UOp]()
        while pending:
            if (u := pending.pop()) not in seen:
                seen.add(u)
                pending += () if u in sizes else u.src
        return min((sizes[u] for u in seen.intersection(sizes)), default=None)


def _scalars_in(value: object) -> Iterator[Scalar]:
    if isinstance(value, Scalar):
        yield value
    elif isinstance(value, SharedWindow):
        yield from value.corner
    elif isinstance(value, GlobalWindow):
        yield from (x for axis in (*value.axes, *value.picked) for x in (axis.start, axis.low, axis.high))
