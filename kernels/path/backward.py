"""The backward pass: its kernels in order, and the tensors between them. It undoes forward's steps, last first."""

from __future__ import annotations

from tinygrad import Tensor, dtypes

import tinytk as tk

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
from .room import Room
from .solve_backward import SolveSaved, path_solve_backward
from .tiles import padded_value_dim
from .tree import Plan


def backward(do: Tensor, saved: Saved, plan: Plan, deterministic: bool) -> Inputs:
    """The gradient of each input."""
    q, _, v, _, _, g = saved.inputs
    room = Room(plan, saved.cu_seqlens, q.shape[2])
    dtype = saved.attended.levels.k.dtype

    # Through the softmax, to v, the local scores, and the queries and keys where they met.
    upstream = _upstream(do, saved, room)
    attended = saved.attended._replace(v=loadable(v, dtype, q))
    far_keys, far_queries = _far_grads(attended, upstream, saved, room, deterministic)
    near = _near_grads(far_keys.v, attended, upstream, saved, room)

    # Down the tree, to each block's leaf and to its w and u.
    products = node_products(saved.solved.wy, room, dtype)
    dq_start, dq_crossed = _carry_down(MeetingGrads(far_queries.q, near.level.q), products, saved, room, keys=False)
    dk_end, dk_crossed = _carry_down(MeetingGrads(far_keys.k, near.level.k), products, saved, room, keys=True)
    tree_grads = _tree_grads(Levels(dq_crossed, dk_crossed), products, saved, room)

    # Through each block's solve, and along the gate.
    grads = _token_grads(Leaves(dq_start, dk_end, near.local), tree_grads, saved, room)
    margins = Margins(far_keys.margins, far_queries.margins, near.margins)
    dg = None if g is None else _gate_grads(g, margins, saved, room)
    return Inputs(grads.q, grads.k, near.v, grads.w, grads.beta, dg)


def _gradient_of(x: Tensor, room: Room) -> tk.Output:
    """No job writes the padding after the last packed sequence."""
    return tk.Output.like(x, zeroed=room.packed)


def _margins(planes: int, saved: Saved, room: Room) -> tk.Output | None:
    g = saved.inputs.g
    return None if g is None else per_head(g, planes, room.real_tokens, zeroed=True)


def _upstream(do: Tensor, saved: Saved, room: Room) -> Upstream[Tensor]:
    o, lse = saved.attention
    do = do.cast(o.dtype)
    (delta,) = path_delta(per_head(o, room.tokens), o, do, room.extent, plan=room.plan)
    return Upstream(loadable(do, saved.attended.levels.k.dtype, saved.inputs.k), lse, delta)


def _far_grads(
    attended: Attended[Tensor], upstream: Upstream[Tensor], saved: Saved, room: Room, deterministic: bool
) -> tuple[FarKeyGrads[Tensor], FarQueryGrads[Tensor]]:
    """In one pass, which adds to dq atomically, or else in a pass for the keys and a pass for the queries."""
    q, k = attended.levels
    dim = k.max_shape[-1]
    planes = room.planes(1)
    dk = per_head(k, planes, room.key_tokens, dim, dtype=k.dtype)
    dv = per_head(k, room.tokens, padded_value_dim(attended.v.max_shape[3]), dtype=k.dtype)
    margins = _margins(planes, saved, room)
    operands = attended, upstream, room.extent

    # A gate needs sums along the rows, which only the queries' own pass has cheaply.
    if not deterministic and margins is None:
        dq_sum = per_head(q, planes, room.real_tokens // 2, dim, zeroed=True)
        (of_keys,) = path_far_keys(FarKeyGrads(dk, dv, dq_sum, None), *operands, plan=room.plan)
        return of_keys, FarQueryGrads(of_keys.q, None)

    (of_keys,) = path_far_keys(FarKeyGrads(dk, dv, None, margins), *operands, plan=room.plan)
    dq = per_head(q, planes, room.query_tokens, dim, dtype=q.dtype)
    (of_queries,) = path_far_queries(FarQueryGrads(dq, margins), *operands, plan=room.plan)
    return of_keys, of_queries


def _near_grads(
    far_dv: Tensor, attended: Attended[Tensor], upstream: Upstream[Tensor], saved: Saved, room: Room
) -> NearGrads[Tensor]:
    q, k = attended.levels
    dim = k.max_shape[-1]
    outputs = NearGrads(
        v=_gradient_of(saved.inputs.v, room),
        local=per_head(q, room.tokens, room.plan.block, dtype=q.dtype),
        level=Levels(
            q=per_head(q, room.query_tokens, dim, dtype=q.dtype),
            k=per_head(k, room.key_tokens, dim, dtype=k.dtype),
        ),
        margins=_margins(NEAR_MARGINS, saved, room),
    )
    (near,) = path_near_backward(outputs, far_dv, saved.local, attended, upstream, room.extent, plan=room.plan)
    return near


def _carry_down(
    met: MeetingGrads[Tensor], products: Tensor, saved: Saved, room: Room, *, keys: bool
) -> tuple[Tensor, Tensor]:
    """The gradients of the queries or the `keys`: at their leaves, and just after each crossing."""
    carried = saved.attended.levels.k if keys else saved.attended.levels.q
    at_leaves = per_head(carried, room.tokens, carried.max_shape[-1], dtype=carried.dtype)
    crossed = tk.Output(carried.shape, carried.dtype)
    return path_carry_backward(at_leaves, crossed, met, products, room.extent, plan=room.plan, keys=keys)


def _tree_grads(crossed_grads: Levels[Tensor], products: Tensor, saved: Saved, room: Room) -> WY[Tensor]:
    """What each block's w and u get through the nodes' products."""
    output = tk.Output(products.shape, products.dtype)
    (product_grads,) = path_products_backward(output, saved.attended.levels, crossed_grads, room.extent, plan=room.plan)

    wy = saved.solved.wy
    # The solve would magnify the rounding of u's gradient.
    outputs = WY(w=tk.Output(wy.w.shape, products.dtype), u=tk.Output(wy.u.shape, dtypes.float32))
    (tree_grads,) = path_descend(outputs, product_grads, products, wy, room.extent, plan=room.plan)
    return tree_grads


def _token_grads(leaf_grads: Leaves[Tensor], tree_grads: WY[Tensor], saved: Saved, room: Room) -> Tokens[Tensor]:
    q, k, _, w, beta, _ = saved.inputs
    outputs = Tokens(_gradient_of(q, room), _gradient_of(k, room), _gradient_of(w, room), _gradient_of(beta, room))
    solve = SolveSaved(q, k, beta, saved.solved)
    (grads,) = path_solve_backward(outputs, leaf_grads, tree_grads, solve, room.extent, plan=room.plan)
    return grads


def _gate_grads(g: Tensor, margins: Margins[Tensor | None], saved: Saved, room: Room) -> Tensor:
    (dg,) = path_gates_backward(_gradient_of(g, room), margins, room.extent, plan=room.plan)
    return dg
