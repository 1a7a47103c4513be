"""Prefix scans, in any layout: totals go up through the digits of the position, and carries come back down."""
from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from tinygrad import dtypes

from .. import ir
from ..errors import KernelError
from ..trace import backend, emit
from .flow import at_once, in_turn
from .layout import Axis, Digit, Layout
from .reductions import check_axis
from .registers import RegisterTile
from .scalar import Int, Scalar, scalar, uop, where
from .scope import Scope

Tiles: TypeAlias = list[RegisterTile]
Element: TypeAlias = Sequence[Scalar]


def scan(combine: Callable[[Any, Any], Sequence[Any]], tiles: Sequence[RegisterTile], identity: Sequence[float], axis: int, *,
         reverse: bool = False, exclusive: bool = False) -> tuple[tuple[RegisterTile, ...], tuple[RegisterTile, ...]]:
    """Each element combined with all before it along `axis`, and the totals. The order of operations is the same on every run.

    An element is a tuple with one float from each of `tiles`. `combine(earlier, later)` must be associative, and `identity` neutral.
    With `exclusive`, an element itself is left out of its result.
    """
    if not tiles or len(identity) != len(tiles) or not all(isinstance(t, RegisterTile) and t.shape == tiles[0].shape for t in tiles):
        raise KernelError("scan takes register tiles of one shape, and an identity value for each")
    scope, layout = tiles[0]._scope, tiles[0]._layout
    copies = [RegisterTile(scope, layout, dtypes.float32).assign(tile) for tile in tiles]
    if turned := check_axis(axis) == 0:
        copies = [tile.T for tile in copies]
    totals = _Scan(scope, combine, identity, reverse).run(copies, inclusive=not exclusive)
    return tuple(tile.T if turned else tile for tile in copies), tuple(tile.T if turned else tile for tile in totals)


class _Scan:
    def __init__(self, scope: Scope, combine: Callable[[Any, Any], Sequence[Any]], identity: Sequence[float], reverse: bool):
        self._scope, self._combine, self._identity, self._reverse = scope, combine, [scalar(float(x)) for x in identity], reverse

    def run(self, tiles: Tiles, inclusive: bool) -> Tiles:
        """Scans along the columns in place, and returns the totals."""
        rows, digits = tiles[0]._layout.rows, tiles[0]._layout.cols.digits
        if not digits:
            totals = [tile.cast(tile.dtype) for tile in tiles]
            for r, c in () if inclusive else tiles[0]._each():
                _put(tiles, r, c, self._identity)
            return totals
        (size, stride), *higher = digits
        in_warp = 0 < stride < backend().target.lanes and size % 2 == 0
        if in_warp:  # one bit at a time
            higher, size = [Digit(size // 2, stride * 2), *higher], 2
        groups = [RegisterTile(self._scope, Layout(rows, Axis.of(*higher)), dtypes.float32) for _ in tiles]
        (self._across_lanes if in_warp else self._across_warps if stride else self._within_thread)(tiles, groups, Digit(size, stride), inclusive)
        totals = self.run(groups, inclusive=False)
        if groups[0].shape[1] > 1:
            for r, c in tiles[0]._each():
                _put(tiles, r, c, self._combine(_get(groups, r, c if stride else c // size), _get(tiles, r, c)))
        return totals

    def _place(self, index: Int, size: int) -> Scalar:
        return scalar(size - 1 - index if self._reverse else index)

    def _within_thread(self, tiles: Tiles, groups: Tiles, digit: Digit, inclusive: bool) -> None:
        for r, group in groups[0]._each():
            first = group * digit.size + self._place(0, digit.size)
            _put(groups, r, group, _get(tiles, r, first))
            if not inclusive:
                _put(tiles, r, first, self._identity)
            for i in in_turn(digit.size - 1):
                c, before = group * digit.size + self._place(i + 1, digit.size), _get(groups, r, group)
                after = self._combine(before, _get(tiles, r, c))
                emit(ir.together(_stores(tiles, r, c, after if inclusive else before) + _stores(groups, r, group, after)))

    def _across_lanes(self, tiles: Tiles, groups: Tiles, digit: Digit, inclusive: bool) -> None:
        later = self._place(self._scope._thread // digit.stride % 2, 2) == 1
        for r, c in tiles[0]._each():
            mine = _get(tiles, r, c)
            other = [Scalar(backend().shuffle(x._uop, digit.stride)) for x in mine]
            both = self._combine(_select(later, other, mine), _select(later, mine, other))
            prefix = _select(later, both, mine) if inclusive else _select(later, other, self._identity)
            emit(ir.together(_stores(tiles, r, c, prefix) + _stores(groups, r, c, both)))

    def _across_warps(self, tiles: Tiles, groups: Tiles, digit: Digit, inclusive: bool) -> None:
        layout = tiles[0]._layout
        gathered = [tile._moved_to(self._scope, Layout(layout.rows, Axis.of(Digit(digit.size), *layout.cols.digits[1:]))) for tile in tiles]
        mine = self._place(self._scope._thread // digit.stride % digit.size, digit.size)
        for r in at_once(layout.rows.held):
            for c in at_once(layout.cols.held):
                emit(ir.together(_stores(tiles, r, c, self._identity) + _stores(groups, r, c, self._identity)))
                for i in in_turn(digit.size):
                    after = self._combine(_get(groups, r, c), _get(gathered, r, c * digit.size + self._place(i, digit.size)))
                    prefix = _select(i <= mine if inclusive else i < mine, after, _get(tiles, r, c))
                    emit(ir.together(_stores(tiles, r, c, prefix) + _stores(groups, r, c, after)))


def _get(tiles: Tiles, r: Int, c: Int) -> Element:
    return tuple(tile._get(r, c) for tile in tiles)


def _stores(tiles: Tiles, r: Int, c: Int, element: Element) -> list[Any]:
    return [ir.store(tile._cell(r, c), [uop(value, dtypes.float32)]) for tile, value in zip(tiles, element, strict=True)]


def _put(tiles: Tiles, r: Int, c: Int, element: Element) -> None:
    emit(ir.together(_stores(tiles, r, c, element)))


def _select(condition: Scalar, a: Element, b: Element) -> Element:
    return tuple(where(condition, x, y) for x, y in zip(a, b, strict=True))
