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
from tinygrad.dtype import DType, least_upper_dtype
from tinygrad.uop.ops import AxisType, GroupOp, Ops, UOp

from ..errors import KernelError
from . import floats, uops
from .operators import Operators

INT32, INT64 = (-(2**31), 2**31 - 1), (-(2**63), 2**63 - 1)
DTYPES = (dtypes.float32, *floats.NARROW, *dtypes.ints, dtypes.bool)
_RANGES = {dtype: (int(dtype.min), int(dtype.max)) for dtype in (*dtypes.ints, dtypes.bool)}
_UNTYPED = frozenset((dtypes.bool, dtypes.int32, dtypes.int64, dtypes.float32))


class Scalar(Operators["Scalar"]):
    """A bool, integer or float32 that is known when the kernel runs. // and % round down, as Python's do.

    An index, a size or an argument has no `_type`: like Python's int it is exact, and takes the type of what it meets.
    What is read from a tensor has the tensor's. int32 is then exact too, and the other integer types wrap.
    """

    def __init__(self, uop: UOp, low: int | None = None, high: int | None = None, multiple: int = 1):
        widest = _RANGES.get(uop.dtype, INT32)
        self._uop = uop
        self._low = widest[0] if low is None else low
        self._high = widest[1] if high is None else high
        self._multiple = multiple  # the value is a multiple of this; 0 for the constant 0
        self._type: DType | None = None if uop.dtype in _UNTYPED else uop.dtype

    @property
    def dtype(self) -> DType:
        return self._uop.dtype

    def cast(self, dtype: DType) -> Scalar:
        """A float of 8 or 16 bits is held as the float32 of the same value."""
        return element(floats.converted(self._uop, check_dtype(dtype)))

    def bitcast(self, dtype: DType) -> Scalar:
        """The same bits, read as another dtype of the same size."""
        return reinterpreted(self, self._type or self.dtype, dtype)

    def _apply(self, op: Callable[..., Any], *operands: Any) -> Scalar:
        for x in operands:
            if isinstance(x, Operators) and not isinstance(x, Scalar):
                return NotImplemented
        if op in _ARITHMETIC:
            return _arithmetic(op, *map(scalar, operands))
        return scalar(_OTHERS.get(op, op)(*map(scalar, operands)))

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


class Changing:
    """Stands for a scalar that statements assign. It is read afresh wherever a number is expected."""

    def read(self) -> Scalar:
        raise NotImplementedError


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
    if isinstance(value, Changing):
        return value.read()
    raise KernelError(f"expected a number, got {type(value).__name__}")


@functools.lru_cache(maxsize=4096)
def _integer_constant(value: int) -> Scalar:
    if not INT64[0] <= value < 2**64:
        raise KernelError(f"{value} does not fit in 64 bits. Write it as a float")
    if value > INT64[1]:
        return Scalar(uops.const(value, dtypes.uint64), value, value)
    return Scalar(uops.const(value, _int_dtype(value, value)), value, value, abs(value))


def integer(value: Any) -> Scalar:
    """Without a type. The upper half of uint64's range becomes negative."""
    if is_float(x := scalar(value)):
        raise KernelError("expected an integer, got a float")
    if x._type is None:
        return x
    return Scalar(uop(x, dtypes.int64)) if x._high > INT64[1] else _bounded(x._uop, x._low, x._high, x._multiple)


def index(value: Any) -> Int:
    """`integer`, except that a Python integer stays one."""
    return int(value) if isinstance(value, numbers.Integral) else integer(value)


def element(value: UOp) -> Scalar:
    """A scalar that has its expression's type."""
    return with_type(Scalar(value), value.dtype) if dtypes.is_int(value.dtype) else Scalar(value)


def with_type(x: Scalar, dtype: DType) -> Scalar:
    result = with_facts_of(x, x._uop) if dtype == dtypes.int32 else Scalar(uop(x, dtype))
    result._type = dtype
    return result


