"""Several tokens of generation: the forward pass among themselves, and cached.py's kernels to join it to the cache."""

from __future__ import annotations

from tinygrad import Tensor, dtypes

import tinytk as tk

from ..sizes import ceildiv
from .cached import (
    GateTerms,
    path_boundary_gates,
    path_cached,
    path_cached_merge,
    path_carry_back,
    path_new_values,
    path_next_cache,
)
from .forward import attend_to_blocks, carry_to_end, plan_for, solve_blocks
from .groups import Attention, Inputs, Tokens, per_head
from .room import Room
from .step import Cache
from .tiles import cache_splits, padded_value_dim


def extend(tokens: Tokens[Tensor], cache: Cache[Tensor], position: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """The output, and the next key cache."""
    q, k, w, beta = tokens
    plan = plan_for(q, cache.values, scale)
    room = Room(plan, None, q.shape[2])
    v = _new_values(cache.values, position, room)
    g, terms = (None, None) if cache.g is None else _split_gates(cache.g, position, room)

    leaves, solved = solve_blocks(tokens, room)
    attended, own = attend_to_blocks(Inputs(q, k, v, w, beta, g), leaves, solved.wy, room)
    new_keys = carry_to_end(k, leaves.k_end, solved.wy, room)

    dim = solved.wy.u.max_shape[3]
    outputs = tk.Output.like(leaves.q_start), per_head(k, dim, dim, dtype=solved.wy.u.dtype)
    queries, change = path_carry_back(*outputs, leaves.q_start, solved.wy, room.extent, plan=plan)

    splits = _splits(q, cache.keys, room)
    value_dim = padded_value_dim(v.max_shape[3])
    sums = per_head(q, splits, room.tokens, value_dim, dtype=attended.levels.k.dtype)
    lse = per_head(q, splits, room.tokens)
    (partials,) = path_cached(Attention(sums, lse), queries, cache, terms, position, room.extent, plan=plan)
    (o,) = path_cached_merge(tk.Output.like(own.o), own, partials, room.extent)

    output = tk.Output.like(cache.keys, dtype=dtypes.float32)
    (next_keys,) = path_next_cache(output, cache.keys, change, new_keys, position, room.extent, plan=plan)
    return o, next_keys


def _new_values(values: Tensor, position: Tensor, room: Room) -> Tensor:
    output = per_head(values, room.extent.length, values.max_shape[3], dtype=values.dtype)
    (v,) = path_new_values(output, values, position, room.extent)
    return v


def _split_gates(g: Tensor, position: Tensor, room: Room) -> tuple[Tensor, GateTerms[Tensor]]:
    terms = GateTerms(keys=per_head(g, g.max_shape[2]), queries=per_head(g, room.tokens))
    return path_boundary_gates(per_head(g, room.extent.length), terms, g, position, room.extent)


def _splits(q: Tensor, keys: Tensor, room: Room) -> int:
    batches, heads, length, _ = q.max_shape
    jobs = batches * heads * ceildiv(length, room.plan.block)
    return cache_splits(tk.target_for(q.device), jobs, keys.max_shape[2])
