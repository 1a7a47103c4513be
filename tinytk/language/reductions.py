"""Reductions: within a thread, then across lanes by shuffles, then across warps through shared memory."""
from __future__ import annotations

from collections.abc import Callable

from tinygrad import dtypes

from .. import ir
from ..errors import KernelError
from ..trace import backend, emit
from .flow import in_turn
from .layout import Axis, Digit, Layout
from .registers import RegisterTile, in_registers
from .scalar import Scalar, uop

Combine = Callable[[Scalar, Scalar], Scalar]


def check_axis(axis: int) -> int:
    if axis not in (0, 1, -1, -2):
        raise KernelError(f"a tile has axes 0 and 1, not {axis}")
    return axis % 2


def reduce(tile: RegisterTile, axis: int, combine: Combine, partial: bool = False) -> RegisterTile:
    if check_axis(axis) == 0:
        return reduce(tile.T, 1, combine, partial).T
    terms = _within_thread(in_registers(tile), combine)
    if partial:
        return terms
    terms = _across_lanes(terms, combine)
    if terms.shape[1] > 1:
        gathered = Layout(terms._layout.rows, Axis.of(Digit(terms.shape[1])))
        terms = _within_thread(terms._moved_to(tile._scope, gathered), combine)
    return terms


def _within_thread(tile: RegisterTile, combine: Combine) -> RegisterTile:
    dtype = dtypes.float32 if dtypes.is_float(tile.dtype) else dtypes.int32
    result = RegisterTile(tile._scope, Layout(tile._layout.rows, tile._layout.cols.across_threads), dtype)
    result._fill(lambda r, _: tile._get(r, 0))
    if (remaining := tile._layout.cols.held - 1) > 0:
        for r, _ in result._each():
            for c in in_turn(remaining):
                emit(ir.store(result._cell(r, 0), [uop(combine(result._get(r, 0), tile._get(r, c + 1)), dtype)]))
    return result


def _across_lanes(terms: RegisterTile, combine: Combine) -> RegisterTile:
    back, across_warps = backend(), []
    for size, stride in terms._layout.cols.digits:
        while stride < back.target.lanes and size % 2 == 0:
            for r, _ in terms._each():
                mine = terms._get(r, 0)
                emit(ir.store(terms._cell(r, 0), [uop(combine(mine, Scalar(back.shuffle(mine._uop, stride))), terms.dtype)]))
            size, stride = size // 2, stride * 2
        across_warps.append(Digit(size, stride))
    return RegisterTile(terms._scope, Layout(terms._layout.rows, Axis.of(*across_warps)), terms.dtype)._fill(terms._get)