def dtype_of(x: Scalar) -> DType:
    """Of the tile that would hold it."""
    return x._type or (dtypes.int32 if x.dtype == dtypes.int64 else x.dtype)


def check_dtype(dtype: DType) -> DType:
    if dtype not in DTYPES:
        raise KernelError(
            f"a tile or a scalar is float32, float16, bfloat16, fp8e4m3, fp8e5m2, an integer or bool, not {dtype}"
        )
    return dtype


def check_fits(dtype: DType, *values: object) -> None:
    """Of the Python integers among `values`. As in numpy, one that `dtype` cannot hold is an error."""
    for x in (scalar(value) for value in values if isinstance(value, numbers.Integral | Scalar)):
        if dtypes.is_int(dtype) and known(x) is not None and not _RANGES[dtype][0] <= x._low <= _RANGES[dtype][1]:
            name = f"{'u' * dtypes.is_unsigned(dtype)}int{8 * dtype.itemsize}"
            raise KernelError(f"{x._low} does not fit in {name}. Write it as a float, or cast to a wider dtype")


def reinterpreted(x: Scalar, source: DType, target: DType) -> Scalar:
    if check_dtype(target).itemsize != source.itemsize or dtypes.bool in (source, target):
        raise KernelError(f"bitcast needs two dtypes of one size, neither of them bool; got {source} and {target}")
    return element(floats.from_stored(uops.bitcast(floats.to_stored(x._uop, source), floats.stored_as(target)), target))


def is_float(x: Scalar) -> bool:
    return x._uop.dtype is dtypes.float32


def expression(x: Scalar) -> UOp:
    return x._uop


def with_facts_of(x: Scalar, value: UOp) -> Scalar:
    """Another expression for `x`, with its bounds and its known divisor."""
    result = Scalar(value, x._low, x._high, x._multiple)
    result._type = x._type
    return result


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
    if dtypes.float32 in given:
        return dtypes.float32
    return dtypes.int64 if dtypes.int64 in given or dtypes.uint32 in given else dtypes.int32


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
    return _bounded(_alu(op, dtypes.uint32, a, b), low, high, multiple)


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
    carrier = dtypes.uint32 if _int_dtype(low, high) == dtypes.int32 and count._high < 32 else dtypes.uint64
    return where(is_usual, _bounded(_alu(Ops.SHL, carrier, a, count), low, high, a._multiple << count._low), 0)


def _shift_right(a: Scalar, b: Scalar) -> Scalar:
    count, _ = _shift_count(a, b)
    count = minimum(count, 63 if a.dtype == dtypes.int64 else 31)
    return _int_op(Ops.SHR, a, count, *_corners(operator.rshift, a, count))


def _power(a: Scalar, b: Scalar) -> Scalar:
    if is_float(a) or is_float(b):
        return _float_power(a.cast(dtypes.float32), b.cast(dtypes.float32))
    # Beyond 63 only 0, 1 and -1 have powers that fit, and those depend on the parity alone.
    exponent = where((b >= 0) & (b < 64), b, 62 + b % 2)
    result, square = with_type(scalar(1), dtypes.int64), with_type(a, dtypes.int64)
    for bit in range(6):
        result, square = where(exponent & 1 << bit != 0, result * square, result), square * square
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
    return _FALSE if x._low >= 0 else x < 0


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
    return _bounded(result, min(a._low, b._low), max(a._high, b._high), alignment(a, b))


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


def _of_uint64(op: Callable[..., Any], a: Scalar, b: Scalar = _FALSE) -> Scalar:
    """The operations whose results an int64 of the same bits would get wrong."""
    if op is operator.abs:
        return a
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
_OTHERS: dict[Callable[..., Any], Callable[..., Scalar]] = {
    operator.truediv: lambda a, b: a * float_op(Ops.RECIPROCAL, b),  # a broadcast divisor is then inverted once
    operator.lt: _less,
    operator.le: _less_or_equal,
    operator.eq: _equal,
    operator.ne: lambda a, b: ~(a == b),
}
