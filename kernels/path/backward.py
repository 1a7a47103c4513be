"""The backward pass: its kernels in order, and the tensors between them. It undoes forward's steps, last first."""

from __future__ import annotations

from tinygrad import Tensor, dtypes

import tinytk as tk

from ..checks import shape_of
from ..repack import loadable
from .attend_backward import (
    NEAR_MARGINS,
    FarKeyGrads,
    FarQueryGrads,
    NearGrads,
    path_delta,
    path_far_keys,
    path_far_queries,
    path_near_backward,
)
from .carry_backward import MeetingGrads, path_carry_backward, path_descend, path_products_backward
from .forward import Saved, node_products
from .gates import Margins, path_gates_backward
from .groups import WY, Attended, Inputs, Leaves, Levels, Tokens, Upstream, per_head
from .solve_backward import SolveSaved, path_solve_backward
from .tiles import padded_value_dim
from .tree import Plan


def backward(do: Tensor, saved: Saved, plan: Plan, deterministic: bool) -> Inputs:
    """The gradient of each input."""
    q, _, v, _, _, g = saved.inputs
    dtype = saved.attended.levels.k.dtype

    # Through the softmax, to v, the local scores, and the queries and keys where they met.
    upstream = _upstream(do, saved, plan)
    attended = saved.attended._replace(v=loadable(v, dtype, q))
    far_keys, far_queries = _far_grads(attended, upstream, saved, plan, deterministic)
    near = _near_grads(far_keys.v, attended, upstream, saved, plan)

    # Down the tree, to each block's leaf and to its w and u.
    products = node_products(saved.solved.wy, saved.cu_seqlens, plan, dtype)
    dq_start, dq_crossed = _carry_down(MeetingGrads(far_queries.q, near.level.q), products, saved, plan, keys=False)
    dk_end, dk_crossed = _carry_down(MeetingGrads(far_keys.k, near.level.k), products, saved, plan, keys=True)
    tree_grads = _tree_grads(Levels(dq_crossed, dk_crossed), products, saved, plan)

    # Through each block's solve, and along the gate.
    grads = _token_grads(Leaves(dq_start, dk_end, near.local), tree_grads, saved, plan)
    margins = Margins(far_keys.margins, far_queries.margins, near.margins)
    dg = None if g is None else _gate_grads(g, margins, saved, plan)
    return Inputs(grads.q, grads.k, near.v, grads.w, grads.beta, dg)


def _gradient_of(x: Tensor, plan: Plan) -> tk.Output:
    """No job writes the padding after the last packed sequence."""
    return tk.Output.like(x, zeroed=plan.packed)


def _margins(planes: int, saved: Saved, plan: Plan) -> tk.Output | None:
    g = saved.inputs.g
    return None if g is None else per_head(g, planes, plan.tokens, zeroed=True)


def _upstream(do: Tensor, saved: Saved, plan: Plan) -> Upstream[Tensor]:
    o, lse = saved.attention
    do = do.cast(o.dtype)
    (delta,) = path_delta(per_head(o, plan.tokens), o, do, saved.cu_seqlens, plan=plan)
    return Upstream(loadable(do, saved.attended.levels.k.dtype, saved.inputs.k), lse, delta)


