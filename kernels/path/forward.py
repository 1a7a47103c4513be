"""The forward pass: its kernels in order, and the tensors between them."""

from __future__ import annotations

from tinygrad import Tensor, dtypes
from tinygrad.dtype import DType

import tinytk as tk

from ..checks import gradient_dtype, round_up, shape_of
from ..repack import loadable
from .attend import path_far, path_near
from .carry import path_cache, path_carry, path_products
from .gates import path_gates
from .solve import path_solve
from .tiles import block_size, padded_dim, reflection_dtype
from .tree import Plan


def per_head(like: Tensor, *shape: int, dtype: DType = dtypes.float32, zeroed: bool = False) -> tk.Output:
    """An intermediate with `like`'s batch and heads."""
    return tk.Output((*shape_of(like)[:2], *shape), dtype, zeroed)


def node_products(w: Tensor, u: Tensor, cu_seqlens: Tensor | None, plan: Plan, dtype: DType) -> Tensor:
    dim = shape_of(u)[3]
    return path_products(per_head(u, 2 * plan.slots, dim, dim, dtype=dtype), w, u, cu_seqlens, plan=plan)[0]


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    w: Tensor,
    beta: Tensor,
    g: Tensor | None,
    cu_seqlens: Tensor | None,
    *,
    scale: float,
    use_cache: bool,
    deterministic: bool,
) -> tuple[Tensor, Tensor | None]:
    target, packed = tk.target_for(q.device), cu_seqlens is not None
    dim, value_dim = padded_dim(shape_of(q)[3]), round_up(shape_of(v)[3], 32)
    plan = Plan(
        block_size(target, max(dim, value_dim)),
        shape_of(q)[2],
        None if cu_seqlens is None else shape_of(cu_seqlens)[0] - 1,
        scale,
    )
    fine, dtype, tokens = reflection_dtype(target), gradient_dtype(target, q.dtype, k.dtype, v.dtype), plan.tokens

    per_key, square = per_head(k, tokens, dim, dtype=fine), per_head(k, tokens, plan.block, dtype=fine)
    q_start, k_end, local, w_kept, u, z, *inverse = path_solve(
        per_head(q, tokens, dim, dtype=fine),
        per_key,
        per_head(q, tokens, plan.block, dtype=fine),
        per_key,
        per_key,
        square,
        square,
        square,
        q.detach(),
        k.detach(),
        w.detach(),
        beta.detach(),
        cu_seqlens,
        plan=plan,
    )
    q_levels, k_levels = path_carry(
        per_head(q, plan.levels, tokens // 2, dim, dtype=dtype),
        per_head(k, plan.levels, plan.key_tokens, dim, dtype=dtype),
        q_start,
        k_end,
        node_products(w_kept, u, cu_seqlens, plan, fine),
        cu_seqlens,
        plan=plan,
    )
    gates = (
        None if g is None else path_gates(per_head(q, plan.levels + 1, tokens), g.detach(), cu_seqlens, plan=plan)[0]
    )
    far_o, far_lse = path_far(
        per_head(q, tokens, value_dim, dtype=dtype),
        per_head(q, tokens),
        q_levels,
        k_levels,
        loadable(v.detach(), dtype, q),
        gates,
        cu_seqlens,
        plan=plan,
    )
    o, _ = path_near(
        tk.Output.like(q, shape=(*q.shape[:3], v.shape[3]), zeroed=packed),
        per_head(q, tokens),
        q,
        k,
        v,
        w,
        beta,
        g,
        cu_seqlens,
        far_o,
        far_lse,
        local,
        q_levels,
        k_levels,
        gates,
        w_kept,
        u,
        z,
        *inverse,
        plan=plan,
        deterministic=deterministic,
    )
    if not use_cache:
        return o, None
    return o, path_cache(
        tk.Output.like(k, dtype=dtypes.float32, zeroed=packed), k_end, w_kept, u, cu_seqlens, plan=plan
    )[0]
