"""Products that keep more bits than bfloat16 has.

Where keys repeat and beta is near 2, a chunk's terms alternate in sign and their sums cancel, while their rounding
errors do not. So in bfloat16 such an operand has two parts. Float16 has enough bits in one, but needs a unit.
"""

from __future__ import annotations

from typing import NamedTuple

from tinygrad import dtypes
from tinygrad.dtype import DType

import tinytk as tk

from ..matrices import split
from ..operands import narrow
from .arguments import Parts


def needs_two_parts(dtype: DType) -> bool:
    return dtype == dtypes.bfloat16


def parts_of(tile: tk.RegisterTile, dtype: DType) -> Parts[tk.RegisterTile]:
    return Parts(*split(tile, dtype)) if needs_two_parts(dtype) else Parts(tile.cast(dtype))


def store_parts(target: Parts[tk.Global], where: tuple[tk.Int | tk.Span, ...], tile: tk.RegisterTile) -> None:
    if target.low is None:
        target.high[where] = tile
    else:
        target.high[where], target.low[where] = split(tile, target.high.dtype)


def shared_parts(ker: tk.Block, tile: tk.RegisterTile, dtype: DType) -> Parts[tk.SharedTile]:
    high, low = parts_of(tile, dtype)
    return Parts(ker.share(high), None if low is None else ker.share(low))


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
    """A left operand of any size. It stands for `parts * unit`."""

    parts: Parts[tk.RegisterTile]
    unit: tk.RegisterTile | None

    def times(self, ker: tk.Block, right: Parts[tk.SharedTile]) -> tk.RegisterTile:
        product = multiply(ker, self.parts, right)
        return product if self.unit is None else product * self.unit

    def add_times(self, ker: tk.Block, right: Parts[tk.SharedTile], *, into: tk.RegisterTile) -> None:
        if self.unit is None:
            multiply(ker, self.parts, right, into=into)
        else:
            into += self.times(ker, right)


def rounded(tile: tk.RegisterTile, dtype: DType) -> Left:
    narrowed = narrow(tile, dtype)
    return Left(Parts(narrowed.tile), narrowed.unit)


def precise(tile: tk.RegisterTile, dtype: DType) -> Left:
    return Left(parts_of(tile, dtype), None) if needs_two_parts(dtype) else rounded(tile, dtype)
