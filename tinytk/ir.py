"""The UOps that statements are made of. Every one has a concrete dtype, so nothing is left to lower."""
from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tinygrad import dtypes
from tinygrad.dtype import AddrSpace, DType
from tinygrad.uop.ops import Ops, UOp

HALVES = (dtypes.float16, dtypes.bfloat16)


@dataclass(frozen=True)
class Instruction:
    """One machine instruction that tinygrad has no UOp for. `text` is printed, with $n for operand n; `name` and `params` are simulated."""
    name: str
    text: str
    params: tuple[Any, ...] = ()

    def format(self, *operands: str) -> str:
        return re.sub(r"\$(\d+)", lambda match: operands[int(match[1])], self.text)

    def __call__(self, *operands: UOp, dtype: DType = dtypes.void) -> UOp:
        return UOp(Ops.CUSTOM, dtype, operands, self)


def const(value: float, dtype: DType = dtypes.int32) -> UOp:
    return UOp.const(value, dtype)


def cast(value: UOp, dtype: DType) -> UOp:
    if value.dtype == dtype:
        return value
    return const(value.val, dtype) if value.op is Ops.CONST else UOp(Ops.CAST, dtype, (value,), dtype)


def bitcast(value: UOp, dtype: DType) -> UOp:
    return value if value.dtype == dtype else UOp(Ops.BITCAST, dtype, (value,), dtype)


def buffer(name: str, size: int, dtype: DType, slot: int, space: AddrSpace) -> UOp:
    """Registers hold typed elements. Global and shared memory are bytes, so pointers into them are byte offsets."""
    return UOp.placeholder((size,), dtype, slot, space, tag=name)


def pointer(memory: UOp, index: UOp) -> UOp:
    return UOp(Ops.INDEX, memory.dtype, (memory, index))


def advanced(start: UOp, by: int) -> UOp:
    memory, index = start.src
    return pointer(memory, index + const(by, index.dtype)) if by else start


def load(source: UOp, dtype: DType, count: int = 1) -> list[UOp]:
    """One access of `count` consecutive values."""
    loaded = UOp(Ops.LOAD, dtype, (source,), count)
    return [loaded] if count == 1 else [UOp(Ops.INDEX, dtype, (loaded, const(i))) for i in range(count)]


def store(target: UOp, values: Sequence[UOp]) -> UOp:
    """One access that writes `values` consecutively."""
    return UOp(Ops.STORE, dtypes.void, (target, *values))


def together(stores: Sequence[UOp]) -> UOp:
    """Stores whose values are all evaluated first, and once."""
    return UOp.group(*stores)
