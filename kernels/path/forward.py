"""The forward pass: its kernels in order, and the tensors between them."""

from __future__ import annotations

from typing import NamedTuple

from tinygrad import Tensor, dtypes
from tinygrad.dtype import DType

import tinytk as tk

from ..checks import gradient_dtype
from ..matrices import Split
from ..repack import loadable
from .attend import path_far, path_near
from .carry import path_cache, path_carry, path_products
from .gates import path_gates
from .groups import WY, Attended, Attention, Inputs, Leaves, Levels, Solved, Tokens, per_head
from .room import Room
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


def plan_for(q: Tensor, v: Tensor, scale: float) -> Plan:
    widest = max(padded_dim(q.max_shape[3]), padded_value_dim(v.max_shape[3]))
    return Plan(block_size(tk.target_for(q.device), widest), scale)


def forward(inputs: Inputs, cu_seqlens: Tensor | None, plan: Plan, use_cache: bool) -> tuple[Results, Saved]:
    q, k, _, w, beta, _ = inputs
    room = Room(plan, cu_seqlens, q.shape[2])
    leaves, solved = solve_blocks(Tokens(q, k, w, beta), room)
    attended, attention = attend_to_blocks(inputs, leaves, solved.wy, room)
    key_cache = carry_to_end(k, leaves.k_end, solved.wy, room) if use_cache else None
    return Results(attention.o, key_cache), Saved(inputs, cu_seqlens, solved, leaves.local, attended, attention)


def solve_blocks(tokens: Tokens[Tensor], room: Room) -> tuple[Leaves[Tensor], Solved[Tensor]]:
    dim = padded_dim(tokens.q.max_shape[3])
    dtype = reflection_dtype(tk.target_for(tokens.q.device))
    vectors = per_head(tokens.k, room.tokens, dim, dtype=dtype)
    squares = per_head(tokens.k, room.tokens, room.plan.block, dtype=dtype)
    leaves = Leaves(
        q_start=per_head(tokens.q, room.tokens, dim, dtype=dtype),
        k_end=vectors,
        local=per_head(tokens.q, room.tokens, room.plan.block, dtype=dtype),
    )
    solved = Solved(WY(w=vectors, u=vectors), z=squares, inverse=Split(squares, squares))
    return path_solve(leaves, solved, tokens, room.extent, plan=room.plan)


def attend_to_blocks(
    inputs: Inputs, leaves: Leaves[Tensor], wy: WY[Tensor], room: Room
) -> tuple[Attended[Tensor], Attention[Tensor]]:
    q, k, v, _, _, g = inputs
    dtype = gradient_dtype(tk.target_for(q.device), q.dtype, k.dtype, v.dtype)
    levels = _carry_up(leaves, wy, room, dtype)
    gates = None if g is None else _sum_gates(g, room)
    attended = Attended(levels, v, gates)
    return attended, _attend(q, leaves.local, attended, room)


def node_products(wy: WY[Tensor], room: Room, dtype: DType) -> Tensor:
    dim = wy.u.max_shape[3]
    (products,) = path_products(per_head(wy.u, 2 * room.slots, dim, dim, dtype=dtype), wy, room.extent, plan=room.plan)
    return products


def _carry_up(leaves: Leaves[Tensor], wy: WY[Tensor], room: Room, dtype: DType) -> Levels[Tensor]:
    dim = wy.u.max_shape[3]
    products = node_products(wy, room, wy.u.dtype)
    outputs = Levels(
        q=per_head(leaves.q_start, room.planes(), room.query_tokens, dim, dtype=dtype),
        k=per_head(leaves.k_end, room.planes(), room.key_tokens, dim, dtype=dtype),
    )
    (levels,) = path_carry(outputs, leaves.q_start, leaves.k_end, products, room.extent, plan=room.plan)
    return levels


def _sum_gates(g: Tensor, room: Room) -> Tensor:
    (gates,) = path_gates(per_head(g, room.planes() + 1, room.tokens), g, room.extent, plan=room.plan)
    return gates


def _attend(q: Tensor, local: Tensor, attended: Attended[Tensor], room: Room) -> Attention[Tensor]:
    dtype = attended.levels.k.dtype
    value_dim = attended.v.max_shape[3]
    lse = per_head(q, room.tokens)

    far_o = per_head(q, room.tokens, padded_value_dim(value_dim), dtype=dtype)
    repacked = attended._replace(v=loadable(attended.v, dtype, q))
    (far,) = path_far(Attention(far_o, lse), repacked, room.extent, plan=room.plan)

    o = tk.Output.like(q, shape=(*q.shape[:3], value_dim), zeroed=room.packed)
    (attention,) = path_near(Attention(o, lse), far, local, attended, room.extent, plan=room.plan)
    return attention


def carry_to_end(k: Tensor, k_end: Tensor, wy: WY[Tensor], room: Room) -> Tensor:
    output = tk.Output.like(k, dtype=dtypes.float32, zeroed=room.packed)
    (key_cache,) = path_cache(output, k_end, wy, room.extent, plan=room.plan)
    return key_cache
