"""Python's operators, for scalars and tiles alike."""

from __future__ import annotations

import functools
import numbers
import operator
from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar

from tinygrad import dtypes

from ..errors import KernelError

Result = TypeVar("Result")


class Operators(Generic[Result]):
    __array_ufunc__ = None  # a numpy number on the left defers to us

    def _apply(self, op: Callable[..., Any], *operands: Any) -> Result:
        raise NotImplementedError

    # fmt: off
    def __add__(self, other: Any) -> Result: return self._apply(operator.add, self, other)
    def __radd__(self, other: Any) -> Result: return self._apply(operator.add, other, self)
    def __sub__(self, other: Any) -> Result: return self._apply(operator.sub, self, other)
    def __rsub__(self, other: Any) -> Result: return self._apply(operator.sub, other, self)
    def __mul__(self, other: Any) -> Result: return self._apply(operator.mul, self, other)
    def __rmul__(self, other: Any) -> Result: return self._apply(operator.mul, other, self)
    def __truediv__(self, other: Any) -> Result: return self._apply(operator.truediv, self, other)
    def __rtruediv__(self, other: Any) -> Result: return self._apply(operator.truediv, other, self)
    def __floordiv__(self, other: Any) -> Result: return self._apply(operator.floordiv, self, other)
    def __rfloordiv__(self, other: Any) -> Result: return self._apply(operator.floordiv, other, self)
    def __mod__(self, other: Any) -> Result: return self._apply(operator.mod, self, other)
    def __rmod__(self, other: Any) -> Result: return self._apply(operator.mod, other, self)
    def __and__(self, other: Any) -> Result: return self._apply(operator.and_, self, other)
    def __rand__(self, other: Any) -> Result: return self._apply(operator.and_, other, self)
    def __or__(self, other: Any) -> Result: return self._apply(operator.or_, self, other)
    def __ror__(self, other: Any) -> Result: return self._apply(operator.or_, other, self)
    def __xor__(self, other: Any) -> Result: return self._apply(operator.xor, self, other)
    def __rxor__(self, other: Any) -> Result: return self._apply(operator.xor, other, self)
    def __lshift__(self, other: Any) -> Result: return self._apply(operator.lshift, self, other)
    def __rlshift__(self, other: Any) -> Result: return self._apply(operator.lshift, other, self)
    def __rshift__(self, other: Any) -> Result: return self._apply(operator.rshift, self, other)
    def __rrshift__(self, other: Any) -> Result: return self._apply(operator.rshift, other, self)
    def __rpow__(self, other: Any) -> Result: return self._apply(operator.pow, other, self)
    def __lt__(self, other: Any) -> Result: return self._apply(operator.lt, self, other)
    def __le__(self, other: Any) -> Result: return self._apply(operator.le, self, other)
    def __gt__(self, other: Any) -> Result: return self._apply(operator.lt, other, self)
    def __ge__(self, other: Any) -> Result: return self._apply(operator.le, other, self)
    def __eq__(self, other: Any) -> Result: return self._apply(operator.eq, self, other)  # type: ignore[override]
    def __ne__(self, other: Any) -> Result: return self._apply(operator.ne, self, other)  # type: ignore[override]
    def __neg__(self) -> Result: return self._apply(operator.neg, self)
    def __invert__(self) -> Result: return self._apply(operator.invert, self)

    def __pos__(self) -> Result: return self._apply(operator.pos, self)
    def __abs__(self) -> Result: return self._apply(operator.abs, self)
    # fmt: on

    def __pow__(self, exponent: Any) -> Result:
        if not isinstance(exponent, numbers.Integral):
            return self._apply(operator.pow, self, exponent)
        return self._apply(functools.partial(power, exponent=int(exponent)), self)

    def __hash__(self) -> int:
        return id(self)

    def __bool__(self) -> bool:
        raise KernelError(
            "this value is known only when the kernel runs, so if, while, in, and, or, not, min and max cannot use it. "
            "Use ker.when(), ker.while_(), tinytk.where(), & | ~, or tinytk.minimum() and maximum()"
        )


class InPlaceOperators:
    """For what can be overwritten. `_update` stores `function(self, other)`."""

    def _update(self, function: Callable[..., Any], *others: Any) -> Self:
        raise NotImplementedError

    # fmt: off
    def __iadd__(self, other: Any) -> Self: return self._update(operator.add, other)
    def __isub__(self, other: Any) -> Self: return self._update(operator.sub, other)
    def __imul__(self, other: Any) -> Self: return self._update(operator.mul, other)
    def __itruediv__(self, other: Any) -> Self: return self._update(operator.truediv, other)
    def __ifloordiv__(self, other: Any) -> Self: return self._update(operator.floordiv, other)
    def __imod__(self, other: Any) -> Self: return self._update(operator.mod, other)
    def __iand__(self, other: Any) -> Self: return self._update(operator.and_, other)
    def __ior__(self, other: Any) -> Self: return self._update(operator.or_, other)
    def __ixor__(self, other: Any) -> Self: return self._update(operator.xor, other)
    def __ilshift__(self, other: Any) -> Self: return self._update(operator.lshift, other)
    def __irshift__(self, other: Any) -> Self: return self._update(operator.rshift, other)
    # fmt: on

    def __ipow__(self, exponent: Any) -> Self:
        if isinstance(exponent, numbers.Integral):
            return self._update(lambda x: x**exponent)
        return self._update(operator.pow, exponent)


def power(base: Any, exponent: int) -> Any:
    """By repeated multiplication. As in Python, a negative exponent gives a float."""
    if exponent < 0:
        return 1 / power(base * 1.0, -exponent)
    if exponent == 0:
        return 1.0 if base.dtype == dtypes.float32 else base * 0 + 1
    return functools.reduce(operator.mul, [base] * (exponent - 1), +base)
