"""Run-time numbers. Integers carry their bounds, which remove needless edge checks and choose 32 or 64 bits."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from tinygrad import dtypes
from tinygrad.dtype import DType
from tinygrad.uop.ops import AxisType, GroupOp, Ops, UOp

from ..errors import KernelError
from . import floats, uops
from .operators import Operators

INT32, INT64 = (-(2**31), 2**31 - 1), (-(2**63), 2**63 - 1)
DTYPES = (dtypes.float32, *floats.NARROW, *dtypes.ints, dtypes.bool)
_RANGES = {dtype: (int(dtype.min), int(dtype.max)) for dtype in (*dtypes.ints, dtypes.bool)}
OPERATORS: dict[Callable[..., Any], Callable[..., Scalar]] = {}  # arithmetic.py fills it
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
        return scalar(OPERATORS.get(op, op)(*map(scalar, operands)))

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
    return Scalar(uops.const(value, int_dtype(value, value)), value, value, abs(value))


def integer(value: Any) -> Scalar:
    """Without a type. The upper half of uint64's range becomes negative."""
    if is_float(x := scalar(value)):
        raise KernelError("expected an integer, got a float")
    if x._type is None:
        return x
    return Scalar(uop(x, dtypes.int64)) if x._high > INT64[1] else bounded(x._uop, x._low, x._high, x._multiple)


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
    return x._type or x.dtype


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
    return bounded(x._uop, max(low, x._low), min(high, x._high), x._multiple)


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
    common = bounded(total(rest), x._low - high, x._high - low) if rest else scalar(0)
    return common, bounded(constant, low, high, multiple)


def int_dtype(low: int, high: int) -> DType:
    return dtypes.int32 if INT32[0] <= low and high <= INT32[1] else dtypes.int64


def bounded(value: UOp, low: int, high: int, multiple: int = 1) -> Scalar:
    if low == high:
        return scalar(int(low))
    return Scalar(uops.cast(value, int_dtype(low, high)), max(low, INT64[0]), min(high, INT64[1]), multiple)
