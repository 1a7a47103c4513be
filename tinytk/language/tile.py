"""Tiles, and element-wise arithmetic on them with broadcasting. Its results are register tiles."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from tinygrad import dtypes
from tinygrad.dtype import DType

from ..errors import KernelError
from ..ir import uops
from ..ir.halves import held_as
from ..ir.operators import Operators
from ..ir.scalar import INT32, Scalar, expression, is_float, known, maximum, minimum, scalar, with_facts_of
from ..ir.statements import Declare, Map, Update
from ..ir.tiles import Operand, Registers, Shape
from ..ir.variables import COL, ROW, Function, variable
from . import collectives
from .pictures import picture
from .recorder import ScopeSize, current
from .traced import Traced

TILE_DTYPES = (dtypes.float32, *uops.HALVES, dtypes.int32, dtypes.bool)


def check_dtype(dtype: DType) -> DType:
    if dtype not in TILE_DTYPES:
        raise KernelError(f"a tile is float32, float16, bfloat16, int32 or bool, not {dtype}")
    return dtype


class Tile(Operators["RegisterTile"], Traced):
    """A matrix of static shape. A vector is a tile of one row or one column."""

    @property
    def shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    @property
    def T(self) -> Tile:
        raise NotImplementedError

    def sum(self, axis: int, *, partial: bool = False) -> RegisterTile:
        """Sums along `axis`, which keeps size 1. With `partial` no threads talk, and a few terms remain to sum."""
        return self._reduce(axis, operator.add, partial)

    def max(self, axis: int) -> RegisterTile:
        return self._reduce(axis, maximum)

    def min(self, axis: int) -> RegisterTile:
        return self._reduce(axis, minimum)

    def __iter__(self) -> NoReturn:
        raise KernelError("a tile is not iterable. Index it inside ker.range()")

    @property
    def _operand(self) -> Operand:
        """What a statement that reads this tile names."""
        raise NotImplementedError

    @property
    def _shape2d(self) -> Shape:
        return self._operand.shape

    def _reduce(self, axis: int, combine: Callable[[Scalar, Scalar], Scalar], partial: bool = False) -> RegisterTile:
        tile = in_registers(self)
        return RegisterTile(collectives.reduce(tile._value, axis, combine, partial), tile._scope)

    def _apply(self, op: Callable[..., Any], *operands: Any) -> RegisterTile:
        result: RegisterTile = elementwise(op, *operands)
        return result


class Formula(Tile):
    """A tile that is a function of its position. It takes no registers, and is evaluated where it is used."""

    def __init__(self, shape: Shape, element: Scalar):
        self._shape = shape
        self._value: Scalar = element  # of ROW and COL

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def T(self) -> Formula:
        row, col = expression(ROW), expression(COL)
        swapped = uops.substitute(expression(self._value), {row: col, col: row})
        return Formula((self._shape[1], self._shape[0]), with_facts_of(self._value, swapped))

    @property
    def _shape2d(self) -> Shape:
        return self._shape


class RegisterTile(Tile):
    """A tile spread over the registers of a scope's threads. Arithmetic on floats is float32, whatever its dtype."""

    def __init__(self, value: Registers, scope: ScopeSize):
        self._value: Registers = value
        self._scope = scope

    @property
    def shape(self) -> Shape:
        return self._value.shape

    @property
    def dtype(self) -> DType:
        return self._value.dtype

    @property
    def T(self) -> RegisterTile:
        """A transposed copy. No element changes thread until an operation needs it elsewhere."""
        return RegisterTile(collectives.transpose(self._value), self._scope)

    def cast(self, dtype: DType) -> RegisterTile:
        """A copy, rounded to `dtype`."""
        return declare(self.shape, dtype, self._scope, like=self).assign(self)

    def like(self, value: Tile | Scalar | float) -> RegisterTile:
        """A new float32 tile of this shape and layout, holding `value`. The two then combine without moving."""
        return declare(self.shape, dtypes.float32, self._scope, like=self).assign(value)

    def assign(self, value: Tile | Scalar | float) -> RegisterTile:
        """Overwrites this tile. This and the in-place operators carry values through loops and branches."""
        self._check_fits(value)
        return _write(self, *_traced(lambda x: x, [value], self._scope))

    # fmt: off
    def __iadd__(self, other: Any) -> RegisterTile: return self._update(operator.add, other)
    def __isub__(self, other: Any) -> RegisterTile: return self._update(operator.sub, other)
    def __imul__(self, other: Any) -> RegisterTile: return self._update(operator.mul, other)
    def __itruediv__(self, other: Any) -> RegisterTile: return self._update(operator.truediv, other)
    def __ifloordiv__(self, other: Any) -> RegisterTile: return self._update(operator.floordiv, other)
    def __imod__(self, other: Any) -> RegisterTile: return self._update(operator.mod, other)
    def __iand__(self, other: Any) -> RegisterTile: return self._update(operator.and_, other)
    def __ior__(self, other: Any) -> RegisterTile: return self._update(operator.or_, other)
    def __ixor__(self, other: Any) -> RegisterTile: return self._update(operator.xor, other)
    def __ipow__(self, exponent: int) -> RegisterTile: return self._update(lambda x: x**exponent)
    # fmt: on

    def rescale(self, factors: Tile) -> RegisterTile:
        """`self *= factors`, for a column that is usually all 1. A thread whose own are all 1 skips the work."""
        return self._update_unless(operator.mul, factors, neutral=1)

    def shift(self, offsets: Tile) -> RegisterTile:
        """`self -= offsets`, for a column that is usually all 0. A thread whose own are all 0 skips the work."""
        return self._update_unless(operator.sub, offsets, neutral=0)

    def cumsum(self, axis: int, *, reverse: bool = False) -> RegisterTile:
        """Each element plus all before it along `axis`; with `reverse`, all after it. Integers stay exact."""
        (sums,), _ = scan_tiles(lambda a, b: (a[0] + b[0],), [self], [0], axis, reverse, exclusive=False)
        return sums

    def picture(self) -> str:
        """Which thread holds each element, as a grid of text. Print it while the kernel is traced."""
        recorder = current()
        return picture(recorder.layout_of(self._value), self._value.warps, recorder.target.lanes)

    def __copy__(self) -> RegisterTile:
        return self.cast(self.dtype)

    def __deepcopy__(self, _: object) -> RegisterTile:
        return self.cast(self.dtype)

    def __repr__(self) -> str:
        return f"RegisterTile({self.shape}, {self.dtype})"

    @property
    def _operand(self) -> Registers:
        return self._value

    def _check_fits(self, *operands: object) -> None:
        if (shape := broadcast_shape(self, *operands)) != self.shape:
            raise KernelError(f"a {shape} result does not fit in a {self.shape} tile")

    def _update(self, function: Callable[..., Any], *others: object) -> RegisterTile:
        self._check_fits(*others)
        traced, operands = _traced(function, [self, *others], self._scope)
        check_same_kind(traced.results[0].dtype, self.dtype)
        return _write(self, traced, operands)

    def _update_unless(self, function: Callable[..., Any], column: Tile, neutral: float) -> RegisterTile:
        check_same_kind(dtypes.float32, self.dtype)
        own = declare((self.shape[0], 1), dtypes.float32, self._scope, like=self).assign(column)
        traced, _ = _traced(function, [self, own], self._scope)
        current().add(Update(self._value, own._value, traced, neutral))
        return self


