"""Products whose operands have two 16-bit parts.

Where keys repeat and beta is near 2, a chunk's terms alternate in sign and their sums cancel, while their rounding
errors do not. So the operands of those sums keep what rounding took from them, for one more product each.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tinygrad import dtypes
from tinygrad.dtype import DType

import tinytk as tk

from ..factors import multiply_in_place
from ..matrices import split
from ..operands import unit_for
from .arguments import Parts

_SMALLEST_PEAK = 2.0**-60  # so that a total of up to 2^52 can be divided by the unit


def is_rounded(dtype: DType) -> bool:
    """The CPU's operands are not."""
    return dtype != dtypes.float32


def parts_output(shape: tuple[int, ...], dtype: DType, *, two_parts: bool) -> Parts[tk.Output]:
    return Parts(tk.Output(shape, dtype), tk.Output(shape, dtype) if two_parts else None)


def windows_at(parts: Parts[tk.Global], where: tuple[tk.Int | tk.Span, ...]) -> Parts[tk.Global]:
    return Parts(parts.high[where], None if parts.low is None else parts.low[where])


def store_parts(target: Parts[tk.Global], tile: tk.RegisterTile) -> None:
    if target.low is None:
        target.high.store(tile)
    else:
        high, low = split(tile, target.low.dtype)
        target.high.store(high)
        target.low.store(low)


def shared_parts(ker: tk.Block, tile: tk.RegisterTile, dtype: DType) -> Parts[tk.SharedTile]:
    return Parts(*map(ker.share, split(tile, dtype))) if is_rounded(dtype) else Parts(ker.share(tile))


def transposed(parts: Parts[tk.SharedTile]) -> Parts[tk.SharedTile]:
    return Parts(parts.high.T, None if parts.low is None else parts.low.T)


def multiply(
    ker: tk.Block,
    left: Parts[tk.RegisterTile] | Parts[tk.SharedTile],
    right: Parts[tk.SharedTile],
    *,
    into: tk.RegisterTile | None = None,
) -> tk.RegisterTile:
    """left @ right, without the product of the two low parts."""
    total = ker.mma(left.high, right.high, into=into)
    if left.low is not None:
        ker.mma(left.low, right.high, into=total)
    if right.low is not None:
        ker.mma(left.high, right.low, into=total)
    return total


class Left(NamedTuple):
    """A left operand of any size. It stands for `parts * unit`, and as in operands.py only float16 has a unit."""

    parts: Parts[tk.RegisterTile]
    unit: tk.RegisterTile | None

    def times(self, ker: tk.Block, right: Parts[tk.SharedTile]) -> tk.RegisterTile:
        product = multiply(ker, self.parts, right)
        return product if self.unit is None else product * self.unit

    def add_times(self, ker: tk.Block, right: Parts[tk.SharedTile], *, into: tk.RegisterTile) -> None:
        with counted_in(self.unit, into):
            multiply(ker, self.parts, right, into=into)


def unit_of(tiles: Sequence[tk.RegisterTile], dtype: DType, *, by_row: bool = False) -> tk.RegisterTile | None:
    """One for all these tiles, which brings them into the range of `dtype`. Only float16 needs it."""
    if dtype != dtypes.float16:
        return None
    row_peaks = functools.reduce(tk.maximum, map(tk.abs, tiles)).max(1)
    return unit_for(tk.maximum(row_peaks if by_row else row_peaks.max(0), _SMALLEST_PEAK))


def in_units(tile: tk.RegisterTile, unit: tk.RegisterTile | None) -> tk.RegisterTile:
    return tile if unit is None else tile / unit


@contextlib.contextmanager
def counted_in(unit: tk.RegisterTile | None, *totals: tk.RegisterTile) -> Iterator[None]:
    """Inside, products in this unit can be added straight into the totals. That saves a tile for each."""
    for total in totals if unit is not None else ():
        total /= unit
    yield
    for total in totals:
        multiply_in_place(total, unit)


def left_operand(tile: tk.RegisterTile, dtype: DType, *, two_parts: bool = False) -> Left:
    unit = unit_of([tile], dtype, by_row=True)
    tile = in_units(tile, unit)
    return Left(Parts(*split(tile, dtype)) if two_parts else Parts(tile.cast(dtype)), unit)
