"""Records the operations that take a whole row or column at once: transposes, reductions and scans."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any

from tinygrad import dtypes
from tinygrad.dtype import DType, least_upper_dtype

from ..errors import KernelError
from ..ir.scalar import Scalar, dtype_of, scalar
from ..ir.statements import Monoid, Reduce, Scan, Transpose
from ..ir.tiles import Registers, Shape
from ..ir.variables import Function, element_variable
from .recorder import current


def transpose(tile: Registers) -> Registers:
    result = Registers((tile.shape[1], tile.shape[0]), tile.dtype, tile.warps)
    current().add(Transpose(result, tile), [result])
    return result


def reduce(tile: Registers, axis: int, combine: Callable[[Scalar, Scalar], Scalar], partial: bool) -> Registers:
    recorder, axis = current(), checked_axis(axis)
    dtype = summed_as(tile.dtype) if combine is operator.add else _combined_as(tile.dtype)
    terms = 1
    if partial:
        layout = recorder.layout_of(tile)
        terms = (layout.cols if axis else layout.rows).across_threads.size
    result = Registers(_resized(tile.shape, axis, terms), dtype, tile.warps)
    a, b = element_variable("a", dtype), element_variable("b", dtype)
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
    axis, shape, warps = checked_axis(axis), tiles[0].shape, tiles[0].warps
    kinds = [_holding(start, tile.dtype) for tile, start in zip(tiles, identity, strict=True)]
    function = _combining(combine, kinds)
    while (wider := list(map(least_upper_dtype, kinds, map(dtype_of, function.results)))) != kinds:
        kinds = [dtypes.float32 if dtypes.is_float(kind) else kind for kind in wider]
        function = _combining(combine, kinds)
    starts = tuple(scalar(float(x) if dtypes.is_float(kind) else x) for x, kind in zip(identity, kinds, strict=True))
    results = tuple(Registers(shape, kind, warps) for kind in kinds)
    totals = tuple(Registers(_resized(shape, axis, 1), kind, warps) for kind in kinds)
    monoid = Monoid(function, starts, bool(reverse))
    current().add(Scan(results, totals, tiles, monoid, axis, bool(exclusive)), results + totals)
    return results, totals


def _combining(combine: Callable[[Any, Any], Sequence[Any]], kinds: Sequence[DType]) -> Function:
    earlier = tuple(element_variable("a", kind) for kind in kinds)
    later = tuple(element_variable("b", kind) for kind in kinds)
    combined = combine(earlier, later)
    if not isinstance(combined, Sequence) or len(combined) != len(kinds):
        raise KernelError(f"scan's combine must return a tuple with an entry for each of the {len(kinds)} tiles")
    return Function(earlier + later, tuple(map(scalar, combined)))


def _holding(identity: float, dtype: DType) -> DType:
    """`dtype` if it can hold `identity`, and otherwise the next that can."""
    if dtype == dtypes.bool and isinstance(identity, bool):
        return dtype
    candidates = (kind for kind in (_combined_as(dtype), summed_as(dtype)) if isinstance(identity, numbers.Integral))
    return next((kind for kind in candidates if kind.min <= identity <= kind.max), dtypes.float32)


def checked_axis(axis: int) -> int:
    if not isinstance(axis, numbers.Integral) or axis not in (0, 1, -1, -2):
        raise KernelError(f"a tile has axes 0 and 1, not {axis}")
    return int(axis) % 2


def summed_as(dtype: DType) -> DType:
    return dtypes.int32 if dtypes.is_int(dtype) and dtype.itemsize < 4 else _combined_as(dtype)


def _combined_as(dtype: DType) -> DType:
    return dtypes.float32 if dtypes.is_float(dtype) else dtypes.int32 if dtype == dtypes.bool else dtype


def _resized(shape: Shape, axis: int, size: int) -> Shape:
    return (shape[0], size) if axis else (size, shape[1])
