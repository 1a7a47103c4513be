"""The small matrix algebra that PaTH, the delta rule and linear attention are written in."""

from __future__ import annotations

from typing import Generic, NamedTuple, TypeVar

from tinygrad.dtype import DType

import tinytk as tk

T = TypeVar("T")


class Split(NamedTuple, Generic[T]):
    """Two 16-bit parts, whose sum has twice their precision."""

    high: T
    low: T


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


def sums_before(terms: tk.RegisterTile, axis: int) -> tk.RegisterTile:
    """A cumulative sum that leaves each element out of its own."""
    (sums,), _ = tk.scan(lambda a, b: (a[0] + b[0],), [terms], identity=[0], axis=axis, exclusive=True)
    return sums


def split(x: tk.RegisterTile, dtype: DType) -> Split[tk.RegisterTile]:
    high = x.cast(dtype)
    return Split(high, (x - high).cast(dtype))


def split_mma(ker: tk.Block, left: Split[tk.RegisterTile] | Split[tk.SharedTile], right: tk.Tile) -> tk.RegisterTile:
    """(high + low) @ right."""
    return ker.mma(left.low, right, into=ker.mma(left.high, right))


def invert(ker: tk.Block, lower: tk.RegisterTile, dtype: DType) -> tk.RegisterTile:
    """X = (I - L)^-1 in float32, for a strictly lower triangle L.

    It starts from the 2 x 2 diagonal blocks, and each round doubles them: X += corners(X L) X, where a corner is the
    lower left quarter of a doubled block. Repeated w makes these sums cancel, so one Newton step then removes the
    rounding: X += below(X L - X) X.
    """
    rounds = lower.shape[0].bit_length() - 2
    row, col = square_indices(lower.shape[0])
    parts = split(lower, dtype)
    high = ker.share(parts.high)
    low = ker.share(parts.low)

    inverse: tk.RegisterTile = tk.where(row == col, 1.0, tk.where(row // 2 == col // 2, lower, 0.0))
    for turn in ker.range(rounds):
        width = ker.let(2 << turn)
        left = inverse.cast(dtype)
        right = ker.share(left)
        in_corner = ((row ^ col) >= width) & ((row ^ col) < 2 * width)
        corners = tk.where(in_corner, ker.mma(left, high), 0.0)
        ker.mma(corners.cast(dtype), right, into=inverse)

    rounded = inverse.cast(dtype)
    shared = ker.share(rounded)
    inverse.assign(rounded)
    residual = below(ker.mma(rounded, low, into=ker.mma(rounded, high)) - inverse)
    return ker.mma(residual.cast(dtype), shared, into=inverse)
