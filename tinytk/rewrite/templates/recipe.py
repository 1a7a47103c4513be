"""What a template computes, as a keyword that can be compiled in."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from tinygrad.dtype import DType
from tinygrad.uop.ops import Ops

from ..indices import Axis, Index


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

    @property
    def operations(self) -> int:
        """For each element."""
        return sum(step.op not in (Ops.CONST, Ops.RANGE, Ops.LOAD, Ops.CAST, Ops.WMMA) for step in self.steps)

    def inputs(self, *results: int) -> list[int]:
        """The steps from which these are computed, themselves included. A reduction counts as given."""
        found = set(results)
        for number in reversed(range(len(self.steps))):
            if number in found and self.steps[number].op is not Ops.REDUCE:
                found.update(self.steps[number].sources)
        return sorted(found)


def picked(size: int) -> Axis:
    """The axis that a gather or a scatter indexes by data."""
    return Axis("picked", size)


def picked_in(at: Index) -> Sequence[Axis]:
    return [axis for axis in at.axes if axis == picked(axis.size)]