def check_same_kind(result: DType, kept: DType) -> None:
    """As in numpy, an in-place operator does not turn floats into integers, or integers into bools."""

    def kind(dtype: DType) -> int:
        return 2 if dtypes.is_float(dtype) else dtype != dtypes.bool

    if kind(result) > kind(kept):
        raise KernelError(
            f"this would put a {result.name} result in a {kept.name} tile. Cast the tile, or convert with assign()"
        )


def check_same_scope(tile: RegisterTile, scope: ScopeSize) -> None:
    if tile._scope != scope:
        raise KernelError("register tiles of different scopes do not mix. Pass one through shared memory")


def broadcast_shape(*operands: object) -> Shape:
    shapes = [x._shape2d for x in operands if isinstance(x, Tile)]
    rows, cols = (max(sizes) for sizes in zip(*shapes, strict=True))
    if any(r not in (1, rows) or c not in (1, cols) for r, c in shapes):
        raise KernelError(f"tiles of shapes {' and '.join(map(str, shapes))} do not broadcast")
    return rows, cols


def declare(
    shape: Shape, dtype: DType, scope: ScopeSize, *, like: RegisterTile | None = None, wide: int = 0
) -> RegisterTile:
    """A tile that holds nothing yet."""
    recorder = current()
    value = Registers(shape, check_dtype(dtype), recorder.warps_of(scope))
    recorder.add(Declare(value, None if like is None else like._value, wide), [value])
    return RegisterTile(value, scope)


