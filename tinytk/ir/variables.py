"""Scalars that a statement gives a value, and functions of them."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from tinygrad import UOp, dtypes
from tinygrad.dtype import AddrSpace, DType

from . import floats, uops
from .scalar import Scalar, assume, bounds, element, expression, scalar, with_facts_of

MOST_THREADS = 1024


def variable(name: str, dtype: DType = dtypes.int32) -> Scalar:
    """A register of its own, read wherever the result is used."""
    register = uops.buffer(name, 1, dtype, AddrSpace.REG)
    return Scalar(uops.load(uops.pointer(register, uops.const(0)), dtype)[0])


def element_variable(name: str, dtype: DType) -> Scalar:
    """One that stands for an element of a tile of `dtype`."""
    return element(expression(variable(name, floats.held_as(dtype))))


def variable_like(name: str, value: Scalar) -> Scalar:
    return with_facts_of(value, expression(variable(name, value.dtype)))


def cell_of(variable: Scalar) -> UOp:
    return expression(variable).src[0]


def register_of(variable: Scalar) -> UOp:
    return cell_of(variable).src[0]


def index_below(index: Scalar, count: int | Scalar) -> Scalar:
    return assume(index, 0, max(bounds(count)[1] - 1, 0))


ROW, COL = variable("row"), variable("col")  # of the element that a Map is computing
ANY_WARP = assume(variable("warp"), 0, MOST_THREADS)  # the index in the block, loading warps included
ANY_MEMBER = variable("member")  # the block's index in its cluster


def warp_index(warps: int) -> Scalar:
    """Among the block's `warps` computing ones."""
    return ANY_WARP % warps if warps > 1 else scalar(0)


def member_index(cluster: int) -> Scalar:
    return assume(ANY_MEMBER, 0, cluster - 1) if cluster > 1 else scalar(0)


def block_index(blocks: int) -> Scalar:
    return Scalar(UOp.special(blocks, "gidx0", dtypes.int32), 0, blocks - 1) if blocks > 1 else scalar(0)


@dataclass(frozen=True, eq=False)
class Function:
    """Expressions over `parameters`, which are variables that no statement sets."""

    parameters: tuple[Scalar, ...]
    results: tuple[Scalar, ...]

    @staticmethod
    def identity(dtype: DType) -> Function:
        x = variable("x", dtype)
        return Function((x,), (x,))

    @property
    def is_identity(self) -> bool:
        return len(self.parameters) == 1 and expression(self.results[0]) is expression(self.parameters[0])

    @functools.cached_property
    def reads_position(self) -> bool:
        return any(expression(each) in expression(result).toposort() for result in self.results for each in (ROW, COL))

    def __call__(self, *arguments: Scalar, position: tuple[Scalar, Scalar] | None = None) -> tuple[Scalar, ...]:
        pairs = list(zip(self.parameters, arguments, strict=True))
        if position is not None:
            pairs += zip((ROW, COL), position, strict=True)
        done = {expression(name): uops.cast(expression(value), name.dtype) for name, value in pairs}
        return tuple(Scalar(uops.rewrite(expression(result), done)) for result in self.results)
