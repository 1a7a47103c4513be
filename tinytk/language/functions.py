"""Functions of numbers, scalars and tiles. An element-wise one gives a tile if any argument is one."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from tinygrad import UOp, dtypes
from tinygrad.uop.ops import Ops

from ..errors import KernelError
from ..ir import scalar as scalars
from ..ir import uops
from ..ir.scalar import Scalar, float_op, uop
from ..ir.uops import unsigned
from .regions import traced_function
from .tile import RegisterTile, Tile, elementwise, scan_tiles

LOG2_E = math.log2(math.e)


def apply(function: Callable[..., Any], *operands: Any) -> Any:
    """Maps `function`, written on scalars, over broadcast operands."""
    if any(isinstance(x, Tile) for x in operands):
        function = traced_function(function, "the function given to apply()")
    return elementwise(function, *operands)


def where(condition: Any, if_true: Any, if_false: Any) -> Any:
    """Selects. The side that is not chosen never reaches the result, even if it is NaN."""
    return elementwise(scalars.where, condition, if_true, if_false)


def maximum(a: Any, b: Any) -> Any:
    return elementwise(scalars.maximum, a, b)


def minimum(a: Any, b: Any) -> Any:
    return elementwise(scalars.minimum, a, b)


def exp2(x: Any) -> Any:
    return elementwise(lambda x: float_op(Ops.EXP2, x), x)


def log2(x: Any) -> Any:
    return elementwise(lambda x: float_op(Ops.LOG2, x), x)


def sqrt(x: Any) -> Any:
    return elementwise(lambda x: float_op(Ops.SQRT, x), x)


def floor(x: Any) -> Any:
    """Rounds down. A float stays a float, and an integer is returned as it is."""

    def of_scalar(x: Scalar) -> Scalar:
        if not scalars.is_float(x):
            return x
        whole = float_op(Ops.TRUNC, x)  # tinygrad has no op that rounds down
        return scalars.where(x < whole, whole - 1, whole)

    return elementwise(of_scalar, x)


def exp(x: Any) -> Any:
    return elementwise(lambda x: exp2(x * LOG2_E), x)


def log(x: Any) -> Any:
    return elementwise(lambda x: log2(x) * math.log(2), x)


def sigmoid(x: Any) -> Any:
    return elementwise(lambda x: float_op(Ops.RECIPROCAL, 1 + exp2(x * -LOG2_E)), x)


def tanh(x: Any) -> Any:
    def of_scalar(given: Scalar) -> Scalar:
        x = Scalar(uop(given, dtypes.float32))
        square = x * x  # near zero the series avoids the cancellation in the closed form
        return scalars.where(square < 0.01, x + x * square * (square * (2 / 15) - 1 / 3), 2 * sigmoid(2 * x) - 1)

    return elementwise(of_scalar, x)


def uniform(seed: Any, row: Any, col: Any) -> Any:
    """A random number in [0, 1) that depends only on `seed` and two integers, so that it can be drawn again."""

    def of_scalars(seed: Scalar, row: Scalar, col: Scalar) -> Scalar:
        of_row = _mixed(_seed_bits(seed) ^ uop(scalars.integer(row), dtypes.uint32))
        bits = _mixed(of_row + uop(scalars.integer(col), dtypes.uint32) * unsigned(0x61C88647))
        return Scalar(uops.bitcast(bits >> unsigned(9) | unsigned(0x3F800000), dtypes.float32)) - 1

    return elementwise(of_scalars, seed, row, col)


def _mixed(bits: UOp) -> UOp:
    for shift, factor in ((16, 0x21F0AAAD), (15, 0x735A2D97)):
        bits = (bits ^ bits >> unsigned(shift)) * unsigned(factor)
    return bits


def _seed_bits(seed: Scalar) -> UOp:
    """An integer seed acts as the float of the same value. One too large for that is mixed from its own bits."""
    bits = _mixed(uops.bitcast(uop(seed, dtypes.float32), dtypes.uint32))
    if scalars.is_float(seed):
        return bits
    whole = Scalar(uop(seed, dtypes.int64))
    low, high = (uop(part, dtypes.uint32) for part in (whole, whole // 2**32))
    return uops.select(uop(abs(seed) <= 2**24, dtypes.bool), bits, _mixed(_mixed(_mixed(high) + unsigned(1)) ^ low))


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
    if not tiles or len(identity) != len(tiles) or not all(isinstance(tile, RegisterTile) for tile in tiles):
        raise KernelError("scan takes register tiles of one shape, and an identity value for each")
    if len(shapes := {tile.shape for tile in tiles}) > 1:
        raise KernelError(f"scan takes register tiles of one shape, got {sorted(shapes)}")
    return scan_tiles(traced_function(combine, "scan's combine"), tiles, identity, axis, reverse, exclusive)
