"""Expressions of a launch's numbers, which the host evaluates."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass

from tinygrad import UOp, dtypes
from tinygrad.dtype import truncate
from tinygrad.uop.ops import GroupOp, Ops, exec_alu

from ..adapter.tensor_maps import Fields


@dataclass(frozen=True, eq=False)
class HostMap:
    """A TMA descriptor, which the host encodes for each launch."""

    buffer: int  # its position among the launch's
    numbers: tuple[int, ...]  # the positions of those that it depends on
    slots: tuple[int, ...]  # of the same numbers
    offset: UOp
    itemsize: int
    swizzle: int
    extents: tuple[UOp, ...]
    strides: tuple[UOp, ...]
    box: tuple[int, ...]

    @property
    def key(self) -> bytes:
        sizes = [size.key for size in (self.offset, *self.extents, *self.strides)]
        return repr((self.buffer, self.numbers, self.slots, self.itemsize, self.swizzle, self.box, sizes)).encode()

    def fields(self, values: tuple[int, ...]) -> Fields:
        numbers = dict(zip(self.slots, values, strict=True))
        # A map has no empty axis, and tinygrad builds a graph with every Variable at 0.
        extents = tuple(max(evaluated(extent, numbers), 1) for extent in self.extents)
        strides = tuple(evaluated(stride, numbers) for stride in self.strides)
        return Fields(evaluated(self.offset, numbers), self.itemsize, self.swizzle, extents, strides, self.box)


def host_can_evaluate(expression: UOp) -> bool:
    """It reads no memory, and has no float that the device might round differently."""
    simple = {Ops.PARAM, Ops.CONST, Ops.CAST, *GroupOp.ALU}
    nodes = expression.toposort(lambda u: u.op is not Ops.PARAM)
    return all(u.op in simple and not any(dtypes.is_float(x.dtype) for x in u.src) for u in nodes)


def evaluated(expression: UOp, numbers: Mapping[int, int]) -> int:
    if expression.op in (Ops.PARAM, Ops.CONST):  # most are, and a replay may ask for many
        return numbers[expression.arg.slot] if expression.op is Ops.PARAM else int(expression.val)
    read = {u.arg.slot for u in numbers_in(expression)}
    return _value(expression, tuple((slot, numbers[slot]) for slot in read))


@functools.lru_cache(maxsize=256)
def numbers_in(expression: UOp) -> list[UOp]:
    return [u for u in expression.toposort() if u.op is Ops.PARAM]


@functools.lru_cache(maxsize=256)
def _value(expression: UOp, given: tuple[tuple[int, int], ...]) -> int:
    """It is remembered, since a replay asks for each launch, and a new token seldom changes a count."""
    numbers, values = dict(given), dict[UOp, int]()

    def value(u: UOp) -> int:
        if u.op is Ops.PARAM:
            return numbers[u.arg.slot]
        return u.val if u.op is Ops.CONST else values[u]

    for u in expression.toposort(lambda u: u.op not in (Ops.PARAM, Ops.CONST)):
        operands = tuple(map(value, u.src))
        values[u] = truncate[u.dtype](*operands) if u.op is Ops.CAST else exec_alu(u.op, u.dtype, operands)
    return value(expression)
