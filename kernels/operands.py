"""Float32 tiles as operands of 16-bit products.

States and scores can be of any size. bfloat16 has float32's range, so for it they are only rounded. For float16 they
are first divided by a unit that brings their largest element to 2^15, and the product is multiplied by that unit.
"""

from __future__ import annotations

from typing import NamedTuple

from tinygrad import dtypes
from tinygrad.dtype import DType

import tinytk as tk

from .factors import times

_LARGEST = 2.0**15
_SMALLEST_PEAK = 2.0**-100  # so that a tile of zeros has a unit to divide by


class Narrowed(NamedTuple):
    """Stands for `tile * unit`."""

    tile: tk.RegisterTile
    unit: tk.RegisterTile | None

    def restored(self, result: tk.RegisterTile) -> tk.RegisterTile:
        """A result that is linear in `tile`, at its true size."""
        return times(result, self.unit)

    def mma(self, ker: tk.Block, right: tk.SharedTile, *, into: tk.RegisterTile) -> None:
        """into += self @ right."""
        if self.unit is None:
            ker.mma(self.tile, right, into=into)
        else:
            into += ker.mma(self.tile, right) * self.unit


def narrow(tile: tk.RegisterTile, dtype: DType, *, by_row: bool = True) -> Narrowed:
    """A left operand can have a unit for each row; a right one has one unit."""
    if dtype != dtypes.float16:
        return Narrowed(tile if tile.dtype == dtype else tile.cast(dtype), None)
    row_peaks = tk.maximum(tile, -tile).max(1)
    peak = row_peaks if by_row else row_peaks.max(0)
    unit = unit_for(peak)
    return Narrowed((tile / unit).cast(dtype), unit)


def unit_for(peak: tk.RegisterTile) -> tk.RegisterTile:
    unit: tk.RegisterTile = tk.maximum(peak, _SMALLEST_PEAK) * (1 / _LARGEST)
    return unit
