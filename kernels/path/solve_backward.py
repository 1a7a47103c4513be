"""The gradient of solve.py: from the gradients of a block's carried queries and keys, its logits and its product, to q, k, w and beta."""

from __future__ import annotations

import functools
from typing import Any

import tinytk as tk

from .solve import square_indices
from .tiles import solve_backward_launches
from .tree import Plan, places


def _largest(*tiles: tk.RegisterTile) -> Any:
    """The largest magnitude in tiles of one shape."""
    return functools.reduce(tk.maximum, (tk.maximum(tile, -tile) for tile in tiles)).max(1).max(0)


@tk.kernel(independent=2, whole=["cu_seqlens"])
def path_solve_backward(
    ker: tk.Block,
    dq: tk.Global,
    dk: tk.Global,
    dw: tk.Global,
    dbeta: tk.Global,
    q_start_grad: tk.Global,
    k_end_grad: tk.Global,
    local_grad: tk.Global,
    u_crossing: tk.Global,
    w_crossing: tk.Global,
    q: tk.Global,
    k: tk.Global,
    beta: tk.Global,
    w: tk.Global,
    u: tk.Global,
    z: tk.Global,
    inverse_high: tk.Global,
    inverse_low: tk.Global,
    cu_seqlens: tk.Global | None,
    *,
    plan: Plan,
) -> None:
    """`local_grad` is keys by queries. The incoming gradients lack the softmax's scale, which is applied here.

    These sums cancel, so they want float16's precision. Each block's gradients are divided by their largest, to fit its range.
    """
    dim, dtype = u.shape[-1], u.dtype
    launch = ker.choose(*solve_backward_launches(ker.target, plan.block, dim))
    ker.launch(launch.warps, occupancy=launch.occupancy)
    group, dims, (row, col) = q.shape[1] // u.shape[1], tk.Span(0, dim), square_indices(plan.block)
    postpones = (
        group == 1 and ker.target.overlaps_products
    )  # two sums until after the solve, which trades registers for shared memory

    for place, key_head in places(ker, plan, cu_seqlens, u):

        def load_member(member: Any) -> list[tk.RegisterTile]:
            head = key_head * group + member
            windows = (
                place.of(q, head)[place.rows, dims],
                *(x[place.batch, head, place.slot] for x in (q_start_grad, local_grad)),
            )
            return [ker.load(window, wide=True) for window in windows]

        # All loads start before the first barrier, so that their latencies overlap.
        here, first = (place.batch, key_head, place.slot), load_member(0)
        given_keys, given_end_grads = (
            ker.load(x, wide=True) for x in (place.of(k, key_head)[place.rows, dims], k_end_grad[here])
        )
        strength, crossing_size = ker.load(place.of(beta, key_head)[place.rows]), ker.load(u_crossing[here], wide=True)
        size = tk.maximum(tk.maximum(_largest(given_end_grads, crossing_size, first[1]), _largest(first[2])), 1e-30)
        for member in ker.range(group - 1):
            size.assign(functools.reduce(tk.maximum, map(_largest, load_member(member + 1)[1:]), size))
        gain, restore = 1 / size, size * plan.scale
        keys, end_grads = ker.share(given_keys.cast(dtype)), ker.share((given_end_grads * gain).cast(dtype))

        with ker.fetch(w[here], u[here], z[here]) as (normals, u_tile, z_tile):

            def add_from_queries() -> None:
                ker.mma(logit_grads, queries, into=key_grads)
                ker.mma(along_tile, queries, into=w_grads)

            z_grads, (u_grads, w_grads, key_grads) = (
                ker.zeros(plan.block, plan.block),
                (ker.zeros(plan.block, dim) for _ in range(3)),
            )
            for member in ker.range(group) if group > 1 else [0]:
                given_queries, *given_grads = load_member(member) if group > 1 else first
                queries = ker.share(given_queries.cast(dtype))
                start_grads, logit_grads = (ker.share((x * gain).cast(dtype)) for x in given_grads)
                along_grads = ker.mma(
                    u_tile, start_grads.T, into=ker.mma(z_tile, logit_grads)
                )  # w by queries, like `along`
                along_tile = ker.share(tk.where(col >= row, -along_grads, 0.0).cast(dtype))
                query_grads = ker.mma(along_tile.T, normals, into=ker.mma(logit_grads.T, keys))
                place.of(dq, key_head * group + member)[place.rows, dims] = (query_grads + start_grads) * restore
                along = tk.where(col >= row, ker.mma(normals, queries.T), 0.0).cast(dtype)
                ker.mma(along, logit_grads.T, into=z_grads)  # this and u's are negated until the solve
                ker.mma(along, start_grads, into=u_grads)
                if not postpones:
                    add_from_queries()
            z_right = ker.share(tk.where(row > col, -ker.mma(normals, end_grads.T, into=z_grads), 0.0).cast(dtype))
            u_right = ker.share((ker.load(u_crossing[here]) * gain - u_grads).cast(dtype))

            # Through the solve, to the gradients of its right-hand sides, beta * below(w @ k.T) and beta * w, and of its triangle.
            with ker.fetch(inverse_high[here], inverse_low[here]) as (high, low):
                z_side = tk.where(row > col, ker.mma(low.T, z_right, into=ker.mma(high.T, z_right)), 0.0)
                strength_grads = (z_side * ker.mma(normals, keys.T)).sum(1)
                overlap_grads = ker.share((z_side * strength).cast(dtype))
                lower_grads = ker.mma(z_side.cast(dtype), z_tile.T)
                u_side = ker.mma(low.T, u_right, into=ker.mma(high.T, u_right))
                strength_grads += (u_side * normals).sum(1)
            w_grads += u_side * strength
            lower_grads = tk.where(row > col, -ker.mma(u_side.cast(dtype), u_tile.T, into=lower_grads), 0.0)
            strength_grads += (lower_grads * ker.mma(normals, normals.T)).sum(1)
            place.of(dbeta, key_head)[place.rows] = strength_grads * restore

            gram_grads, crossing_part = ker.share((lower_grads * strength).cast(dtype)), ker.load(w_crossing[here])
            w_grads -= ker.mma(z_tile, end_grads)
            key_grads += end_grads
            if postpones:
                add_from_queries()
            ker.mma(overlap_grads.T, normals, into=key_grads)
            for left, right in ((overlap_grads, keys), (gram_grads, normals), (gram_grads.T, normals)):
                ker.mma(left, right, into=w_grads)
        place.of(dk, key_head)[place.rows, dims] = key_grads * restore
        place.of(dw, key_head)[place.rows, dims] = w_grads * restore + crossing_part * plan.scale
