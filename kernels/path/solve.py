"""Inside a block: its reflections collapse into one triangular system, whose solution is their WY representation."""

from __future__ import annotations

import tinytk as tk

from ..matrices import below, invert, split, split_mma, tril
from .groups import Leaves, Solved, Tokens
from .tiles import solve_launches
from .tree import Extent, Plan, group_size, places, query_heads, tree_kernel


@tree_kernel()
def path_solve(
    ker: tk.Block,
    leaves: Leaves[tk.Global],
    solved: Solved[tk.Global],
    tokens: Tokens[tk.Global],
    extent: Extent[tk.Global],
    *,
    plan: Plan,
) -> None:
    """T = (I + below(beta * w w^T))^-1      z = T (beta * below(w k^T))      u = T (beta * w)

    With along = tril(q w^T):   k_end = k - z^T w      q_start = q - along u      local = q k^T - along z

    A job is one block of one key head. It solves once, then takes the group's query heads in turn.
    """
    dims = tk.Span(0, solved.wy.u.shape[-1])
    dtype = solved.wy.u.dtype
    launch = ker.choose(*solve_launches(ker.target, plan.block, dims.size))
    ker.launch(launch.warps, occupancy=launch.occupancy)

    for place, key_head in places(ker, plan, extent, tokens.k):
        here = place.at(key_head)
        given_w = ker.load(place.of(tokens.w, key_head)[place.rows, dims], wide=True)
        given_k = ker.load(place.of(tokens.k, key_head)[place.rows, dims], wide=True)
        beta = ker.load(place.of(tokens.beta, key_head)[place.rows]) * 1.0
        rounded_w = given_w.cast(dtype)
        solved.wy.w[here] = rounded_w
        if tokens.w.dtype != dtype:  # keeps beta |w|^2, or a reflection repeated many times would stretch a vector
            beta *= _squared_length_ratio(given_w, rounded_w)
        w = ker.share(rounded_w)
        k = ker.share(given_k.cast(dtype))

        inverse = invert(ker, below(ker.mma(w, w.T) * -beta), dtype)
        solved.inverse.high[here], solved.inverse.low[here] = split(inverse, dtype)
        inverse_beta = split(inverse * beta.T, dtype)
        overlaps = ker.share(below(ker.mma(w, k.T)).cast(dtype))
        z = _store_and_share(ker, solved.z[here], split_mma(ker, inverse_beta, overlaps))
        leaves.k_end[here] = -ker.mma(z.T, w) + k
        u = _store_and_share(ker, solved.wy.u[here], split_mma(ker, inverse_beta, w))

        for head in query_heads(ker, key_head, group_size(tokens.q, tokens.k)):
            q = ker.load(place.of(tokens.q, head)[place.rows, dims]).cast(dtype)
            minus_along = tril(-ker.mma(q, w.T)).cast(dtype)
            leaves.local[place.at(head)] = ker.mma(minus_along, z, into=ker.mma(q, k.T))
            leaves.q_start[place.at(head)] = ker.mma(minus_along, u) + q


def _squared_length_ratio(exact: tk.RegisterTile, rounded: tk.RegisterTile) -> tk.RegisterTile:
    """|exact|^2 / |rounded|^2 for each row, or 1 for a row of zeros."""
    square = (rounded * rounded).sum(1)
    return tk.where(square > 0, (exact * exact).sum(1) / square, 1.0)


def _store_and_share(ker: tk.Block, window: tk.Global, x: tk.RegisterTile) -> tk.SharedTile:
    rounded = x.cast(window.dtype)
    window.store(rounded)
    return ker.share(rounded)
