"""Functions of scalars that no target has an accurate instruction for."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tinygrad import dtypes
from tinygrad.uop.ops import Ops

from ..ir.arithmetic import float_op, maximum, where
from ..ir.scalar import Scalar, integer, scalar

_TURNS_PER_RADIAN = 0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F  # 2^168 / 2 pi
_SINE = [(-1) ** n / math.factorial(2 * n + 1) for n in range(5)]
_COSINE = [(-1) ** n / math.factorial(2 * n) for n in range(5)]
_ERF_NEAR_ZERO = [(-1) ** n / math.factorial(n) / (2 * n + 1) * 2 / math.sqrt(math.pi) for n in range(8)]
# Abramowitz and Stegun, 7.1.26.
_ERF_SCALE, _ERF_TAIL = 0.3275911, [0.0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429]


def sin(x: Scalar) -> Scalar:
    x = x.cast(dtypes.float32)
    value = _sine(abs(x), quarters=0)
    return where(x.bitcast(dtypes.int32) < 0, -value, value)


def cos(x: Scalar) -> Scalar:
    return _sine(abs(x.cast(dtypes.float32)), quarters=1)


def erf(x: Scalar) -> Scalar:
    x = x.cast(dtypes.float32)
    gaussian = float_op(Ops.EXP2, x * x * -math.log2(math.e))
    far = 1 - gaussian * _polynomial(_ERF_TAIL, 1 / (1 + _ERF_SCALE * abs(x)))
    return where(abs(x) < 0.75, x * _polynomial(_ERF_NEAR_ZERO, x * x), where(x < 0, -far, far))


def _sine(size: Scalar, quarters: int) -> Scalar:
    """Of an angle that is not negative, plus so many quarter turns."""
    turn, is_small = _turn(size), size < math.pi / 4
    quadrant = where(is_small, 0, integer((turn + 2**61) >> 62)) + quarters
    rest = where(is_small, size, (turn << 2).bitcast(dtypes.int64) * (math.pi / 2 / 2**64))
    value = where(quadrant % 2 == 0, rest * _polynomial(_SINE, rest * rest), _polynomial(_COSINE, rest * rest))
    return where(size < math.inf, where(quadrant & 2 == 0, value, -value), math.nan)


def _turn(size: Scalar) -> Scalar:
    """The angle's fraction of a whole turn, in 64 bits: Payne and Hanek's reduction, which is exact at any size."""
    bits = size.bitcast(dtypes.uint32)
    mantissa = (bits & 2**23 - 1 | 2**23).cast(dtypes.uint64)
    shift = maximum(254 - integer(bits >> 23), 0)  # the constant's higher bits would give whole turns
    words = [scalar(_TURNS_PER_RADIAN >> 64 * i & 2**64 - 1).cast(dtypes.uint64) for i in range(3)] + [scalar(0)]
    low, high = (where(shift < 64, words[i], where(shift < 128, words[i + 1], words[i + 2])) for i in (0, 1))
    return mantissa * (low >> shift % 64 | high << 1 << 63 - shift % 64)


def _polynomial(coefficients: Sequence[float], x: Scalar) -> Scalar:
    """The constant term comes first."""
    result = scalar(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + coefficient
    return result
