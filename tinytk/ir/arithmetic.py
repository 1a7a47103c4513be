"""Arithmetic on scalars. It is exact on integers without a type, and follows their bounds; those with one then wrap."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

from tinygrad import UOp, dtypes
from tinygrad.dtype import DType, least_upper_dtype
from tinygrad.uop.ops import Ops

from ..errors import KernelError
from . import uops
from .scalar import (
    INT64,
    OPERATORS,
    Number,
    Scalar,
    alignment,
    assume,
    bounded,
    bounds,
    check_fits,
    divides,
    int_dtype,
    integer,
    is_float,
    known,
    scalar,
    uop,
    with_type,
)


def _common(a: Scalar, b: Scalar) -> DType:
    given = a.dtype, b.dtype
    if dtypes.float32 in given:
        return dtypes.float32
    return dtypes.int64 if dtypes.int64 in given or dtypes.uint32 in given else dtypes.int32


def _alu(op: Ops, dtype: DType, *operands: Scalar) -> UOp:
    return UOp(op, src=tuple(uop(x, dtype) for x in operands))


def _int_op(op: Ops, a: Scalar, b: Scalar, low: int, high: int, multiple: int = 1) -> Scalar:
    dtype = dtypes.int64 if int_dtype(low, high) == dtypes.int64 else _common(a, b)
    return bounded(_alu(op, dtype, a, b), low, high, multiple)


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
    if known(b) == 0:
        raise KernelError("division by zero")


def _divide_any(a: Scalar, b: Scalar) -> tuple[Scalar, Scalar]:
    """For a divisor that may not be positive. As in numpy, one of 0 gives 0."""
    would_trap = (b == 0) | (b == -1)
    safe = where(would_trap, 1, b)
    quotient, remainder = (Scalar(_alu(op, _common(a, b), a, safe)) for op in (Ops.CDIV, Ops.CMOD))
    was_rounded_up = (remainder != 0) & ((remainder < 0) ^ (b < 0))
    return where(would_trap, a * b, quotient - was_rounded_up), remainder + where(was_rounded_up, b, 0)


def _floor_divide(a: Scalar, b: Scalar) -> Scalar:
    _check_division(a, b)
    if b._low < 1:
        return _divide_any(a, b)[0]
    if (divisor := known(b)) == 1:
        return a + 0
    low, high = _corners(operator.floordiv, a, b)
    multiple = a._multiple // divisor if divisor and divides(divisor, a) else 1
    if divisor and divisor.bit_count() == 1:
        return _int_op(Ops.SHR, a, scalar(divisor.bit_length() - 1), low, high, multiple)
    if a._low - b._high < INT64[0]:
        return assume(_divide_any(a, b)[0], low, high)
    return _truncating(Ops.CDIV, where(a < 0, a - (b - 1), a), b, low, high, multiple)


def _truncating(op: Ops, a: Scalar, b: Scalar, low: int, high: int, multiple: int) -> Scalar:
    """GPUs divide by a run-time value in software, and that is shorter without signs."""
    if a._low < 0 or known(b) is not None or _common(a, b) != dtypes.int32:
        return _int_op(op, a, b, low, high, multiple)
    return bounded(_alu(op, dtypes.uint32, a, b), low, high, multiple)


def _modulo(a: Scalar, b: Scalar) -> Scalar:
    _check_division(a, b)
    if b._low < 1:
        return _divide_any(a, b)[1]
    if a._low >= 0 and a._high < b._low:
        return a + 0
    if known(a) is not None and known(b) is not None:
        return scalar(a._low % b._low)
    multiple = alignment(a, b)
    if (divisor := known(b)) and divisor.bit_count() == 1:
        return _int_op(Ops.AND, a, b - 1, 0, divisor - multiple, multiple)
    if a._low >= 0:
        return _truncating(Ops.CMOD, a, b, 0, b._high - multiple, multiple)
    remainder = _divide_any(a, b)[1] if a._low - b._high < INT64[0] else a - a // b * b
    return assume(remainder, 0, b._high - multiple)


def _shift_count(a: Scalar, count: Scalar) -> tuple[Scalar, Scalar]:
    """As in numpy, a count that is negative or too large shifts every bit out."""
    if is_float(a) or is_float(count):
        raise KernelError("<< and >> take integers")
    is_usual = (count >= 0) & (count < 64)
    return assume(where(is_usual, count, 63), 0, 63), is_usual


def _shift_left(a: Scalar, b: Scalar) -> Scalar:
    count, is_usual = _shift_count(a, b)
    low, high = _corners(operator.lshift, a, count)
    carrier = dtypes.uint32 if int_dtype(low, high) == dtypes.int32 and count._high < 32 else dtypes.uint64
    return where(is_usual, bounded(_alu(Ops.SHL, carrier, a, count), low, high, a._multiple << count._low), 0)


def _shift_right(a: Scalar, b: Scalar) -> Scalar:
    count, _ = _shift_count(a, b)
    count = minimum(count, 63 if a.dtype == dtypes.int64 else 31)
    return _int_op(Ops.SHR, a, count, *_corners(operator.rshift, a, count))


def _power(a: Scalar, b: Scalar) -> Scalar:
    if is_float(a) or is_float(b):
        return _float_power(a.cast(dtypes.float32), b.cast(dtypes.float32))
    result, square = with_type(scalar(1), dtypes.int64), with_type(a, dtypes.int64)
    for bit in range(max(b._high, 1).bit_length()):
        result, square = where(b & 1 << bit != 0, result * square, result), square * square
    return where((b < 0) & (abs(a) != 1), 0, integer(result))


def _float_power(a: Scalar, b: Scalar) -> Scalar:
    # A GPU's logarithm has an absolute error, which is too much near 1.
    ratio = (abs(a) - 1) / (abs(a) + 1)
    series = sum(ratio**n * (2 / math.log(2) / n) for n in (7, 5, 3, 1))
    logarithm = where(abs(ratio) < 0.125, series, float_op(Ops.LOG2, abs(a)))
    size = where((b == 0) | (abs(a) == 1), 1.0, float_op(Ops.EXP2, b * logarithm))
    is_whole, is_even = (float_op(Ops.TRUNC, x) == x for x in (b, b * 0.5))
    signed = where((a.bitcast(dtypes.int32) < 0) & is_whole & ~is_even, -size, size)
    return where((a < 0) & (a > -math.inf) & ~is_whole, math.nan, signed)


def _less(a: Scalar, b: Scalar) -> Scalar:
    if _compares_unsigned(a, b):
        return where(_is_negative(a) | _is_negative(b), _is_negative(a), Scalar(_alu(Ops.CMPLT, dtypes.uint64, a, b)))
    if not (is_float(a) or is_float(b)) and (a._high < b._low or a._low >= b._high):
        return scalar(a._high < b._low)
    return Scalar(_alu(Ops.CMPLT, _common(a, b), a, b))


def _equal(a: Scalar, b: Scalar) -> Scalar:
    if _compares_unsigned(a, b):
        return ~(_is_negative(a) | _is_negative(b)) & Scalar(_alu(Ops.CMPEQ, dtypes.uint64, a, b))
    if not (is_float(a) or is_float(b)):
        if a._uop is b._uop or (known(a) is not None and known(a) == known(b)):
            return scalar(True)
        if a._high < b._low or b._high < a._low:
            return scalar(False)
    return Scalar(_alu(Ops.CMPEQ, _common(a, b), a, b))


def _compares_unsigned(a: Scalar, b: Scalar) -> bool:
    return dtypes.uint64 in (a._type, b._type) and not (is_float(a) or is_float(b))


def _is_negative(x: Scalar) -> Scalar:
    return scalar(False) if x._low >= 0 else x < 0


def _less_or_equal(a: Scalar, b: Scalar) -> Scalar:
    return (a < b) | (a == b) if is_float(a) or is_float(b) else ~(b < a)


def _invert(a: Scalar) -> Scalar:
    if is_float(a):
        raise KernelError("~ takes a bool or an integer")
    if a.dtype != dtypes.bool:
        return -1 - a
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
            result = Scalar(_alu(op, _common(a, b), a, b))
            masks = [x._high for x in (a, b) if x._low >= 0 and op is Ops.AND]
            return assume(result, 0, masks[0]) if masks else result
        shared = alignment(a, b)
        return _int_op(op, a, b, 0, 2 ** max(a._high, b._high).bit_length() - 1, shared & -shared)

    return apply


def where(condition: Number, if_true: Number, if_false: Number) -> Scalar:
    test, a, b = scalar(condition), scalar(if_true), scalar(if_false)
    if test.dtype != dtypes.bool:
        raise KernelError("a condition must be a bool, such as the result of a comparison")
    if (kind := _promoted(a, b)) is not None:
        return with_type(where(test, integer(a), integer(b)), kind)
    dtype = dtypes.bool if a.dtype == b.dtype == dtypes.bool else _common(a, b)
    if known(test) is not None:
        chosen = a if known(test) else b
        return Scalar(uop(chosen, dtype)) if dtype == dtypes.float32 else chosen if dtype == dtypes.bool else +chosen
    result = UOp(Ops.WHERE, dtype, (test._uop, uop(a, dtype), uop(b, dtype)))
    if dtype in (dtypes.float32, dtypes.bool):
        return Scalar(result)
    return bounded(result, min(a._low, b._low), max(a._high, b._high), alignment(a, b))


def maximum(x: Number, y: Number) -> Scalar:
    a, b = scalar(x), scalar(y)
    if is_float(a) or is_float(b):
        return float_op(Ops.MAX, a, b)
    if (kind := _promoted(a, b)) is not None:
        return where(a < b, b, a) if kind == dtypes.uint64 else with_type(maximum(integer(a), integer(b)), kind)
    if a._low >= b._high or b._low >= a._high:
        return a if a._low >= b._high else b
    return assume(where(a < b, b, a), max(a._low, b._low), INT64[1])


def minimum(x: Number, y: Number) -> Scalar:
    a, b = scalar(x), scalar(y)
    if is_float(a) or is_float(b):
        return -maximum(-a.cast(dtypes.float32), -b.cast(dtypes.float32))
    if (kind := _promoted(a, b)) is not None:
        return where(a < b, a, b) if kind == dtypes.uint64 else with_type(minimum(integer(a), integer(b)), kind)
    if a._high <= b._low or b._high <= a._low:
        return a if a._high <= b._low else b
    return assume(where(a < b, a, b), INT64[0], min(a._high, b._high))


def _absolute(a: Scalar) -> Scalar:
    if is_float(a):
        return Scalar(uops.bitcast(uops.bitcast(a._uop, dtypes.uint32) & uops.unsigned(0x7FFFFFFF), dtypes.float32))
    return assume(where(a < 0, -a, a), 0, INT64[1])


def _promoted(*operands: Scalar) -> DType | None:
    """The type of an integer result, by tinygrad's rules."""
    kinds = [x._type for x in operands if x._type is not None]
    if not kinds or any(map(is_float, operands)):
        return None
    if dtypes.uint64 in kinds and not all(map(dtypes.is_unsigned, kinds)):
        raise KernelError("no integer dtype holds both a uint64 and a signed integer. Cast one of them")
    if (kind := least_upper_dtype(*kinds)) != dtypes.int32:
        check_fits(kind, *operands)
    return kind


