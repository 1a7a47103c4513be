"""The statements that only passes write."""

from __future__ import annotations

from collections.abc import Hashable

from .layout import Digit
from .scalar import Scalar
from .shared import Allocation
from .statements import Monoid, Nested, Statement
from .tiles import Cut, Queue, Registers, SharedWindow
from .variables import Function

# ---- layouts ----


class ReduceInThread(Statement, reads="tile", writes="result"):
    """Each thread combines its own columns."""

    result: Registers
    tile: Registers
    combine: Function


class ReduceInWarp(Statement, reads="terms", writes="result terms"):
    """By shuffles. One term is left for each warp along the row."""

    result: Registers
    terms: Registers
    combine: Function


class ScanDigit(Statement, reads="tiles gathered", writes="tiles groups"):
    """Scans `tiles` in place along the lowest digit of the column, and leaves each run's total in `groups`.

    If that digit crosses warps, each thread has the whole run in `gathered`.
    """

    tiles: tuple[Registers, ...]
    groups: tuple[Registers, ...]
    gathered: tuple[Registers, ...]
    digit: Digit
    monoid: Monoid
    inclusive: bool


class ScanCarry(Statement, reads="tiles groups", writes="tiles"):
    """Combines each run of `tiles` with what came before it, which `groups` holds."""

    tiles: tuple[Registers, ...]
    groups: tuple[Registers, ...]
    digit: Digit
    monoid: Monoid


class Pick(Statement, reads="source", writes="result"):
    """A Slice, or if `inserts` an Insert. From registers, `cuts` count a thread's own elements and not the tile's."""

    result: Registers
    source: Registers | SharedWindow
    cuts: tuple[Cut, Cut]
    inserts: bool


# ---- shared memory ----


class Reserve(Statement):
    """`owner` is a SharedBuffer, or whatever else a target keeps in shared memory."""

    owner: Hashable
    allocation: Allocation


class Alternate(Statement):
    """Sets `copy` to 0 and 1 in turn."""

    copy: Scalar


class Barrier(Statement):
    warps: int


# ---- waits ----


class StartProduct(Statement, reads="a b", writes="result"):
    """In the background. `settled` are the registers that no running product uses yet."""

    result: Registers
    a: Registers | SharedWindow
    b: SharedWindow
    accumulate: bool
    settled: tuple[Registers, ...]


class WaitForProducts(Statement):
    """For all but the `newer` last. `finished` are the results that may then be used."""

    newer: int
    finished: tuple[Registers, ...]


class ProxyFence(Statement):
    """Orders this warp's own accesses to shared memory before those of the background engines."""


# ---- roles ----


class Loading(Nested):
    """What the loading warps run."""


class Computing(Nested):
    """What the other warps run."""


class Meet(Statement):
    """A barrier for the computing and the loading warps together."""


class Fill(Statement, writes="queue"):
    """Waits until a copy of the slots is free, and loads the next step there."""

    queue: Queue
