"""What all tiles share: element-wise arithmetic with broadcasting."""
from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

from ..errors import KernelError
from .operators import Operators
from .scalar import Scalar, maximum, minimum, scalar

if TYPE_CHECKING:
    from .layout import Layout
    from .registers import RegisterTile
    from .scope import Scope

Shape = tuple[int, int]
Reader = Callable[[Scalar, Scalar], Scalar]


class Tile(Operators["RegisterTile"]):
    """A matrix of static shape. A vector is a tile of one row or one column. Arithmetic on any tile gives a register tile."""

    @property
    def shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    @property
    def T(self) -> Tile:
        raise NotImplementedError

    @property
    def _shape2d(self) -> Shape:
        return cast(Shape, self.shape)

    def _reader(self, scope: Scope, layout: Layout) -> Reader:
        """Brings the elements to where `layout` wants them. The result maps a thread's own row and column to the element."""
        raise NotImplementedError

    def sum(self, axis: int, *, partial: bool = False) -> RegisterTile:
        """Sums along `axis`, which keeps size 1. With `partial` no threads talk, and a few terms remain for a later `sum`."""
        return self._reduce(axis, operator.add, partial)

    def max(self, axis: int) -> RegisterTile:
        return self._reduce(axis, maximum)

    def min(self, axis: int) -> RegisterTile:
        return self._reduce(axis, minimum)

    def _reduce(self, axis: int, combine: Callable[[Scalar, Scalar], Scalar], partial: bool = False) -> RegisterTile:
        from .reductions import reduce
        from .registers import in_registers
        return reduce(in_registers(self), axis, combine, partial)

    def _apply(self, op: Callable[..., Any], *operands: Any) -> RegisterTile:
        return cast("RegisterTile", elementwise(op, *operands))


class Formula(Tile):
    """A tile that is a function of its position. It is evaluated where it is used, in whatever layout that needs."""

    def __init__(self, shape: Shape, element: Reader):
        self._shape, self._element = shape, element

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def T(self) -> Formula:
        return Formula((self._shape[1], self._shape[0]), lambda row, col: self._element(col, row))

    def _reader(self, scope: Scope, layout: Layout) -> Reader:
        return lambda r, c: self._element(layout.rows.position(scope._thread, r), layout.cols.position(scope._thread, c))


def broadcast_shape(*operands: Any) -> Shape:
    shapes = [x._shape2d for x in operands if isinstance(x, Tile)]
    rows, cols = (max(sizes) for sizes in zip(*shapes, strict=True))
    if any(r not in (1, rows) or c not in (1, cols) for r, c in shapes):
        raise KernelError(f"tiles of shapes {' and '.join(map(str, shapes))} do not broadcast")
    return rows, cols


def broadcasting(operand: Any, read: Callable[[Tile], Reader]) -> Reader:
    """Reads a number or a tile as if it filled a larger tile."""
    if not isinstance(operand, Tile):
        value = scalar(operand)
        return lambda *_: value
    reader, (rows, cols) = read(operand), operand._shape2d
    return lambda r, c: reader(r if rows > 1 else scalar(0), c if cols > 1 else scalar(0))


def elementwise(function: Callable[..., Any], *operands: Any) -> Any:
    """Maps a function of scalars over numbers and tiles."""
    from .registers import map_to_registers
    tiles = [x for x in operands if isinstance(x, Tile)]
    if not tiles:
        return function(*map(scalar, operands))
    if not all(isinstance(tile, Formula) for tile in tiles):
        return map_to_registers(function, operands)
    readers = [broadcasting(x, lambda tile: cast(Formula, tile)._element) for x in operands]
    return Formula(broadcast_shape(*tiles), lambda row, col: scalar(function(*(read(row, col) for read in readers))))
