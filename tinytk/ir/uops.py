"""The UOps that expressions are made of. Every one has a concrete dtype, so nothing is left for tinygrad to lower."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tinygrad import UOp, dtypes
from tinygrad.dtype import AddrSpace, DType, truncate
from tinygrad.uop.ops import AxisType, Ops

HALVES = (dtypes.float16, dtypes.bfloat16)
FP8 = (dtypes.fp8e4m3, dtypes.fp8e5m2)
TF32_BITS = 0xFFFFE000  # those of a float32 that a GPU's product reads
NAMED = (Ops.PARAM, Ops.BUFFER, Ops.RANGE)  # what a statement declares, and expressions then refer to

# In C a float outside an integer's range has no defined value. By way of a wider one it wraps, on every target.
_CAST_THROUGH = {
    **dict.fromkeys((dtypes.int8, dtypes.uint8, dtypes.int16, dtypes.uint16), dtypes.int32),
    dtypes.uint32: dtypes.int64,
}
_serial = itertools.count()  # equal UOps are one object, so each buffer and loop needs a number of its own


@dataclass(frozen=True)
class Instruction:
    """One machine instruction that tinygrad has no UOp for.

    `text` is printed, with $n for operand n. The simulator runs the model called `name`, with `params`.
    """

    name: str
    text: str
    params: tuple[Any, ...] = ()

    def format(self, *operands: str) -> str:
        return re.sub(r"\$(\d+)", lambda match: operands[int(match[1])], self.text)

    def __call__(self, *operands: UOp, dtype: DType = dtypes.void) -> UOp:
        return UOp(Ops.CUSTOM, dtype, operands, self)


def const(value: float, dtype: DType = dtypes.int32) -> UOp:
    return UOp.const(value, dtype)


def unsigned(value: int) -> UOp:
    return const(value, dtypes.uint32)


def cast(value: UOp, dtype: DType) -> UOp:
    if value.dtype == dtype:
        return value
    if value.op is Ops.CONST and math.isfinite(value.val):
        return const(truncate[dtype](int(value.val)) if dtypes.is_int(dtype) else value.val, dtype)
    if dtypes.is_float(value.dtype) and dtype in _CAST_THROUGH:
        value = cast(value, _CAST_THROUGH[dtype])
    return UOp(Ops.CAST, dtype, (value,), dtype)


def bitcast(value: UOp, dtype: DType) -> UOp:
    return value if value.dtype == dtype else UOp(Ops.BITCAST, dtype, (value,), dtype)


def select(condition: UOp, if_true: UOp, if_false: UOp) -> UOp:
    return UOp(Ops.WHERE, if_true.dtype, (condition, if_true, if_false))


def buffer(name: str, size: int, dtype: DType, space: AddrSpace) -> UOp:
    """Registers hold typed elements. Global and shared memory are bytes, so pointers into them are byte offsets."""
    return UOp.placeholder((size,), dtype, next(_serial), space, tag=name)


def number(name: str, slot: int, dtype: DType) -> UOp:
    """An integer that the launch passes beside its buffers."""
    return UOp.param(slot, dtype, (), addrspace=AddrSpace.ALU).rtag(name)


def loop_index(count: UOp, kind: AxisType = AxisType.LOOP) -> UOp:
    """LOOP stays a loop; UNROLL is unrolled; UPCAST is unrolled, and promises that iterations are independent."""
    return UOp(Ops.RANGE, dtypes.int32, (count,), (next(_serial), kind))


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


def named_in(expression: UOp, known: dict[UOp, frozenset[UOp]]) -> frozenset[UOp]:
    """The buffers and loop indices that `expression` reads. `known` remembers the answers."""
    for u in expression.toposort(lambda u: u not in known):
        known[u] = frozenset([u]) if u.op in NAMED else frozenset().union(*(known[source] for source in u.src))
    return known[expression]


def substitute(expression: UOp, replacements: Mapping[UOp, UOp]) -> UOp:
    return rewrite(expression, dict(replacements))


def rewrite(expression: UOp, done: dict[UOp, UOp], rule: Callable[[UOp], UOp] | None = None) -> UOp:
    """Applies `rule` once to each node, from the leaves up. `done` has those that are settled, and gains the rest."""
    for u in expression.toposort(lambda u: u not in done and u.op not in NAMED):
        sources = tuple(done.get(source, source) for source in u.src)
        rebuilt = u if sources == u.src else UOp(u.op, u.dtype, sources, u.arg, u.tag)
        done[u] = rebuilt if rule is None else rule(rebuilt)
    return done.get(expression, expression)