def _arithmetic(op: Callable[..., Any], *operands: Scalar) -> Scalar:
    """With a type, the exact result is wrapped."""
    if (kind := _promoted(*operands)) is None:
        return _ARITHMETIC[op](*operands)
    if op in _WRAPPING and kind != dtypes.int32:  # in C only unsigned integers may overflow
        carrier = dtypes.uint64 if kind.itemsize == 8 else dtypes.uint32
        return with_type(Scalar(_alu(_WRAPPING[op], carrier, *operands)), kind)
    if kind == dtypes.uint64 and op in (operator.floordiv, operator.mod, operator.rshift, operator.abs):
        return _of_uint64(op, *operands)
    return with_type(_ARITHMETIC[op](*map(integer, operands)), kind)


def _of_uint64(op: Callable[..., Any], a: Scalar, *others: Scalar) -> Scalar:
    """The operations whose results an int64 of the same bits would get wrong."""
    if op is operator.abs:
        return a
    (b,) = others
    if op is operator.rshift:
        count, is_usual = _shift_count(a, integer(b))
        return where(is_usual, Scalar(_alu(Ops.SHR, dtypes.uint64, a, count)), 0)
    _check_division(a, b)
    result = _alu(Ops.CDIV if op is operator.floordiv else Ops.CMOD, dtypes.uint64, a, where(b == 0, 1, b))
    return where(b == 0, 0, Scalar(result))


