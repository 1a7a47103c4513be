"""How many blocks a launch has, which may depend on the numbers that it passes."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass

from tinygrad import UOp, dtypes
from tinygrad.dtype import truncate
from tinygrad.uop.ops import GroupOp, Ops, exec_alu


@dataclass(frozen=True)
class Grid:
    """The kernel deals its jobs out to `blocks` blocks. Given `jobs`, the host leaves out those that would get none."""

    blocks: int = 1
    jobs: UOp | None = None  # an expression of the launch's numbers
    most_jobs: int = 0
    stores_outside_jobs: bool = True

    def launched(self, numbers: Mapping[int, int]) -> int:
        """`numbers` has each value by its slot. A launch of no blocks would do nothing."""
        if self.jobs is None:
            return self.blocks
        if (jobs := _evaluated(self.jobs, numbers)) > self.most_jobs:
            raise ValueError(f"this call has {jobs} jobs, and its kernel takes at most {self.most_jobs}")
        return max(min(jobs, self.blocks), int(self.stores_outside_jobs))


def host_can_evaluate(expression: UOp) -> bool:
    """It reads no memory, and has no float that the device might round differently."""
    simple = {Ops.PARAM, Ops.CONST, Ops.CAST, *GroupOp.ALU}
    nodes = expression.toposort(lambda u: u.op is not Ops.PARAM)
    return all(u.op in simple and not any(dtypes.is_float(x.dtype) for x in u.src) for u in nodes)


def _evaluated(expression: UOp, numbers: Mapping[int, int]) -> int:
    read = {u.arg.slot for u in _parameters(expression)}
    return _value(expression, tuple((slot, numbers[slot]) for slot in read))


@functools.lru_cache(maxsize=256)
def _parameters(expression: UOp) -> list[UOp]:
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
