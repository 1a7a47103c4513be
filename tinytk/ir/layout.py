"""Which thread holds which element of a register tile. A layout is data, so tile ops are written once."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from .scalar import Int, Scalar, scalar


class Digit(NamedTuple):
    """One digit of a position: `thread // stride % size`, or with no stride, a digit of the register's number."""

    size: int
    stride: int = 0


@dataclass(frozen=True)
class Axis:
    """A position as mixed-radix digits, the fastest first. Threads that differ in no digit hold copies."""

    digits: tuple[Digit, ...] = ()

    @staticmethod
    def of(*digits: Digit) -> Axis:
        """In one canonical form, so that equal axes compare equal."""
        merged: list[Digit] = []
        for digit in (d for d in digits if d.size > 1):
            if merged and digit.stride == merged[-1].stride * merged[-1].size:
                merged[-1] = Digit(merged[-1].size * digit.size, merged[-1].stride)
            else:
                merged.append(digit)
        return Axis(tuple(merged))

    @property
    def size(self) -> int:
        return math.prod(d.size for d in self.digits)

    @property
    def held(self) -> int:
        """How many positions one thread holds."""
        return math.prod(d.size for d in self.digits if not d.stride)

    @property
    def run(self) -> int:
        """How many consecutive positions one thread holds."""
        return self.digits[0].size if self.digits and not self.digits[0].stride else 1

    @property
    def across_threads(self) -> Axis:
        return Axis.of(*(d for d in self.digits if d.stride))

    def across_warps(self, lanes: int) -> Axis:
        """What is left of the threads' digits once the lanes of each warp have been combined in pairs."""
        left = []
        for size, stride in self.across_threads.digits:
            while stride < lanes and size % 2 == 0:
                size, stride = size // 2, stride * 2
            left.append(Digit(size, stride))
        return Axis.of(*left)

    def repeated_to(self, size: int) -> Axis | None:
        return Axis() if size == 1 else None if size % self.size else Axis.of(*self.digits, Digit(size // self.size))

    def sliced(self, start: int, step: int, size: int) -> tuple[Axis, int] | None:
        """The axis of a slice that leaves each element in its thread, and the first of the registers that it takes."""
        if start < 0 or not 0 <= start + (size - 1) * step < self.size or start >= self.size:
            return None
        if not self.across_threads.digits:
            return Axis.of(Digit(size)), start
        if step < 0 or self.run % step:
            return None
        first, *higher = self.digits
        thinned = Axis.of(Digit(first.size // step, first.stride), *higher).digits
        unit = Axis(thinned if thinned[-1].stride else thinned[:-1])  # the shortest run that has every thread
        if start // step % unit.size or size % unit.size:
            return None
        skipped = start // step // unit.size * unit.held
        return Axis.of(*unit.digits, Digit(size // unit.size)), skipped * step + start % step

    def position(self, thread: Int, register: Int) -> Scalar:
        of_thread = of_register = scalar(0)
        weight = below = 1
        for size, stride in self.digits:
            if stride:
                of_thread += scalar(thread) // stride % size * weight
            else:
                of_register += scalar(register) // below % size * weight
                below *= size
            weight *= size
        return of_thread + of_register

    def __str__(self) -> str:
        digits = (f"{size} threads {stride} apart" if stride else f"{size} held" for size, stride in self.digits)
        return f"({', '.join(digits)})"


@dataclass(frozen=True)
class Layout:
    """Each thread holds a small matrix of rows.held x cols.held elements."""

    rows: Axis
    cols: Axis

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.size, self.cols.size

    @property
    def T(self) -> Layout:
        return Layout(self.cols, self.rows)

    def narrowed_to(self, shape: tuple[int, int]) -> Layout:
        """The layout that an operand of `shape` needs in order to broadcast against this one."""
        return Layout(self.rows if shape[0] > 1 else Axis(), self.cols if shape[1] > 1 else Axis())

    def has_copies(self, threads: int) -> bool:
        return self.rows.across_threads.size * self.cols.across_threads.size < threads

    def is_first_copy(self, thread: Scalar, threads: int) -> Scalar:
        """True on one of the threads that hold the same elements."""
        if not self.has_copies(threads):
            return scalar(True)
        digits = self.rows.across_threads.digits + self.cols.across_threads.digits
        return thread == sum(thread // stride % size * stride for size, stride in digits)


@dataclass(frozen=True)
class Format:
    """How a tile is held. Two 16-bit floats share a register if `packed`; otherwise each is held as a float32."""

    layout: Layout
    packed: bool

    @property
    def row_words(self) -> int:
        return self.layout.cols.held // (2 if self.packed else 1)

    @property
    def words(self) -> int:
        return self.layout.rows.held * self.row_words

    def __str__(self) -> str:
        return f"{self.layout.rows} x {self.layout.cols}" + ", packed" * self.packed


FRAGMENT = 16  # matrix instructions work on multiples of 16 x 16


def matrix_layout(fragment: Layout, shape: tuple[int, int], warps: int, lanes: int) -> Layout:
    """Tiles `fragment` over `shape`. Warps divide the rows, and the columns too where there are not enough rows."""
    down, across = (max(size // FRAGMENT, 1) for size in shape)
    row_warps = math.gcd(warps, down)
    col_warps = math.gcd(warps // row_warps, across)
    rows = Axis.of(*fragment.rows.digits, Digit(row_warps, lanes), Digit(down // row_warps))
    cols = Axis.of(*fragment.cols.digits, Digit(across // col_warps), Digit(col_warps, lanes * row_warps))
    return Layout(rows, cols).narrowed_to(shape)


def wide_layout(shape: tuple[int, int], threads: int, run: int) -> Layout:
    """For memory and scans: neighbouring threads hold neighbouring runs of a row, and a thread holds adjacent rows."""
    rows, cols = shape
    run = math.gcd(cols, run)
    col_threads = math.gcd(cols // run, threads & -threads)
    row_threads = math.gcd(rows, threads // col_threads)
    return Layout(
        Axis.of(Digit(rows // row_threads), Digit(row_threads, col_threads)),
        Axis.of(Digit(run), Digit(col_threads, 1), Digit(cols // run // col_threads)),
    )
