"""Run-time numbers. Integers carry their bounds, which remove needless edge checks and choose 32 or 64 bits."""

from __future__ import annotations

import functools
import itertools
import math
import numbers
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from tinygrad import dtypes
from tinygrad.dtype import DType
from tinygrad.uop.ops import AxisType, GroupOp, Ops, UOp

from ..errors import KernelError
from . import uops
from .operators import Operators

INT32, INT64 = (-(2**31), 2**31 - 1), (-(2**63), 2**63 - 1)


class Scalar(Operators["Scalar"]):
    """A bool, integer or float32 that is known when the kernel runs. // and % round down, as Python's do."""

    def __init__(self, uop: UOp, low: int | None = None, high: int | None = None, multiple: int = 1):
        widest = (0, 1) if uop.dtype == dtypes.bool else INT64 if uop.dtype == dtypes.int64 else INT32
        self._uop = uop
        self._low = widest[0] if low is None else low
        self._high = widest[1] if high is None else high
        self._multiple = multiple  # the value is a multiple of this; 0 for the constant 0

    @property
    def dtype(self) -> DType:
        return self._uop.dtype

    def _apply(self, op: Callable[..., Any], *operands: Any) -> Scalar:
        for x in operands:
            if isinstance(x, Operators) and not isinstance(x, Scalar):
                return NotImplemented
        return scalar(_OPERATORS.get(op, op)(*map(scalar, operands)))

    def __index__(self) -> int:
        raise KernelError(
            "this value is known only when the kernel runs, but a Python number is needed. "
            "To loop over it, use ker.range()"
        )

    def __hash__(self) -> int:
        raise KernelError(
            "this value is known only when the kernel runs, so it cannot be looked up in a dict or a set. "
            "Compare it with ==, and choose with tinytk.where() or ker.when()"
        )

    def __repr__(self) -> str:
        return "Scalar(float32)" if is_float(self) else f"Scalar({self._low}..{self._high})"


Int: TypeAlias = int | Scalar
Number: TypeAlias = float | Scalar


_FALSE, _TRUE = (Scalar(uops.const(value, dtypes.bool), value, value) for value in (False, True))


def scalar(value: Any) -> Scalar:
    if isinstance(value, Scalar):
        return value
    if isinstance(value, (bool, np.bool_)):
        return _TRUE if value else _FALSE
    if isinstance(value, (int, numbers.Integral)):
        return _integer_constant(int(value))
    if isinstance(value, numbers.Real):
        return Scalar(uops.const(float(value), dtypes.float32))
    raise KernelError(f"expected a number, got {type(value).__name__}")


@functools.lru_cache(maxsize=4096)
def _integer_constant(value: int) -> Scalar:
    if not INT64[0] <= value <= INT64[1]:
        raise KernelError(f"{value} does not fit in 64 bits. Write it as a float")
    return Scalar(uops.const(value, _int_dtype(value, value)), value, value, abs(value))


def integer(value: Any) -> Scalar:
    if is_float(result := scalar(value)):
        raise KernelError("expected an integer, got a float")
    return result


def is_float(x: Scalar) -> bool:
    return x._uop.dtype is dtypes.float32


def expression(x: Scalar) -> UOp:
    return x._uop


def with_facts_of(x: Scalar, value: UOp) -> Scalar:
    """Another expression for `x`, with its bounds and its known divisor."""
    return Scalar(value, x._low, x._high, x._multiple)


def uop(value: Number, dtype: DType = dtypes.int32) -> UOp:
    return uops.cast(scalar(value)._uop, dtype)


def known(value: Int) -> int | None:
    """The value, if it is the same on every run."""
    x = scalar(value)
    return x._low if x._low == x._high and not is_float(x) else None


def bounds(value: Int) -> tuple[int, int]:
    x = scalar(value)
    return x._low, x._high


def divides(divisor: int, value: Int) -> bool:
    return scalar(value)._multiple % divisor == 0


def alignment(*values: Int) -> int:
    """A number that divides all the values."""
    return math.gcd(*(scalar(value)._multiple for value in values))


def assume(value: Int, low: int, high: int) -> Scalar:
    """The same value, with bounds that the caller can prove and interval arithmetic cannot."""
    x = scalar(value)
    return _bounded(x._uop, max(low, x._low), min(high, x._high), x._multiple)


def split_constant(value: Int, multiple: int = 1) -> tuple[Scalar, Scalar]:
    """Two terms that sum to `value`. The second is a multiple of `multiple`, and constant once loops are unrolled."""

    def is_constant(term: UOp) -> bool:
        if term.op is Ops.RANGE:
            return term.arg[-1] is not AxisType.LOOP
        return term.op is Ops.CONST or (term.op in GroupOp.ALU and all(map(is_constant, term.src)))

    def suits(term: UOp) -> bool:
        return is_constant(term) and term.const_factor() % multiple == 0 and 0 <= term.vmin <= term.vmax <= x._high

    def total(terms: list[UOp]) -> UOp:
        return functools.reduce(lambda a, b: UOp(Ops.ADD, src=(a, b)), terms) if terms else uop(0)

    x = scalar(value)
    terms = list(x._uop.split_uop(Ops.ADD))
    found = list(filter(suits, terms))
    if not found or x.dtype != dtypes.int32:
        return x, scalar(0)
    constant, rest = total(found), [term for term in terms if term not in found]
    low, high = int(constant.vmin), int(constant.vmax)
    common = _bounded(total(rest), x._low - high, x._high - low) if rest else scalar(0)
    return common, _bounded(constant, low, high, multiple)


