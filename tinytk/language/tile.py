"""Tiles, and element-wise arithmetic on them with broadcasting. Its results are register tiles."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self, cast

from tinygrad import dtypes
from tinygrad.dtype import DType

from ..errors import KernelError
from ..ir import floats, uops
from ..ir.arithmetic import maximum, minimum, where
from ..ir.operators import InPlaceOperators, Operators
from ..ir.scalar import (
    Int,
    Scalar,
    assume,
    check_dtype,
    check_fits,
    dtype_of,
    expression,
    integer,
    reinterpreted,
    scalar,
    with_facts_of,
    with_type,
)
from ..ir.statements import Declare, Insert, Map, Update
from ..ir.tensors import GlobalWindow
from ..ir.tiles import Cut, Operand, Registers, Shape, SharedWindow
from ..ir.variables import COL, ROW, Function, element_variable
from . import boards, collectives, products, slices
from .pictures import picture
from .recorder import ScopeSize, current
from .traced import Traced

_SHORT_INTEGERS = (dtypes.int8, dtypes.uint8, dtypes.int16, dtypes.uint16)
_ON_BITS = (operator.and_, operator.or_, operator.xor, operator.mul)


class Tile(Operators["RegisterTile"], Traced):
    """A matrix of static shape. A vector is a tile of one row or one column."""

    _scope: ScopeSize = None

    @property
    def shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    @property
    def dtype(self) -> DType:
        raise NotImplementedError

    @property
    def T(self) -> Tile:
        raise NotImplementedError

    def cast(self, dtype: DType) -> Tile:
        """A copy, rounded to `dtype`."""
        return in_registers(self).cast(dtype)

    def bitcast(self, dtype: DType) -> RegisterTile:
        """The same bits, read as another dtype of the same size."""
        return _mapped(lambda x: reinterpreted(x, self.dtype, dtype), [self], self._shape2d, scope_of(self), dtype)

    def item(self) -> Scalar:
        """The one element, as a scalar that can bound a loop, index a tensor or decide a branch."""
        if self._shape2d != (1, 1):
            raise KernelError(f"item() needs one element, and this tile has shape {self.shape}")
        return current().let(publish(self).element(0, 0), "item")

    def sum(self, axis: int, *, partial: bool = False) -> RegisterTile:
        """Sums along `axis`, which keeps size 1. With `partial` no threads talk, and a few terms remain to sum."""
        return self._reduce(axis, operator.add, partial)

    def max(self, axis: int) -> RegisterTile:
        return self._reduce(axis, maximum)

    def min(self, axis: int) -> RegisterTile:
        return self._reduce(axis, minimum)

    def argmax(self, axis: int) -> RegisterTile:
        """The position of the first largest element along `axis`, which keeps size 1."""
        tile = in_registers(self)
        return _first_equal(tile, tile.max(axis), axis)

    def argmin(self, axis: int) -> RegisterTile:
        tile = in_registers(self)
        return _first_equal(tile, tile.min(axis), axis)

    def __matmul__(self, other: Tile) -> RegisterTile:
        """`mma` in the scope that holds an operand, or else in the whole block."""
        return product(self, other, None, scope_of(self, other))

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
    def dtype(self) -> DType:
        return dtype_of(self._value)

    def cast(self, dtype: DType) -> Tile:
        return super().cast(dtype) if dtype in floats.NARROW else Formula(self._shape, self._value.cast(dtype))

    def __getitem__(self, key: Any) -> RegisterTile:
        return in_registers(self, current().scope_agreeing_on(self._value))[key]

    @property
    def T(self) -> Formula:
        row, col = expression(ROW), expression(COL)
        swapped = uops.substitute(expression(self._value), {row: col, col: row})
        return Formula((self._shape[1], self._shape[0]), with_facts_of(self._value, swapped))

    @property
    def _shape2d(self) -> Shape:
        return self._shape


def positions(size: int, start: Int = 0, axis: int = 0) -> Formula:
    along = with_type(assume(COL if axis else ROW, 0, size - 1) + start, dtypes.int32)
    return Formula((1, size) if axis else (size, 1), along)


class RegisterTile(Tile, InPlaceOperators):
    """A tile spread over the registers of a scope's threads. Arithmetic on floats is float32, whatever its dtype."""

    def __init__(self, value: Registers, scope: ScopeSize, *, writable: bool = True):
        self._value: Registers = value
        self._scope, self._writable = scope, writable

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

    def __getitem__(self, key: Any) -> RegisterTile:
        """A copy of a part. An integer keeps its axis, with size 1, and tiles of indices gather."""
        if any(isinstance(each, Tile) for each in slices.by_axis(key)):
            return _gathered(self, key)
        part = slices.take(self._value, self._cuts(key))
        return RegisterTile(part, self._scope, writable=False)

    def __setitem__(self, key: Any, value: Tile | Scalar | float) -> None:
        cuts = self._cuts(key)
        shape = cuts[0].size, cuts[1].size
        if not (isinstance(value, RegisterTile) and (value.shape, value.dtype) == (shape, self.dtype)) or value is self:
            like = value if isinstance(value, RegisterTile) else self
            value = declare(shape, self.dtype, self._scope, like=like).assign(value)
        check_same_scope(value, self._scope)
        current().add(Insert(self._overwritten, value._value, cuts))

    def rescale(self, factors: Tile) -> RegisterTile:
        """`self *= factors`, for a column that is usually all 1. A thread whose own are all 1 skips the work."""
        return self._update_unless(operator.mul, factors, neutral=1)

    def shift(self, offsets: Tile) -> RegisterTile:
        """`self -= offsets`, for a column that is usually all 0. A thread whose own are all 0 skips the work."""
        return self._update_unless(operator.sub, offsets, neutral=0)

    def cumsum(self, axis: int, *, reverse: bool = False) -> RegisterTile:
        """Each element plus all before it along `axis`; with `reverse`, all after it. Integers stay exact."""
        (sums,), _ = scan_tiles(lambda a, b: (a[0] + b[0],), [self._widened()], [0], axis, reverse, exclusive=False)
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

    @property
    def _overwritten(self) -> Registers:
        """What a statement that changes this tile names."""
        if not self._writable:
            raise KernelError(
                "a slice of a register tile is a copy, so changing it would not change the tile. "
                "Write tile[key] = value, or take +tile[key] for a tile of its own"
            )
        return self._value

    def _cuts(self, key: object) -> tuple[Cut, Cut]:
        if any(isinstance(each, Tile) for each in slices.by_axis(key)):
            raise KernelError("a tile of indices can gather from a register tile, but not scatter. Use tinytk.where()")
        cuts = slices.cuts_of(key, self.shape)
        if (current().scope_agreeing_on(*(cut.start for cut in cuts)) or self._value.warps) < self._value.warps:
            raise KernelError("this index differs among the warps that hold the tile. Pass the tile through share()")
        return cuts

    def _widened(self) -> RegisterTile:
        return self.cast(collectives.summed_as(self.dtype)) if self.dtype in _SHORT_INTEGERS else self

    def _check_fits(self, *operands: object) -> None:
        if (shape := broadcast_shape(self, *operands)) != self.shape:
            raise KernelError(f"a {shape} result does not fit in a {self.shape} tile")

    def _update(self, function: Callable[..., Any], *others: object) -> Self:
        self._check_fits(*others)
        traced, operands = _traced(function, [self, *others], self._scope)
        check_same_kind(traced.results[0].dtype, self.dtype)
        result = self if self._writable else declare(self.shape, self.dtype, self._scope, like=self)  # for t[key] += x
        return cast(Self, _write(result, traced, operands))

    def _update_unless(self, function: Callable[..., Any], column: Tile, neutral: float) -> RegisterTile:
        check_same_kind(dtypes.float32, self.dtype)
        own = declare((self.shape[0], 1), dtypes.float32, self._scope, like=self).assign(column)
        traced, _ = _traced(function, [self, own], self._scope)
        current().add(Update(self._overwritten, own._value, traced, neutral))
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


