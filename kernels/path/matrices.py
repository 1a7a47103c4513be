"""The small matrix algebra that PaTH's formulas are written in."""

from __future__ import annotations

from tinygrad.dtype import DType

import tinytk as tk

from .groups import Split


def square_indices(size: int) -> tuple[tk.Tile, tk.Tile]:
    """Each element's row and column."""
    indices = tk.Span(0, size).indices
    return indices, indices.T


def identity(ker: tk.Block, size: int) -> tk.RegisterTile:
    row, col = square_indices(size)
    return ker.load(tk.where(row == col, 1.0, 0.0))


def below(x: tk.RegisterTile) -> tk.RegisterTile:
    """The lower triangle, without the diagonal."""
    row, col = square_indices(x.shape[0])
    return tk.where(row > col, x, 0.0)


def above(x: tk.RegisterTile) -> tk.RegisterTile:
    """The upper triangle, without the diagonal."""
    row, col = square_indices(x.shape[0])
    return tk.where(row < col, x, 0.0)


def tril(x: tk.RegisterTile, fill: float = 0.0) -> tk.RegisterTile:
    """The lower triangle, with the diagonal."""
    row, col = square_indices(x.shape[0])
    return tk.where(row >= col, x, fill)


def triu(x: tk.RegisterTile, fill: float = 0.0) -> tk.RegisterTile:
    """The upper triangle, with the diagonal."""
    row, col = square_indices(x.shape[0])
    return tk.where(row <= col, x, fill)


def split(x: tk.RegisterTile, dtype: DType) -> Split[tk.RegisterTile]:
    high = x.cast(dtype)
    return Split(high, (x - high).cast(dtype))


def split_mma(ker: tk.Block, left: Split[tk.RegisterTile] | Split[tk.SharedTile], right: tk.Tile) -> tk.RegisterTile:
    """(high + low) @ right."""
    return ker.mma(left.low, right, into=ker.mma(left.high, right))
