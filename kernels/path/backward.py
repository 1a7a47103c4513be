"""The backward pass: its kernels in order, and the tensors between them."""

from __future__ import annotations

from collections.abc import Mapping

from tinygrad import Tensor

import tinytk as tk

from ..checks import shape_of
from ..repack import loadable
from .attend_backward import NEAR_FLOWS, path_delta, path_far_keys, path_far_queries, path_near_backward
from .carry_backward import path_carry_backward, path_descend, path_products_backward
from .forward import node_products, per_head
from .gates import path_gates_backward
from .solve_backward import path_solve_backward
from .tree import Plan


def gradients(
    grads: Mapping[str, Tensor],
    o: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    w: Tensor,
    beta: Tensor,
    g: Tensor | None,
    cu_seqlens: Tensor | None,
    far_o: Tensor,
    far_lse: Tensor,
    local: Tensor,
    q_levels: Tensor,
    k_levels: Tensor,
    gates: Tensor | None,
    w_kept: Tensor,
    u: Tensor,
    z: Tensor,
    inverse_high: Tensor,
    inverse_low: Tensor,
    *,
    plan: Plan,
    deterministic: bool,
) -> dict[str, Tensor]:
    do, dtype, dim, tokens, far_levels = (
        grads["o"].cast(o.dtype),
        k_levels.dtype,
        shape_of(u)[3],
        plan.tokens,
        max(plan.levels - 1, 1),
    )

    def result(like: Tensor) -> tk.Output:
        return tk.Output.like(like, zeroed=cu_seqlens is not None)

    def flow(planes: int) -> tk.Output | None:
        return None if g is None else per_head(q, planes, tokens, zeroed=True)

    (delta,) = path_delta(per_head(q, tokens), o, do, cu_seqlens, plan=plan)
    attended = q_levels, k_levels, loadable(v, dtype, q), loadable(do, dtype, k), lse, delta, gates, cu_seqlens
    key_outputs = (
        per_head(k, far_levels, plan.key_tokens, dim, dtype=dtype),
        per_head(k, *shape_of(far_o)[2:], dtype=dtype),
    )
    if deterministic or g is not None:  # the gate needs sums along the rows, which only the queries' pass has cheaply
        far_dk, far_dv, *key_flows = path_far_keys(*key_outputs, None, flow(far_levels), *attended, plan=plan)
        far_dq, *query_flows = path_far_queries(
            per_head(q, far_levels, tokens // 2, dim, dtype=dtype), flow(far_levels), *attended, plan=plan
        )
    else:
        far_dk, far_dv, far_dq = path_far_keys(
            *key_outputs, per_head(q, far_levels, tokens // 2, dim, zeroed=True), None, *attended, plan=plan
        )
    dv, local_grad, near_dq, near_dk, *near_flows = path_near_backward(
        result(v),
        per_head(q, tokens, plan.block, dtype=dtype),
        per_head(q, tokens // 2, dim, dtype=dtype),
        per_head(k, plan.key_tokens, dim, dtype=dtype),
        flow(NEAR_FLOWS),
        far_dv,
        local,
        *attended,
        plan=plan,
    )

    products = node_products(w_kept, u, cu_seqlens, plan, dtype)
    (q_start_grad, q_crossed_grads), (k_end_grad, k_crossed_grads) = (
        path_carry_backward(
            per_head(levels, tokens, dim, dtype=dtype),
            per_head(levels, *shape_of(levels)[2:], dtype=dtype),
            far,
            near,
            products,
            cu_seqlens,
            plan=plan,
            keys=keys,
        )
        for levels, far, near, keys in ((q_levels, far_dq, near_dq, False), (k_levels, far_dk, near_dk, True))
    )
    (product_grads,) = path_products_backward(
        per_head(k, *shape_of(products)[2:], dtype=dtype),
        q_levels,
        k_levels,
        q_crossed_grads,
        k_crossed_grads,
        cu_seqlens,
        plan=plan,
    )
    crossings = path_descend(
        per_head(k, tokens, dim),
        per_head(k, tokens, dim, dtype=dtype),
        product_grads,
        products,
        w_kept,
        u,
        cu_seqlens,
        plan=plan,
    )

    dq, dk, dw, dbeta = path_solve_backward(
        result(q),
        result(k),
        result(w),
        result(beta),
        q_start_grad,
        k_end_grad,
        local_grad,
        *crossings,
        q,
        k,
        beta,
        w_kept,
        u,
        z,
        inverse_high,
        inverse_low,
        cu_seqlens,
        plan=plan,
    )
    found = {"q": dq, "k": dk, "v": dv, "w": dw, "beta": dbeta}
    if g is not None:
        (found["g"],) = path_gates_backward(result(g), cu_seqlens, *key_flows, *query_flows, *near_flows, plan=plan)
    return found