def scope_of(*operands: object) -> ScopeSize:
    """That of the first register tile, or else the widest whose warps agree on where the other tiles lie."""
    for x in operands:
        if isinstance(x, RegisterTile):
            return x._scope
    windows = (x._value for x in operands if isinstance(x, Tile) and not isinstance(x, Formula))
    return current().scope_agreeing_on(*windows)


def publish(tile: Tile) -> GlobalWindow:
    """Where scalars can read its elements."""
    scope = current().scope_agreeing_on(tile._value) or tile._scope
    return boards.publish(in_registers(tile, scope)._value)


def product(a: object, b: object, into: object, scope: ScopeSize, *, fast_sums: bool = False) -> RegisterTile:
    left, right = _factor(a), _factor(b)
    if into is not None and not isinstance(into, RegisterTile):
        raise KernelError(f"into must be a float32 register tile, or an int32 one for int8 operands; got {into!r}")
    for tile in (a, b, into):
        if isinstance(tile, RegisterTile):
            check_same_scope(tile, scope)
    sums = None if into is None else into._overwritten
    result = products.multiply(left, right, sums, current().warps_of(scope), fast_sums=fast_sums)
    return RegisterTile(result, scope) if into is None else into


def _factor(tile: object) -> Registers | SharedWindow:
    if isinstance(tile, Tile) and isinstance(tile._value, Registers | SharedWindow):
        return tile._value
    raise KernelError("mma takes register or shared tiles. Bring global memory in with load(), fetch() or pipeline()")