def elementwise(function: Callable[..., Any], *operands: object) -> Any:
    """Maps a function of scalars over numbers and tiles."""
    tiles = [x for x in operands if isinstance(x, Tile)]
    if not tiles:
        return function(*map(scalar, operands))
    shape = broadcast_shape(*tiles)
    if all(isinstance(tile, Formula) for tile in tiles):
        return Formula(shape, _traced(function, operands, None)[0].results[0])
    held = [tile for tile in tiles if isinstance(tile, RegisterTile)]
    return _mapped(function, operands, shape, held[0]._scope if held else None)


def in_registers(value: object, scope: ScopeSize = None, shape: Shape | None = None) -> RegisterTile:
    """A number or a tile, broadcast to `shape`. A register tile keeps its own scope."""
    shape = shape or broadcast_shape(value)
    if isinstance(value, RegisterTile):
        return value if value.shape == shape else _mapped(lambda x: x, [value], shape, value._scope)
    return _mapped(lambda x: x, [value], shape, scope)


def scan_tiles(
    combine: Callable[[Any, Any], Sequence[Any]],
    tiles: Sequence[RegisterTile],
    identity: Sequence[float],
    axis: int,
    reverse: bool,
    exclusive: bool,
) -> tuple[tuple[RegisterTile, ...], tuple[RegisterTile, ...]]:
    scope = tiles[0]._scope
    for tile in tiles:
        check_same_scope(tile, scope)
    values = tuple(tile._value for tile in tiles)
    results, totals = collectives.scan(combine, values, identity, axis, reverse, exclusive)
    return tuple(RegisterTile(x, scope) for x in results), tuple(RegisterTile(x, scope) for x in totals)


def _mapped(function: Callable[..., Any], operands: Sequence[object], shape: Shape, scope: ScopeSize) -> RegisterTile:
    """The first register tile of the result's shape gives the layout, and the other operands come to it."""
    traced, tiles = _traced(function, operands, scope)
    (element,) = traced.results
    dtype = dtypes.float32 if is_float(element) else dtypes.bool if element.dtype == dtypes.bool else dtypes.int32
    like = next((x for x in operands if isinstance(x, RegisterTile) and x.shape == shape), None)
    if dtype == dtypes.int32:
        _check_constants(operands)
    return _write(declare(shape, dtype, scope, like=like), traced, tiles)


def _traced(
    function: Callable[..., Any], operands: Sequence[object], scope: ScopeSize
) -> tuple[Function, tuple[Operand, ...]]:
    """`function` as one of the tiles among `operands`. Numbers and formulas become part of its expression."""
    tiles, parameters, arguments = [], [], []
    for x in operands:
        if isinstance(x, Tile) and not isinstance(x, Formula):
            if isinstance(x, RegisterTile):
                check_same_scope(x, scope)
            tiles.append(x._operand)
            parameters.append(variable("x", held_as(x._operand.dtype)))
            arguments.append(parameters[-1])
        else:
            arguments.append(x._value if isinstance(x, Formula) else scalar(x))
    return Function(tuple(parameters), (scalar(function(*arguments)),)), tuple(tiles)


def _write(tile: RegisterTile, function: Function, operands: tuple[Operand, ...]) -> RegisterTile:
    if tile.dtype == dtypes.int32:
        _check_constants(function.results)
    current().add(Map(tile._value, operands, function))
    return tile


def _check_constants(values: Sequence[object]) -> None:
    for value in (known(x) for x in values if isinstance(x, int | Scalar)):
        if value is not None and not INT32[0] <= value <= INT32[1]:
            raise KernelError(f"{value} does not fit in an int32 tile. Write it as a float")
