"""The forward pass: its kernels in order, and the tensors between them."""

from __future__ import annotations

from typing import NamedTuple

from tinygrad import Tensor, dtypes
from tinygrad.dtype import DType

import tinytk as tk

from ..checks import gradient_dtype, shape_of
from ..repack import loadable
from .attend import path_far, path_near
from .carry import path_cache, path_carry, path_products
from .gates import path_gates
from .groups import WY, Attended, Attention, Inputs, Leaves, Levels, Solved, Split, Tokens, per_head
from .solve import path_solve
from .tiles import block_size, padded_dim, padded_value_dim, reflection_dtype
from .tree import Plan


class Results(NamedTuple):
    o: Tensor
    key_cache: Tensor | None


class Saved(NamedTuple):
    """What backward needs."""

    inputs: Inputs
    cu_seqlens: Tensor | None
    solved: Solved[Tensor]
    local: Tensor
    attended: Attended[Tensor]
    attention: Attention[Tensor]


def plan_for(inputs: Inputs, cu_seqlens: Tensor | None, scale: float) -> Plan:
    _, _, length, dim = shape_of(inputs.q)
    widest = max(padded_dim(dim), padded_value_dim(shape_of(inputs.v)[3]))
    sequences = None if cu_seqlens is None else shape_of(cu_seqlens)[0] - 1
    return Plan(block_size(tk.target_for(inputs.q.device), widest), length, sequences, scale)


def forward(inputs: Inputs, cu_seqlens: Tensor | None, plan: Plan, use_cache: bool) -> tuple[Results, Saved]:
    q, k, v, w, beta, g = inputs
    dtype = gradient_dtype(tk.target_for(q.device), q.dtype, k.dtype, v.dtype)

    leaves, solved = _solve_blocks(Tokens(q, k, w, beta), cu_seqlens, plan)
    levels = _carry_up(leaves, solved.wy, cu_seqlens, plan, dtype)
    gates = None if g is None else _sum_gates(g, cu_seqlens, plan)
    attended = Attended(levels, v, gates)
    attention = _attend(q, leaves.local, attended, cu_seqlens, plan)

    key_cache = _carry_to_end(k, leaves.k_end, solved.wy, cu_seqlens, plan) if use_cache else None
    return Results(attention.o, key_cache), Saved(inputs, cu_seqlens, solved, leaves.local, attended, attention)


def _solve_blocks(
    tokens: Tokens[Tensor], cu_seqlens: Tensor | None, plan: Plan
) -> tuple[Leaves[Tensor], Solved[Tensor]]:
    dim = padded_dim(shape_of(tokens.q)[3])
    dtype = reflection_dtype(tk.target_for(tokens.q.device))
    vectors = per_head(tokens.k, plan.tokens, dim, dtype=dtype)
    squares = per_head(tokens.k, plan.tokens, plan.block, dtype=dtype)
    leaves = Leaves(
        q_start=per_head(tokens.q, plan.tokens, dim, dtype=dtype),
        k_end=vectors,
        local=per_head(tokens.q, plan.tokens, plan.block, dtype=dtype),
    )
    solved = Solved(WY(w=vectors, u=vectors), z=squares, inverse=Split(squares, squares))
    return path_solve(leaves, solved, tokens, cu_seqlens, plan=plan)


def node_products(wy: WY[Tensor], cu_seqlens: Tensor | None, plan: Plan, dtype: DType) -> Tensor:
    dim = shape_of(wy.u)[3]
    (products,) = path_products(per_head(wy.u, 2 * plan.slots, dim, dim, dtype=dtype), wy, cu_seqlens, plan=plan)
    return products


def _carry_up(
    leaves: Leaves[Tensor], wy: WY[Tensor], cu_seqlens: Tensor | None, plan: Plan, dtype: DType
) -> Levels[Tensor]:
    dim = shape_of(wy.u)[3]
    products = node_products(wy, cu_seqlens, plan, wy.u.dtype)
    outputs = Levels(
        q=per_head(leaves.q_start, plan.levels, plan.query_tokens, dim, dtype=dtype),
        k=per_head(leaves.k_end, plan.levels, plan.key_tokens, dim, dtype=dtype),
    )
    (levels,) = path_carry(outputs, leaves.q_start, leaves.k_end, products, cu_seqlens, plan=plan)
    return levels


def _sum_gates(g: Tensor, cu_seqlens: Tensor | None, plan: Plan) -> Tensor:
    (gates,) = path_gates(per_head(g, plan.levels + 1, plan.tokens), g, cu_seqlens, plan=plan)
    return gates


def _attend(
    q: Tensor, local: Tensor, attended: Attended[Tensor], cu_seqlens: Tensor | None, plan: Plan
) -> Attention[Tensor]:
    dtype = attended.levels.k.dtype
    value_dim = shape_of(attended.v)[3]
    lse = per_head(q, plan.tokens)

    far_o = per_head(q, plan.tokens, padded_value_dim(value_dim), dtype=dtype)
    repacked = attended._replace(v=loadable(attended.v, dtype, q))
    (far,) = path_far(Attention(far_o, lse), repacked, cu_seqlens, plan=plan)

    o = tk.Output.like(q, shape=(*q.shape[:3], value_dim), zeroed=plan.packed)
    (attention,) = path_near(Attention(o, lse), far, local, attended, cu_seqlens, plan=plan)
    return attention


def _carry_to_end(k: Tensor, k_end: Tensor, wy: WY[Tensor], cu_seqlens: Tensor | None, plan: Plan) -> Tensor:
    output = tk.Output.like(k, dtype=dtypes.float32, zeroed=plan.packed)
    (key_cache,) = path_cache(output, k_end, wy, cu_seqlens, plan=plan)
    return key_cache
