"""What a template computes, as a keyword that can be compiled in."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from tinygrad.dtype import DType
from tinygrad.uop.ops import Ops

from ..indices import Axis, Index

_FREE = (Ops.CONST, Ops.RANGE, Ops.LOAD, Ops.WMMA, Ops.INDEX, Ops.CAST, Ops.BITCAST)


class Step(NamedTuple):
    """One operation on an element. `sources` are the numbers of earlier steps.

    `op` is one of tinygrad's element-wise ones, or else it has an `argument`:

        CONST   the value
        RANGE   an Index, which is the value
        LOAD    an Access
        REDUCE  ADD or MAX, which combines the source along the summed axis
        WMMA    none: the value is the template's matrix product
        INDEX   an Axis. The value is the second source's, where that axis has the value of the first
    """

    op: Ops
    dtype: DType
    sources: tuple[int, ...] = ()
    argument: Any = None


class Access(NamedTuple):
    slot: int  # of the tensor, among the kernel's
    at: Index


class Write(NamedTuple):
    target: Access
    value: int
    key: int | None = None  # of a scatter: the step that gives the picked axis its value. The write then adds


class Recipe(NamedTuple):
    steps: tuple[Step, ...]
    writes: tuple[Write, ...]

    @property
    def loads(self) -> dict[int, Access]:
        return {number: step.argument for number, step in enumerate(self.steps) if step.op is Ops.LOAD}

    def operations(self, axes: Collection[Axis], summed: Axis | None = None) -> int:
        """Over all of `axes`. A step counts once for each position along the axes on which it depends."""
        along = self.dependences(axes, summed)
        counted = (self.steps[number] for number in self.needed if self.steps[number].op not in _FREE)
        reached = (set(axes) & set().union(*(along[source] for source in step.sources)) for step in counted)
        return sum(math.prod(axis.size for axis in each) for each in reached)

    def dependences(self, axes: Collection[Axis], summed: Axis | None = None) -> list[set[Axis]]:
        """For each step, the axes along which its value varies. The product varies along all of `axes`."""
        found: list[set[Axis]] = []
        for step in self.steps:
            own = set(axes) if step.op is Ops.WMMA else {axis for source in step.sources for axis in found[source]}
            if step.op in (Ops.LOAD, Ops.RANGE):
                own = set((step.argument.at if step.op is Ops.LOAD else step.argument).axes)
            found.append(own - {summed} if step.op is Ops.REDUCE else own)
        return found

    @property
    def needed(self) -> list[int]:
        """The steps on which some write depends."""
        results = (number for write in self.writes for number in (write.value, write.key) if number is not None)
        return self.inputs(*results, given=None)

    def inputs(self, *results: int, given: Ops | None = Ops.REDUCE) -> list[int]:
        """The steps from which these are computed, themselves included, but not the sources of a `given` step."""
        found = set(results)
        for number in reversed(range(len(self.steps))):
            if number in found and self.steps[number].op is not given:
                found.update(self.steps[number].sources)
        return sorted(found)


def depths(steps: Sequence[Step]) -> list[int]:
    """For each step, how many reductions that wait on one another come before its value is known."""
    found: list[int] = []
    for step in steps:
        found.append(max((found[source] for source in step.sources), default=0) + (step.op is Ops.REDUCE))
    return found


def picked(size: int) -> Axis:
    """The axis that a gather or a scatter indexes by data."""
    return Axis("picked", size)


def picked_in(at: Index) -> Sequence[Axis]:
    return [axis for axis in at.axes if axis == picked(axis.size)]