_WRAPPING: dict[Callable[..., Any], Ops] = {
    operator.add: Ops.ADD,
    operator.sub: Ops.SUB,
    operator.mul: Ops.MUL,
    operator.neg: Ops.NEG,
    operator.and_: Ops.AND,
    operator.or_: Ops.OR,
    operator.xor: Ops.XOR,
}
# On floats, and on integers without a type.
_ARITHMETIC: dict[Callable[..., Any], Callable[..., Scalar]] = {
    operator.add: _add,
    operator.sub: _subtract,
    operator.mul: _multiply,
    operator.floordiv: _floor_divide,
    operator.mod: _modulo,
    operator.pow: _power,
    operator.lshift: _shift_left,
    operator.rshift: _shift_right,
    operator.pos: lambda a: a if is_float(a) else a + 0,
    operator.abs: _absolute,
    operator.neg: lambda a: float_op(Ops.NEG, a) if is_float(a) else 0 - a,
    operator.invert: _invert,
    operator.and_: _bitwise(Ops.AND, operator.and_),
    operator.or_: _bitwise(Ops.OR, operator.or_),
    operator.xor: _bitwise(Ops.XOR, operator.xor),
}
OPERATORS.update({op: functools.partial(_arithmetic, op) for op in _ARITHMETIC})
OPERATORS |= {
    operator.truediv: lambda a, b: a * float_op(Ops.RECIPROCAL, b),  # a broadcast divisor is then inverted once
    operator.lt: _less,
    operator.le: _less_or_equal,
    operator.eq: _equal,
    operator.ne: lambda a, b: ~(a == b),
}