def _int_dtype(low: int, high: int) -> DType:
    return dtypes.int32 if INT32[0] <= low and high <= INT32[1] else dtypes.int64


def _bounded(value: UOp, low: int, high: int, multiple: int = 1) -> Scalar:
    if low == high:
        return scalar(int(low))
    return Scalar(uops.cast(value, _int_dtype(low, high)), max(low, INT64[0]), min(high, INT64[1]), multiple)


def _common(a: Scalar, b: Scalar) -> DType:
    given = a.dtype, b.dtype
    return dtypes.float32 if dtypes.float32 in given else dtypes.int64 if dtypes.int64 in given else dtypes.int32


def _alu(op: Ops, dtype: DType, *operands: Scalar) -> UOp:
    return UOp(op, src=tuple(uop(x, dtype) for x in operands))


def _int_op(op: Ops, a: Scalar, b: Scalar, low: int, high: int, multiple: int = 1) -> Scalar:
    dtype = dtypes.int64 if _int_dtype(low, high) == dtypes.int64 else _common(a, b)
    return _bounded(_alu(op, dtype, a, b), low, high, multiple)


def float_op(op: Ops, *operands: Number) -> Scalar:
    # Floats are never folded: x * 0 is not 0 for an infinity.
    return Scalar(_alu(op, dtypes.float32, *map(scalar, operands)))


def _corners(op: Callable[[int, int], int], a: Scalar, b: Scalar) -> tuple[int, int]:
    values = [op(x, y) for x, y in itertools.product(bounds(a), bounds(b))]
    return min(values), max(values)


def _add(a: Scalar, b: Scalar) -> Scalar:
    if is_float(a) or is_float(b):
        return float_op(Ops.ADD, a, b)
    for x, y in ((a, b), (b, a)):
        if known(y) == 0 and x.dtype != dtypes.bool:
            return x
    return _int_op(Ops.ADD, a, b, a._low + b._low, a._high + b._high, alignment(a, b))


def _subtract(a: Scalar, b: Scalar) -> Scalar:
    if is_float(a) or is_float(b):
        return float_op(Ops.SUB, a, b)
    if (constant := known(b)) is not None:
        return a + -constant
    if a._uop is b._uop:
        return scalar(0)
    return _int_op(Ops.SUB, a, b, a._low - b._high, a._high - b._low, alignment(a, b))


def _multiply(a: Scalar, b: Scalar) -> Scalar:
    if is_float(a) or is_float(b):
        return float_op(Ops.MUL, a, b)
    for x, y in ((a, b), (b, a)):
        if known(y) == 1 and x.dtype != dtypes.bool:
            return x
    return _int_op(Ops.MUL, a, b, *_corners(operator.mul, a, b), a._multiple * b._multiple)


def _check_division(a: Scalar, b: Scalar) -> None:
    if is_float(a) or is_float(b):
        raise KernelError("// and % take integers")
    if b._low < 1:
        raise KernelError(f"a divisor must be positive, and this one may be {b._low}. Use tinytk.maximum(divisor, 1)")


def _floor_divide(a: Scalar, b: Scalar) -> Scalar:
    _check_division(a, b)
    if (divisor := known(b)) == 1:
        return a + 0
    low, high = _corners(operator.floordiv, a, b)
    multiple = a._multiple // divisor if divisor and divides(divisor, a) else 1
    if divisor and divisor.bit_count() == 1:
        return _int_op(Ops.SHR, a, scalar(divisor.bit_length() - 1), low, high, multiple)
    return _truncating(Ops.CDIV, where(a < 0, a - (b - 1), a), b, low, high, multiple)


def _truncating(op: Ops, a: Scalar, b: Scalar, low: int, high: int, multiple: int) -> Scalar:
    """GPUs divide by a run-time value in software, and that is shorter without signs."""
    if a._low < 0 or known(b) is not None or _common(a, b) != dtypes.int32:
        return _int_op(op, a, b, low, high, multiple)
    return _bounded(_alu(op, dtypes.uint32, a, b), low, high, multiple)