def _far_grads(
    attended: Attended[Tensor], upstream: Upstream[Tensor], saved: Saved, plan: Plan, deterministic: bool
) -> tuple[FarKeyGrads[Tensor], FarQueryGrads[Tensor]]:
    """In one pass, which adds to dq atomically, or else in a pass for the keys and a pass for the queries."""
    q, k = attended.levels
    dim = shape_of(k)[-1]
    planes = max(plan.levels - 1, 1)
    dk = per_head(k, planes, plan.key_tokens, dim, dtype=k.dtype)
    dv = per_head(k, plan.tokens, padded_value_dim(shape_of(attended.v)[3]), dtype=k.dtype)
    margins = _margins(planes, saved, plan)
    operands = attended, upstream, saved.cu_seqlens

    # A gate needs sums along the rows, which only the queries' own pass has cheaply.
    if not deterministic and margins is None:
        dq_sum = per_head(q, planes, plan.query_tokens, dim, zeroed=True)
        (of_keys,) = path_far_keys(FarKeyGrads(dk, dv, dq_sum, None), *operands, plan=plan)
        return of_keys, FarQueryGrads(of_keys.q, None)

    (of_keys,) = path_far_keys(FarKeyGrads(dk, dv, None, margins), *operands, plan=plan)
    dq = per_head(q, planes, plan.query_tokens, dim, dtype=q.dtype)
    (of_queries,) = path_far_queries(FarQueryGrads(dq, margins), *operands, plan=plan)
    return of_keys, of_queries


def _near_grads(
    far_dv: Tensor, attended: Attended[Tensor], upstream: Upstream[Tensor], saved: Saved, plan: Plan
) -> NearGrads[Tensor]:
    q, k = attended.levels
    dim = shape_of(k)[-1]
    outputs = NearGrads(
        v=_gradient_of(saved.inputs.v, plan),
        local=per_head(q, plan.tokens, plan.block, dtype=q.dtype),
        level=Levels(
            q=per_head(q, plan.query_tokens, dim, dtype=q.dtype),
            k=per_head(k, plan.key_tokens, dim, dtype=k.dtype),
        ),
        margins=_margins(NEAR_MARGINS, saved, plan),
    )
    (near,) = path_near_backward(outputs, far_dv, saved.local, attended, upstream, saved.cu_seqlens, plan=plan)
    return near


def _carry_down(
    met: MeetingGrads[Tensor], products: Tensor, saved: Saved, plan: Plan, *, keys: bool
) -> tuple[Tensor, Tensor]:
    """The gradients of the queries or the `keys`: at their leaves, and just after each crossing."""
    carried = saved.attended.levels.k if keys else saved.attended.levels.q
    at_leaves = per_head(carried, plan.tokens, shape_of(carried)[-1], dtype=carried.dtype)
    crossed = tk.Output(carried.shape, carried.dtype)
    return path_carry_backward(at_leaves, crossed, met, products, saved.cu_seqlens, plan=plan, keys=keys)


def _tree_grads(crossed_grads: Levels[Tensor], products: Tensor, saved: Saved, plan: Plan) -> WY[Tensor]:
    """What each block's w and u get through the nodes' products."""
    output = tk.Output(products.shape, products.dtype)
    (product_grads,) = path_products_backward(output, saved.attended.levels, crossed_grads, saved.cu_seqlens, plan=plan)

    wy = saved.solved.wy
    # The solve would magnify the rounding of u's gradient.
    outputs = WY(w=tk.Output(wy.w.shape, products.dtype), u=tk.Output(wy.u.shape, dtypes.float32))
    (tree_grads,) = path_descend(outputs, product_grads, products, wy, saved.cu_seqlens, plan=plan)
    return tree_grads


def _token_grads(leaf_grads: Leaves[Tensor], tree_grads: WY[Tensor], saved: Saved, plan: Plan) -> Tokens[Tensor]:
    q, k, _, w, beta, _ = saved.inputs
    outputs = Tokens(_gradient_of(q, plan), _gradient_of(k, plan), _gradient_of(w, plan), _gradient_of(beta, plan))
    solve = SolveSaved(q, k, beta, saved.solved)
    (grads,) = path_solve_backward(outputs, leaf_grads, tree_grads, solve, saved.cu_seqlens, plan=plan)
    return grads


def _gate_grads(g: Tensor, margins: Margins[Tensor | None], saved: Saved, plan: Plan) -> Tensor:
    (dg,) = path_gates_backward(_gradient_of(g, plan), margins, saved.cu_seqlens, plan=plan)
    return dg
