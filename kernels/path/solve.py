"""One block's reflections, solved as a triangular system.

With T = (I + below(beta * w @ w.T))^-1, u = T @ (beta * w) and z = T @ (beta * below(w @ k.T)):
a query reaches the block's start as q - tril(q @ w.T) @ u, a key reaches its end as k - z.T @ w,
and the logits inside the block are q @ k.T - tril(q @ w.T) @ z.
"""

from __future__ import annotations

from typing import Any

from tinygrad.dtype import DType

import tinytk as tk

from .tiles import solve_launches
from .tree import Plan, places, power_of_two


def square_indices(size: int) -> tuple[Any, Any]:
    indices = tk.Span(0, size).indices
    return indices, indices.T


def identity(ker: tk.Block, size: int) -> tk.RegisterTile:
    row, col = square_indices(size)
    return ker.load(tk.where(row == col, 1.0, 0.0))


def split(x: tk.RegisterTile, dtype: DType) -> tuple[tk.RegisterTile, tk.RegisterTile]:
    """Two 16-bit tiles whose sum is x to twice their precision."""
    high = x.cast(dtype)
    return high, (x - high).cast(dtype)


def _invert(ker: tk.Block, lower: tk.RegisterTile, dtype: DType) -> tk.RegisterTile:
    """(I - lower)^-1, for a strictly lower triangle, in float32.

    Each round doubles the diagonal blocks that are inverted. Repeated w makes these sums cancel, so a Newton step then removes the rounding.
    """
    rounds = lower.shape[0].bit_length() - 2
    (row, col), (high, low) = square_indices(lower.shape[0]), (ker.share(part) for part in split(lower, dtype))
    inverse: tk.RegisterTile = tk.where(row == col, 1.0, tk.where(row // 2 == col // 2, lower, 0.0))
    for turn in ker.range(rounds):
        width, rounded = ker.let(2 * power_of_two(turn, rounds)), inverse.cast(dtype)
        right = ker.share(rounded)
        corners = tk.where(((row ^ col) >= width) & ((row ^ col) < 2 * width), ker.mma(rounded, high), 0.0)
        ker.mma(corners.cast(dtype), right, into=inverse)

    rounded = inverse.cast(dtype)
    right = ker.share(rounded)
    inverse.assign(rounded)
    residual = tk.where(row > col, ker.mma(rounded, low, into=ker.mma(rounded, high)) - inverse, 0.0)
    return ker.mma(residual.cast(dtype), right, into=inverse)


@tk.kernel(independent=2, whole=["cu_seqlens"])
def path_solve(
    ker: tk.Block,
    q_start: tk.Global,
    k_end: tk.Global,
    local: tk.Global,
    w_kept: tk.Global,
    u: tk.Global,
    z: tk.Global,
    inverse_high: tk.Global,
    inverse_low: tk.Global,
    q: tk.Global,
    k: tk.Global,
    w: tk.Global,
    beta: tk.Global,
    cu_seqlens: tk.Global | None,
    *,
    plan: Plan,
) -> None:
    """`local` gets the logits inside each block, and `w_kept` the rounded w. The inverse is T, as a high and a low part."""
    dim, dtype = u.shape[-1], u.dtype
    launch = ker.choose(*solve_launches(ker.target, plan.block, dim))
    ker.launch(launch.warps, occupancy=launch.occupancy)
    group, dims, (row, col) = q.shape[1] // u.shape[1], tk.Span(0, dim), square_indices(plan.block)

    for place, key_head in places(ker, plan, cu_seqlens, u):

        def read(tensor: tk.Global, head: Any) -> tk.RegisterTile:
            return ker.load(place.of(tensor, head)[place.rows, dims], wide=True)

        here, exact, given_keys = (place.batch, key_head, place.slot), read(w, key_head), read(k, key_head)
        strength = ker.load(place.of(beta, key_head)[place.rows]) * 1.0
        w_kept[here] = rounded = exact.cast(dtype)
        if w.dtype != dtype:  # keeps beta * |w|^2, or a reflection repeated many times would change a vector's length
            length = (rounded * rounded).sum(1)
            strength *= tk.where(length > 0, (exact * exact).sum(1) / length, 1.0)
        normals, keys = ker.share(rounded), ker.share(given_keys.cast(dtype))

        inverse = _invert(ker, tk.where(row > col, ker.mma(normals, normals.T) * -strength, 0.0), dtype)
        inverse_high[here], inverse_low[here] = split(inverse, dtype)
        high, low = split(inverse * strength.T, dtype)
        overlaps = ker.share(tk.where(row > col, ker.mma(normals, keys.T), 0.0).cast(dtype))
        z[here] = z_found = ker.mma(low, overlaps, into=ker.mma(high, overlaps)).cast(dtype)
        z_tile = ker.share(z_found)
        k_end[here] = -ker.mma(z_tile.T, normals) + keys
        u[here] = u_found = ker.mma(low, normals, into=ker.mma(high, normals)).cast(dtype)
        u_tile = ker.share(u_found)

        for member in ker.range(group):
            head = key_head * group + member
            queries = ker.load(place.of(q, head)[place.rows, dims]).cast(dtype)
            along = tk.where(row >= col, -ker.mma(queries, normals.T), 0.0).cast(dtype)
            local[place.batch, head, place.slot] = ker.mma(along, z_tile, into=ker.mma(queries, keys.T))
            q_start[place.batch, head, place.slot] = ker.mma(along, u_tile) + queries
