"""delta_rule's entry point, and its checks."""

from __future__ import annotations

from collections.abc import Sequence

from tinygrad import Tensor

from ..checks import (
    check_flags,
    check_head_dim,
    check_only_time_varies,
    check_shape,
    check_tensors,
    concrete,
    scale_or_default,
    warn_if_swapped,
)
from ..packing import check_cu_seqlens
from .arguments import Inputs
from .launches import chunkwise


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    g: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    *,
    normalize_qk: bool = False,
    cu_seqlens: Tensor | Sequence[int] | None = None,
    head_first: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """For each token, S = diag(exp(g)) S, then S += beta k (v - S^T k)^T, and o = scale S^T q.

    Returns o, and the last S or None. q and k are [B, Hk, T, K], v is [B, H, T, V] and beta, from 0 to 2, is [B, H, T].
    The log gate g, at most 0, is [B, H, T] or [B, H, T, K]. o is [B, H, T, V] in q's dtype. `head_first=False` swaps
    heads and time in all six. Value head h uses key head h // (H / Hk). The state is [B, H, K, V], and float32 when
    returned. `normalize_qk` first divides q and k by sqrt(sum of squares + 1e-6). `cu_seqlens`, [0, ..., total], packs
    sequences end to end in a batch of 1; the state's first axis then counts them.
    """
    check_tensors(q=q, k=k, v=v, beta=beta)
    if g is not None:
        check_tensors(g=g)
    check_flags(output_final_state=output_final_state, normalize_qk=normalize_qk, head_first=head_first)
    _check_shapes(Inputs(q, k, v, beta, g), head_first)
    q, k, v, beta = (concrete(x if head_first else x.transpose(1, 2)) for x in (q, k, v, beta))
    g = None if g is None else concrete(g if head_first else g.transpose(1, 2))
    batch, heads, length, value_dim = v.max_shape
    key_dim = k.max_shape[3]
    if length > 1:  # one token with many heads is decoding
        warn_if_swapped(heads, length, head_first)
    bounds = check_cu_seqlens(cu_seqlens, batch, length, q, initial_state)
    sequences = batch if bounds is None else bounds.max_shape[0] - 1
    state_shape = sequences, heads, key_dim, value_dim
    if initial_state is not None:
        check_tensors(initial_state=initial_state)
        check_shape("initial_state", initial_state, state_shape, "[sequences, value heads, key dim, value dim]")
        initial_state = concrete(initial_state)

    o, final = chunkwise(
        Inputs(q, k, v, beta, g),
        initial_state,
        bounds,
        scale=scale_or_default(scale, key_dim),
        normalize_qk=normalize_qk,
        dtype=q.dtype,
        final_shape=state_shape if output_final_state else None,
    )
    return o if head_first else o.transpose(1, 2), final


def _check_shapes(inputs: Inputs[Tensor], head_first: bool) -> None:
    q, k, v, beta, g = inputs
    axes = "batch, heads, time" if head_first else "batch, time, heads"
    head_axis, time_axis = (1, 2) if head_first else (2, 1)
    if q.ndim != 4:
        raise ValueError(f"q must have 4 axes, [{axes}, key dim], got {q.shape}")
    check_only_time_varies("q", q, time_axis)
    check_shape("k", k, q.shape, "of q")
    if v.ndim != 4 or v.shape[0] != q.shape[0] or v.shape[time_axis] != q.shape[time_axis]:
        raise ValueError(f"v must be [{axes}, value dim] with the batch size and length of q {q.shape}, got {v.shape}")
    check_only_time_varies("v", v, time_axis)
    heads, key_heads = v.max_shape[head_axis], q.max_shape[head_axis]
    if heads != key_heads and (not 0 < key_heads < heads or heads % key_heads):
        raise ValueError(f"v's heads must be a multiple of q's and k's {key_heads}, got {heads}")
    assert beta is not None
    per_token = v.shape[:3]
    check_shape("beta", beta, per_token, f"[{axes}]")
    if g is not None and g.shape not in (per_token, (*per_token, q.shape[3])):
        raise ValueError(f"g must be [{axes}] = {per_token}, or that and the key dim {q.shape[3]}, got {g.shape}")
    check_head_dim("q", q.max_shape[3])
    check_head_dim("v", v.max_shape[3])
