"""A kernel as one thread runs it: what a renderer prints and the simulator runs."""

from __future__ import annotations

from dataclasses import dataclass, field

from tinygrad import UOp

from ..errors import Location
from .grid import Grid
from .host import HostMap


@dataclass
class Step:
    """A BUFFER, STORE, RANGE, IF or BARRIER, or a CUSTOM that holds an instruction.

    An expression is evaluated where its step stands.
    """

    uop: UOp
    where: Location
    body: list[Step] = field(default_factory=list)  # under a RANGE or an IF
    going: UOp | None = None  # a register that must be true for a RANGE to take another turn


@dataclass(frozen=True)
class Program:
    name: str
    params: tuple[UOp, ...]
    numbers: tuple[UOp, ...]  # those that the steps use
    written: frozenset[UOp]
    steps: list[Step]
    shared: dict[UOp, int]  # each allocation's offset in the block's shared memory
    shared_bytes: int
    grid: Grid
    threads: int
    computing_threads: int  # the first ones; the rest load
    occupancy: int
    shared_itemsize: int  # of the smallest element in shared memory
    maps: tuple[HostMap, ...] = ()  # passed after the numbers
    is_early: bool = False
