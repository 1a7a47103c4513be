"""The gradient of solve.py: from the gradients of a block's carried queries and keys, its logits and its product, to q, k, w and beta."""
from __future__ import annotations

from typing import Any

import tinytk as tk

from .solve import square_indices
from .tiles import solve_backward_launches
from .tree import Plan, places

U_GRAD, W_GRAD = range(2)  # the planes of `crossing_grads`


def _magnitude(ker: tk.Block, window: tk.Global) -> tk.RegisterTile:
    tile = ker.load(window, wide=True)
    largest: tk.RegisterTile = tk.maximum(tile, -tile).max(1).max(0)
    return largest


@tk.kernel
def path_solve_backward(ker: tk.Block, dq: tk.Global, dk: tk.Global, dw: tk.Global, dbeta: tk.Global, q_start_grad: tk.Global,
                        k_end_grad: tk.Global, local_grad: tk.Global, crossing_grads: tk.Global, q: tk.Global, k: tk.Global,
                        beta: tk.Global, w: tk.Global, u: tk.Global, z: tk.Global, inverses: tk.Global, cu_seqlens: tk.Global | None, *,
                        plan: Plan) -> None:
    """`local_grad` is keys by queries. The incoming gradients lack the softmax's scale, which is applied here.

    These sums cancel, so they want float16's precision. Each block's gradients are divided by their largest, to fit its range.
    """
    (batches, key_heads, _, dim), dtype = u.shape, u.dtype
    launch = ker.choose(*solve_backward_launches(ker.target, plan.block, dim))
    ker.launch(launch.warps, occupancy=launch.occupancy)
    group, dims, (row, col) = q.shape[1] // key_heads, tk.Span(0, dim), square_indices(plan.block)

    for place, key_head in places(ker, plan, cu_seqlens, batches, key_heads):
        def shared(window: tk.Global, gain: Any = None) -> tk.SharedTile:
            tile = ker.load(window, wide=True)
            return ker.share((tile if gain is None else tile * gain).cast(dtype))

        here, crossing = (place.batch, key_head, place.slot), crossing_grads[place.batch, key_head, :, place.slot]
        size = tk.maximum(tk.maximum(_magnitude(ker, k_end_grad[here]), _magnitude(ker, crossing[U_GRAD])), 1e-30)
        for member in ker.range(group):
            for tensor in (q_start_grad, local_grad):
                size.assign(tk.maximum(size, _magnitude(ker, tensor[place.batch, key_head * group + member, place.slot])))
        gain, restore = 1 / size, size * plan.scale
        strength = ker.load(place.of(beta, key_head)[place.rows])
        keys = shared(place.of(k, key_head)[place.rows, dims])

        with ker.fetch(w[here], u[here], z[here]) as (normals, u_tile, z_tile):
            end_grads = shared(k_end_grad[here], gain)
            z_grads, w_grads = -ker.mma(normals, end_grads.T), -ker.mma(z_tile, end_grads)
            w_grads += ker.load(crossing[W_GRAD]) * gain
            u_grads, key_grads = ker.load(crossing[U_GRAD]) * gain, ker.load(end_grads) * 1.0

            for member in ker.range(group):
                head = key_head * group + member
                queries = shared(place.of(q, head)[place.rows, dims])
                start_grads, logit_grads = (shared(tensor[place.batch, head, place.slot], gain) for tensor in (q_start_grad, local_grad))
                along = tk.where(col >= row, -ker.mma(normals, queries.T), 0.0).cast(dtype)  # this and its gradient are w by queries
                ker.mma(along, logit_grads.T, into=z_grads)
                ker.mma(along, start_grads, into=u_grads)
                ker.mma(logit_grads, queries, into=key_grads)
                along_grads = ker.mma(u_tile, start_grads.T, into=ker.mma(z_tile, logit_grads))
                along_tile = ker.share(tk.where(col >= row, -along_grads, 0.0).cast(dtype))
                ker.mma(along_tile, queries, into=w_grads)
                query_grads = ker.mma(along_tile.T, normals, into=ker.mma(logit_grads.T, keys))
                place.of(dq, head)[place.rows, dims] = (query_grads + start_grads) * restore

            # Through the solve: these become the gradients of its right-hand sides, beta * w and beta * below(w @ k.T).
            with ker.fetch(*(inverses[place.batch, key_head, part, place.slot] for part in range(2))) as (high, low):
                z_right, u_right = ker.share(tk.where(row > col, z_grads, 0.0).cast(dtype)), ker.share(u_grads.cast(dtype))
                z_side, u_side = (ker.mma(low.T, right, into=ker.mma(high.T, right)) for right in (z_right, u_right))
                z_side = tk.where(row > col, z_side, 0.0)
                w_grads += u_side * strength
            lower_grads = ker.mma(u_side.cast(dtype), u_tile.T, into=ker.mma(z_side.cast(dtype), z_tile.T))
            lower_grads = tk.where(row > col, -lower_grads, 0.0)
            strength_grads = (u_side * normals).sum(1)
            strength_grads += (z_side * ker.mma(normals, keys.T) + lower_grads * ker.mma(normals, normals.T)).sum(1)
            place.of(dbeta, key_head)[place.rows] = strength_grads * restore

            overlap_grads, gram_grads = (ker.share((x * strength).cast(dtype)) for x in (z_side, lower_grads))
            ker.mma(overlap_grads.T, normals, into=key_grads)
            for left, right in ((overlap_grads, keys), (gram_grads, normals), (gram_grads.T, normals)):
                ker.mma(left, right, into=w_grads)
        place.of(dk, key_head)[place.rows, dims] = key_grads * restore
        place.of(dw, key_head)[place.rows, dims] = w_grads * restore