def _gathered(tile: RegisterTile, key: Any) -> RegisterTile:
    """Through shared memory. A row's index and a column's broadcast together; a slice stands for all its positions."""
    keys = slices.by_axis(key)
    indices: list[Tile] = []
    for axis, each in enumerate(keys):
        if isinstance(each, Tile):
            check_indices(each)
            indices.append(each.T if not isinstance(keys[1 - axis], Tile) and each._shape2d[axis] == 1 else each)
        else:
            cut = slices.cut_of(each, tile.shape[axis])
            if cut.size > 1 and 1 not in broadcast_shape(keys[1 - axis]):
                raise KernelError("a slice beside a matrix of indices would give three axes. Index both axes by tiles")
            indices.append(positions(cut.size, axis=axis) * cut.step + cut.start)
    board = boards.publish(tile._value)
    shape = broadcast_shape(*indices)
    found = _mapped(lambda row, col: board.element(integer(row), integer(col)), indices, shape, tile._scope, tile.dtype)
    return RegisterTile(found._value, tile._scope, writable=False)


def check_indices(tile: Tile) -> None:
    if not dtypes.is_int(tile.dtype):
        raise KernelError(f"a tile of indices holds integers, not {tile.dtype}")


def _first_equal(tile: RegisterTile, wanted: RegisterTile, axis: int) -> RegisterTile:
    size = tile.shape[axis]
    places = elementwise(lambda x, y, i: where(x == y, i, size), tile, wanted, positions(size, axis=axis % 2))
    first: RegisterTile = places.min(axis)
    return first % size  # none is equal if all are NaN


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
    return _mapped(function, operands, shape, scope_of(*tiles))


def in_registers(value: object, scope: ScopeSize = None, shape: Shape | None = None) -> RegisterTile:
    """A number or a tile, broadcast to `shape`. A register tile keeps its own scope."""
    shape = shape or broadcast_shape(value)
    if isinstance(value, RegisterTile):
        return value if value.shape == shape else _mapped(lambda x: x, [value], shape, value._scope)
    return _mapped(lambda x: x, [value], shape, scope or scope_of(value))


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


def _mapped(
    function: Callable[..., Any], operands: Sequence[object], shape: Shape, scope: ScopeSize, dtype: DType | None = None
) -> RegisterTile:
    """The first register tile of the result's shape gives the layout, and the other operands come to it."""
    traced, tiles = _traced(function, operands, scope)
    dtype = dtype or dtype_of(traced.results[0])
    like = next((x for x in operands if isinstance(x, RegisterTile) and x.shape == shape), None)
    if dtype == dtypes.int32:
        is_hashing = function in _ON_BITS  # whose constants are often written without a sign
        check_fits(dtype, *(x for x in operands if not (is_hashing and isinstance(x, int) and 0 <= x < 2**32)))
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
            parameters.append(element_variable("x", x._operand.dtype))
            arguments.append(parameters[-1])
        else:
            arguments.append(x._value if isinstance(x, Formula) else scalar(x))
    return Function(tuple(parameters), (scalar(function(*arguments)),)), tuple(tiles)


def _write(tile: RegisterTile, function: Function, operands: tuple[Operand, ...]) -> RegisterTile:
    check_fits(tile.dtype, *function.results)
    current().add(Map(tile._overwritten, operands, function))
    return tile
