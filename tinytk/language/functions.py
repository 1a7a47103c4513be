"""Element-wise functions. Each takes numbers, scalars and tiles, and gives a tile if any argument is one."""
from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from tinygrad.uop.ops import Ops

from ..trace import backend
from . import scalar as scalars
from .scalar import Scalar, float_op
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


def tanh(x: Any) -> Any:
    def of_scalar(x: Scalar) -> Scalar:
        square = x * x  # near zero the series avoids the cancellation in the closed form
        return scalars.where(square < 0.01, x + x * square * (square * (2 / 15) - 1 / 3), 2 * sigmoid(2 * x) - 1)
    return elementwise(of_scalar, x)
