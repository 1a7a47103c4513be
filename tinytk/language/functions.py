"""Element-wise functions. Each takes numbers, scalars and tiles, and gives a tile if any argument is one."""
from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from tinygrad import dtypes
from tinygrad.uop.ops import Ops, UOp

from .. import ir
from ..trace import backend
from . import scalar as scalars
from .scalar import Scalar, float_op, uop
from .tile import elementwise

LOG2_E = math.log2(math.e)


def apply(function: Callable[..., Any], *operands: Any) -> Any:
    """Maps `function`, written on scalars, over broadcast operands."""
    return elementwise(function, *operands)


def where(condition: Any, if_true: Any, if_false: Any) -> Any:
    """Selects. The side that is not chosen never reaches the result, even if it is NaN."""
    return elementwise(scalars.where, condition, if_true, if_false)


def maximum(a: Any, b: Any) -> Any:
    return elementwise(scalars.maximum, a, b)


def minimum(a: Any, b: Any) -> Any:
    return elementwise(scalars.minimum, a, b)


def exp2(x: Any) -> Any:
    return elementwise(backend().exp2, x)


def log2(x: Any) -> Any:
    return elementwise(backend().log2, x)


def sqrt(x: Any) -> Any:
    return elementwise(lambda x: float_op(Ops.SQRT, x), x)


def exp(x: Any) -> Any:
    return elementwise(lambda x: exp2(x * LOG2_E), x)


def log(x: Any) -> Any:
    return elementwise(lambda x: log2(x) * math.log(2), x)


def sigmoid(x: Any) -> Any:
    return elementwise(lambda x: float_op(Ops.RECIPROCAL, 1 + exp2(x * -LOG2_E)), x)


def uniform(seed: Any, row: Any, col: Any) -> Any:
    """A random number in [0, 1) that depends only on the float `seed` and two integers, so that a kernel can draw the same one again."""
    def mixed(bits: UOp) -> UOp:
        for shift, factor in ((16, 0x21F0AAAD), (15, 0x735A2D97)):
            bits = (bits ^ bits >> uop(shift, dtypes.uint32)) * uop(factor, dtypes.uint32)
        return bits

    def of_scalars(seed: Scalar, row: Scalar, col: Scalar) -> Scalar:
        of_row = mixed(mixed(ir.bitcast(uop(seed, dtypes.float32), dtypes.uint32)) ^ uop(row, dtypes.uint32))
        bits = mixed(of_row + uop(col, dtypes.uint32) * uop(0x61C88647, dtypes.uint32))
        return Scalar(ir.bitcast(bits >> uop(9, dtypes.uint32) | uop(0x3F800000, dtypes.uint32), dtypes.float32)) - 1

    return elementwise(of_scalars, seed, row, col)


def tanh(x: Any) -> Any:
    def of_scalar(x: Scalar) -> Scalar:
        square = x * x  # near zero the series avoids the cancellation in the closed form
        return scalars.where(square < 0.01, x + x * square * (square * (2 / 15) - 1 / 3), 2 * sigmoid(2 * x) - 1)
    return elementwise(of_scalar, x)
