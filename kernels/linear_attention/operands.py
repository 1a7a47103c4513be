"""Float32 tiles as operands of 16-bit products. Their size is unbounded, so for float16 they are scaled into its range first."""

from __future__ import annotations

from typing import Any, NamedTuple

from tinygrad import dtypes
from tinygrad.dtype import DType

import tinytk as tk


class Narrowed(NamedTuple):
    """Stands for `tile * unit`."""

    tile: tk.RegisterTile
    unit: tk.RegisterTile | None

    def restored(self, result: tk.RegisterTile) -> tk.RegisterTile:
        """A result that is linear in `tile`, at its true size."""
        return result if self.unit is None else result * self.unit

    def add_product(self, ker: tk.Block, right: tk.SharedTile, into: tk.RegisterTile) -> None:
        if self.unit is None:
            ker.mma(self.tile, right, into=into)
        else:
            into += ker.mma(self.tile, right) * self.unit


def narrow(tile: tk.RegisterTile, dtype: DType, *, by_row: bool = True) -> Narrowed:
    """A left operand can have a unit for each row; a right one has one unit."""
    if dtype != dtypes.float16:
        return Narrowed(tile if tile.dtype == dtype else tile.cast(dtype), None)
    peak: Any = tk.maximum(tile, -tile).max(1)
    unit = tk.maximum(peak if by_row else peak.max(0), 2.0**-100) * 2.0**-15
    return Narrowed((tile / unit).cast(dtype), unit)
