"""UOp arithmetic in numpy. Integers wrap as they do on the hardware."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from tinygrad import dtypes
from tinygrad.dtype import DType, fp8_to_float
from tinygrad.uop.ops import Ops

Array: TypeAlias = NDArray[Any]

NUMPY: dict[DType, Any] = {
    dtypes.bool: np.bool_,
    dtypes.uint8: np.uint8,
    dtypes.uint16: np.uint16,
    dtypes.uint32: np.uint32,
    dtypes.uint64: np.uint64,
    dtypes.int8: np.int8,
    dtypes.int16: np.int16,
    dtypes.int32: np.int32,
    dtypes.int64: np.int64,
    dtypes.float16: np.float16,
    dtypes.float32: np.float32,
}

ARITHMETIC: dict[Ops, Callable[..., Array]] = {
    Ops.ADD: np.add,
    Ops.SUB: np.subtract,
    Ops.MUL: np.multiply,
    Ops.NEG: np.negative,
    Ops.MAX: np.fmax,
    Ops.WHERE: np.where,
    Ops.CDIV: lambda a, b: (a - np.fmod(a, b)) // b,
    Ops.CMOD: np.fmod,
    Ops.SHL: np.left_shift,
    Ops.SHR: np.right_shift,
    Ops.AND: np.bitwise_and,
    Ops.OR: np.bitwise_or,
    Ops.XOR: np.bitwise_xor,
    Ops.CMPLT: np.less,
    Ops.CMPEQ: np.equal,
    Ops.EXP2: np.exp2,
    Ops.LOG2: np.log2,
    Ops.SQRT: np.sqrt,
    Ops.RECIPROCAL: np.reciprocal,
    Ops.TRUNC: np.trunc,
}


def widen(bits: Array, dtype: DType) -> Array:
    """16-bit patterns as float32."""
    if dtype == dtypes.float16:
        return bits.astype(np.uint16).view(np.float16).astype(np.float32)
    return (bits.astype(np.uint32) << 16).view(np.float32)


def narrow(values: Array, dtype: DType) -> Array:
    """float32 rounded to the nearest even 16-bit pattern, in a uint32."""
    if dtype == dtypes.float16:
        return values.astype(np.float16).view(np.uint16).astype(np.uint32)
    bits = values.view(np.uint32)
    kept, dropped = bits >> 16, bits & 0xFFFF
    return np.where(
        np.isnan(values), np.uint32(0x7FFF), kept + ((dropped > 0x8000) | ((dropped == 0x8000) & (kept % 2 == 1)))
    )


def elements(words: Array, dtype: DType) -> Array:
    """The operands of a product that each 32-bit word holds, as float32, along a new last axis."""
    held = np.ascontiguousarray(words)[..., None]
    if dtype == dtypes.float32:
        return (held >> 13 << 13).view(np.float32)
    if dtype == dtypes.int8:
        return held.view(np.int8).astype(np.float32)
    return widen(held.view(np.uint16), dtype) if dtype.itemsize == 2 else _fp8_values(dtype)[held.view(np.uint8)]


@functools.cache
def _fp8_values(dtype: DType) -> Array:
    return np.array([fp8_to_float(bits, dtype) for bits in range(256)], np.float32)