def _modulo(a: Scalar, b: Scalar) -> Scalar:
    _check_division(a, b)
    if a._low >= 0 and a._high < b._low:
        return a + 0
    if known(a) is not None and known(b) is not None:
        return scalar(a._low % b._low)
    multiple = alignment(a, b)
    if (divisor := known(b)) and divisor.bit_count() == 1:
        return _int_op(Ops.AND, a, b - 1, 0, divisor - multiple, multiple)
    if a._low >= 0:
        return _truncating(Ops.CMOD, a, b, 0, b._high - multiple, multiple)
    return assume(a - a // b * b, 0, b._high - multiple)


def _less(a: Scalar, b: Scalar) -> Scalar:
    if not (is_float(a) or is_float(b)) and (a._high < b._low or a._low >= b._high):
        return scalar(a._high < b._low)
    return Scalar(_alu(Ops.CMPLT, _common(a, b), a, b))


def _equal(a: Scalar, b: Scalar) -> Scalar:
    if not (is_float(a) or is_float(b)):
        if a._uop is b._uop or (known(a) is not None and known(a) == known(b)):
            return scalar(True)
        if a._high < b._low or b._high < a._low:
            return scalar(False)
    return Scalar(_alu(Ops.CMPEQ, _common(a, b), a, b))


def _less_or_equal(a: Scalar, b: Scalar) -> Scalar:
    return (a < b) | (a == b) if is_float(a) or is_float(b) else ~(b < a)


def _invert(a: Scalar) -> Scalar:
    if a.dtype != dtypes.bool:
        raise KernelError("~ takes a bool")
    return scalar(not known(a)) if known(a) is not None else Scalar(_alu(Ops.CMPEQ, dtypes.bool, a, scalar(False)))


def _bitwise(op: Ops, fold: Callable[[Any, Any], Any]) -> Callable[[Scalar, Scalar], Scalar]:
    def apply(a: Scalar, b: Scalar) -> Scalar:
        if is_float(a) or is_float(b):
            raise KernelError("& | and ^ take bools or integers. Put comparisons in parentheses")
        if known(a) is not None and known(b) is not None:
            return scalar(fold(known(a), known(b)))
        if a.dtype == b.dtype == dtypes.bool:
            for x, y in ((a, b), (b, a)):
                if known(y) is not None and op is not Ops.XOR:
                    return x if known(y) == (op is Ops.AND) else y
            return Scalar(_alu(op, dtypes.bool, a, b))
        if min(a._low, b._low) < 0:
            return Scalar(_alu(op, _common(a, b), a, b))
        shared = alignment(a, b)
        return _int_op(op, a, b, 0, 2 ** max(a._high, b._high).bit_length() - 1, shared & -shared)

    return apply


def where(condition: Number, if_true: Number, if_false: Number) -> Scalar:
    test, a, b = scalar(condition), scalar(if_true), scalar(if_false)
    if test.dtype != dtypes.bool:
        raise KernelError("a condition must be a bool, such as the result of a comparison")
    dtype = dtypes.bool if a.dtype == b.dtype == dtypes.bool else _common(a, b)
    if known(test) is not None:
        chosen = a if known(test) else b
        return Scalar(uop(chosen, dtype)) if dtype == dtypes.float32 else chosen if dtype == dtypes.bool else +chosen
    result = UOp(Ops.WHERE, dtype, (test._uop, uop(a, dtype), uop(b, dtype)))
    if dtype in (dtypes.float32, dtypes.bool):
        return Scalar(result)
    return _bounded(result, min(a._low, b._low), max(a._high, b._high), alignment(a, b))


def maximum(x: Number, y: Number) -> Scalar:
    a, b = scalar(x), scalar(y)
    if is_float(a) or is_float(b):
        return float_op(Ops.MAX, a, b)
    if a._low >= b._high or b._low >= a._high:
        return a if a._low >= b._high else b
    return assume(where(a < b, b, a), max(a._low, b._low), INT64[1])


def minimum(x: Number, y: Number) -> Scalar:
    a, b = scalar(x), scalar(y)
    if is_float(a) or is_float(b):
        return -maximum(-a, -b)
    if a._high <= b._low or b._high <= a._low:
        return a if a._high <= b._low else b
    return assume(where(a < b, a, b), INT64[0], min(a._high, b._high))


def _absolute(a: Scalar) -> Scalar:
    if is_float(a):
        return Scalar(uops.bitcast(uops.bitcast(a._uop, dtypes.uint32) & uops.unsigned(0x7FFFFFFF), dtypes.float32))
    return assume(where(a < 0, -a, a), 0, INT64[1])


_OPERATORS: dict[Callable[..., Any], Callable[..., Scalar]] = {
    operator.add: _add,
    operator.sub: _subtract,
    operator.mul: _multiply,
    operator.floordiv: _floor_divide,
    operator.mod: _modulo,
    # A broadcast divisor is then inverted once.
    operator.truediv: lambda a, b: a * float_op(Ops.RECIPROCAL, b),
    operator.pos: lambda a: a if is_float(a) else a + 0,
    operator.abs: _absolute,
    operator.neg: lambda a: float_op(Ops.NEG, a) if is_float(a) else 0 - a,
    operator.lt: _less,
    operator.le: _less_or_equal,
    operator.eq: _equal,
    operator.ne: lambda a, b: ~(a == b),
    operator.invert: _invert,
    operator.and_: _bitwise(Ops.AND, operator.and_),
    operator.or_: _bitwise(Ops.OR, operator.or_),
    operator.xor: _bitwise(Ops.XOR, operator.xor),
}
