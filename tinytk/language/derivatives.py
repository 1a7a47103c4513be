"""The derivative of each element-wise function, by its name among the nodes of symbols.py."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from .functions import cos, exp, log, sin, where

Partials: TypeAlias = Callable[..., Sequence[Any]]  # from the result and the operands, one for each operand


def _of_larger(a: Any, b: Any) -> tuple[Any, Any]:
    """A tie is shared, as in tinygrad."""
    share = where(a > b, 1.0, where(a == b, 0.5, 0.0))
    return share, 1 - share


PARTIALS: dict[str, Partials] = {
    "add": lambda y, a, b: (1.0, 1.0),
    "sub": lambda y, a, b: (1.0, -1.0),
    "mul": lambda y, a, b: (b, a),
    "truediv": lambda y, a, b: (1 / b, -y / b),
    "pow": lambda y, a, b: (where(b == 0, 0.0, b * a ** (b - 1.0)), where(y == 0, 0.0, y * log(a))),
    "neg": lambda y, x: (-1.0,),
    "abs": lambda y, x: (where(x > 0, 1.0, where(x < 0, -1.0, 0.0)),),
    "maximum": lambda y, a, b: _of_larger(a, b),
    "minimum": lambda y, a, b: _of_larger(b, a),
    "exp": lambda y, x: (y,),
    "exp2": lambda y, x: (y * math.log(2),),
    "log": lambda y, x: (1 / x,),
    "log2": lambda y, x: (math.log2(math.e) / x,),
    "sqrt": lambda y, x: (0.5 / y,),
    "rsqrt": lambda y, x: (-0.5 * y / x,),
    "sin": lambda y, x: (cos(x),),
    "cos": lambda y, x: (-sin(x),),
    "erf": lambda y, x: (exp(-x * x) * (2 / math.sqrt(math.pi)),),
    "sigmoid": lambda y, x: (y * (1 - y),),
    "tanh": lambda y, x: (1 - y * y,),
    **dict.fromkeys(("pos", "cast"), lambda y, x: (1.0,)),
    **dict.fromkeys(("floor", "trunc", "round"), lambda y, x: (0.0,)),
}
_UNBOUNDED = {"truediv", "pow", "exp", "exp2", "log", "log2", "sqrt", "rsqrt"}  # their partials may be infinite


def tangent(name: str, result: Any, operands: Sequence[Any], tangents: Sequence[Any | None]) -> Any:
    """The chain rule. None stands for an operand that does not vary, whose partial may well be NaN."""
    if name == "where":
        return where(operands[0], *(0.0 if each is None else each for each in tangents[1:]))
    pairs = zip(PARTIALS[name](result, *operands), tangents, strict=True)
    times = _guarded_times if name in _UNBOUNDED else _times
    first, *others = (times(partial, each) for partial, each in pairs if each is not None)
    return sum(others, start=first)


def _guarded_times(partial: Any, tangent: Any) -> Any:
    """Zero times infinity is zero, so that an input which `where` or `maximum` holds still has no gradient."""
    product = _times(partial, tangent)
    return product if isinstance(tangent, float) else where((partial == 0) | (tangent == 0), 0.0, product)


def _times(a: Any, b: Any) -> Any:
    return b if isinstance(a, float) and a == 1 else a if isinstance(b, float) and b == 1 else a * b
