"""Functions of numbers, scalars and tiles. An element-wise one gives a tile if any argument is one."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence, Sized
from typing import Any

from tinygrad import dtypes
from tinygrad.uop.ops import Ops

from ..errors import KernelError
from ..ir import arithmetic
from ..ir import scalar as scalars
from ..ir.arithmetic import float_op
from ..ir.scalar import Scalar, uop
from . import elementary
from .regions import traced_function
from .symbols import Symbol, recorded
from .tile import RegisterTile, Tile, elementwise, in_registers, scan_tiles, scope_of

LOG2_E = math.log2(math.e)


def apply(function: Callable[..., Any], *operands: Any) -> Any:
    """Maps `function`, written on scalars, over broadcast operands."""
    if any(isinstance(x, Symbol) for x in operands):
        return function(*operands)
    if any(isinstance(x, Tile) for x in operands):
        function = traced_function(function, "the function given to apply()")
    return elementwise(function, *operands)


@recorded
def where(condition: Any, if_true: Any, if_false: Any) -> Any:
    """Selects. The side that is not chosen never reaches the result, even if it is NaN."""
    return elementwise(arithmetic.where, condition, if_true, if_false)


@recorded
def maximum(a: Any, b: Any) -> Any:
    return elementwise(arithmetic.maximum, a, b)


@recorded
def minimum(a: Any, b: Any) -> Any:
    return elementwise(arithmetic.minimum, a, b)


@recorded
def exp2(x: Any) -> Any:
    return elementwise(lambda x: float_op(Ops.EXP2, x), x)


@recorded
def log2(x: Any) -> Any:
    return elementwise(lambda x: float_op(Ops.LOG2, x), x)


@recorded
def sqrt(x: Any) -> Any:
    return elementwise(lambda x: float_op(Ops.SQRT, x), x)


@recorded
def rsqrt(x: Any) -> Any:
    return elementwise(lambda x: float_op(Ops.RECIPROCAL, sqrt(x)), x)


@recorded
def abs(x: Any) -> Any:
    return elementwise(operator.abs, x)


@recorded
def sin(x: Any) -> Any:
    return elementwise(elementary.sin, x)


@recorded
def cos(x: Any) -> Any:
    return elementwise(elementary.cos, x)


@recorded
def erf(x: Any) -> Any:
    return elementwise(elementary.erf, x)


@recorded
def fmod(a: Any, b: Any) -> Any:
    """The remainder of integers that has the sign of `a`, as C's % does."""

    def of_scalars(a: Scalar, b: Scalar) -> Scalar:
        rest = a % b
        return arithmetic.where((rest != 0) & ((a < 0) ^ (b < 0)), rest - b, rest)

    return elementwise(of_scalars, a, b)


@recorded
def trunc(x: Any) -> Any:
    """Rounds towards zero. A float stays a float, and an integer is returned as it is."""
    return elementwise(lambda x: float_op(Ops.TRUNC, x) if scalars.is_float(x) else x, x)


@recorded
def round(x: Any) -> Any:
    """To the nearest whole number, and a tie to the even one."""

    def of_scalar(x: Scalar) -> Scalar:
        if not scalars.is_float(x):
            return x
        size = operator.abs(x)
        nearest = arithmetic.where(size < 2.0**23, size + 2.0**23 - 2.0**23, size)  # floats from 2^23 up are whole
        return arithmetic.where(x.bitcast(dtypes.int32) < 0, -nearest, nearest)

    return elementwise(of_scalar, x)


@recorded
def floor(x: Any) -> Any:
    """Rounds down. A float stays a float, and an integer is returned as it is."""

    def of_scalar(x: Scalar) -> Scalar:
        if not scalars.is_float(x):
            return x
        whole = float_op(Ops.TRUNC, x)  # tinygrad has no op that rounds down
        return arithmetic.where(x < whole, whole - 1, whole)

    return elementwise(of_scalar, x)


@recorded
def exp(x: Any) -> Any:
    return elementwise(lambda x: exp2(x * LOG2_E), x)


@recorded
def log(x: Any) -> Any:
    return elementwise(lambda x: log2(x) * math.log(2), x)


@recorded
def sigmoid(x: Any) -> Any:
    return elementwise(lambda x: float_op(Ops.RECIPROCAL, 1 + exp2(x * -LOG2_E)), x)


@recorded
def tanh(x: Any) -> Any:
    def of_scalar(given: Scalar) -> Scalar:
        x = Scalar(uop(given, dtypes.float32))
        square = x * x  # near zero the series avoids the cancellation in the closed form
        return arithmetic.where(square < 0.01, x + x * square * (square * (2 / 15) - 1 / 3), 2 * sigmoid(2 * x) - 1)

    return elementwise(of_scalar, x)


def reduce(combine: Callable[[Any, Any], Any], tiles: Tile | Sequence[Tile], identity: Any, axis: int) -> Any:
    """All the elements along `axis` combined, which keeps size 1. The arguments are `scan`'s.

    One tile may stand alone, and then so do its identity, `combine`'s numbers and the result.
    """
    if isinstance(tiles, Tile):
        checked = traced_function(combine, "reduce's combine")
        _, (total,) = scan_tiles(
            lambda a, b: (checked(a[0], b[0]),), [in_registers(tiles)], [identity], axis, False, False
        )
        return total
    held = [in_registers(tile, scope_of(*tiles)) if isinstance(tile, Tile) else tile for tile in tiles]
    return scan(combine, held, identity, axis)[1]


def scan(
    combine: Callable[[Any, Any], Sequence[Any]],
    tiles: Sequence[RegisterTile],
    identity: Sequence[float],
    axis: int,
    *,
    reverse: bool = False,
    exclusive: bool = False,
) -> tuple[tuple[RegisterTile, ...], tuple[RegisterTile, ...]]:
    """Each element combined with all before it along `axis`, and the totals. The order is the same on every run.

    An element is a tuple with one number from each of `tiles`. `combine(earlier, later)` must be associative, and
    `identity` neutral. With `exclusive`, an element itself is left out of its result.
    """
    if isinstance(tiles, Tile) or not isinstance(identity, Sized):
        raise KernelError(
            "scan takes a list of tiles and a list of identities, even of one: scan(f, [tile], [0], axis)"
        )
    if not tiles or len(identity) != len(tiles) or not all(isinstance(tile, RegisterTile) for tile in tiles):
        raise KernelError("scan takes register tiles of one shape, and an identity value for each")
    if len(shapes := {tile.shape for tile in tiles}) > 1:
        raise KernelError(f"scan takes register tiles of one shape, got {sorted(shapes)}")
    return scan_tiles(traced_function(combine, "scan's combine"), tiles, identity, axis, reverse, exclusive)
