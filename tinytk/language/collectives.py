"""Records the operations that take a whole row or column at once: transposes, reductions and scans."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from typing import Any

from tinygrad import dtypes
from tinygrad.dtype import DType

from ..errors import KernelError
from ..ir.scalar import INT32, Scalar, is_float, scalar
from ..ir.statements import Monoid, Reduce, Scan, Transpose
from ..ir.tiles import Registers, Shape
from ..ir.variables import Function, variable
from .recorder import current


def transpose(tile: Registers) -> Registers:
    result = Registers((tile.shape[1], tile.shape[0]), tile.dtype, tile.warps)
    current().add(Transpose(result, tile), [result])
    return result


def reduce(tile: Registers, axis: int, combine: Callable[[Scalar, Scalar], Scalar], partial: bool) -> Registers:
    recorder, axis, dtype = current(), _checked_axis(axis), _summed_as(tile.dtype)
    terms = 1
    if partial:
        layout = recorder.layout_of(tile)
        terms = (layout.cols if axis else layout.rows).across_threads.size
    result = Registers(_resized(tile.shape, axis, terms), dtype, tile.warps)
    a, b = variable("a", dtype), variable("b", dtype)
    recorder.add(Reduce(result, tile, Function((a, b), (combine(a, b),)), axis, bool(partial)), [result])
    return result


def scan(
    combine: Callable[[Any, Any], Sequence[Any]],
    tiles: tuple[Registers, ...],
    identity: Sequence[float],
    axis: int,
    reverse: bool,
    exclusive: bool,
) -> tuple[tuple[Registers, ...], tuple[Registers, ...]]:
    """The running results, and the totals. A part stays an integer if its tile, its identity and `combine` agree."""
    axis, shape, warps = _checked_axis(axis), tiles[0].shape, tiles[0].warps
    kinds = [
        _summed_as(tile.dtype) if _is_int32(start) else dtypes.float32
        for tile, start in zip(tiles, identity, strict=True)
    ]
    function = _combining(combine, kinds)
    while any(is_float(x) and kind == dtypes.int32 for x, kind in zip(function.results, kinds, strict=True)):
        kinds = [dtypes.float32 if is_float(x) else kind for x, kind in zip(function.results, kinds, strict=True)]
        function = _combining(combine, kinds)
    starts = tuple(scalar(x if kind == dtypes.int32 else float(x)) for x, kind in zip(identity, kinds, strict=True))
    results = tuple(Registers(shape, kind, warps) for kind in kinds)
    totals = tuple(Registers(_resized(shape, axis, 1), kind, warps) for kind in kinds)
    monoid = Monoid(function, starts, bool(reverse))
    current().add(Scan(results, totals, tiles, monoid, axis, bool(exclusive)), results + totals)
    return results, totals


def _combining(combine: Callable[[Any, Any], Sequence[Any]], kinds: Sequence[DType]) -> Function:
    earlier = tuple(variable("a", kind) for kind in kinds)
    later = tuple(variable("b", kind) for kind in kinds)
    combined = combine(earlier, later)
    if not isinstance(combined, Sequence) or len(combined) != len(kinds):
        raise KernelError(f"scan's combine must return a tuple with an entry for each of the {len(kinds)} tiles")
    return Function(earlier + later, tuple(map(scalar, combined)))


def _is_int32(value: float) -> bool:
    return isinstance(value, numbers.Integral) and INT32[0] <= value <= INT32[1]


def _checked_axis(axis: int) -> int:
    if not isinstance(axis, numbers.Integral) or axis not in (0, 1, -1, -2):
        raise KernelError(f"a tile has axes 0 and 1, not {axis}")
    return int(axis) % 2


def _summed_as(dtype: DType) -> DType:
    return dtypes.float32 if dtypes.is_float(dtype) else dtypes.int32


def _resized(shape: Shape, axis: int, size: int) -> Shape:
    return (shape[0], size) if axis else (size, shape[1])
