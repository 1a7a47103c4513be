"""linear_attention's entry point: its checks, and the choice of kernels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tinygrad import Tensor, dtypes

import tinytk as tk

from ..checks import check_flags, check_head_dim, check_tensors, concrete, scale_or_default, shape_of, warn_if_swapped
from ..packing import check_cu_seqlens
from .backward import gradients
from .forward import linear_forward, segment_starts
from .step import linear_step
from .sweep import Recurrence
from .tiles import segment_size

linear_forward.gradient(gradients)
linear_step.gradient(gradients)


def linear_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    normalize: bool = False,
    head_first: bool = True,
    *,
    g: Tensor | None = None,
    cu_seqlens: Tensor | Sequence[int] | None = None,
) -> tuple[Tensor, Tensor | None]:
    """For each token, S = exp(g) * S + k v^T and o = scale * q^T S. Returns o, and the last S or None.

    q and k are [B, H, T, K], v is [B, H, T, V] and the log gate g, at most 0, is [B, H, T]; o is [B, H, T, V] in q's dtype.
    `head_first=False` swaps heads and time in all five. The state is [B, H, K, V], and float32 when returned.
    `normalize` divides o by scale * q . (sum of keys) + 1e-10, and the state is then [B, H, K, V + 1] with that sum last.
    `cu_seqlens`, [0, ..., total], packs sequences end to end in a batch of 1; the state's first axis then counts sequences.
    """
    optional: dict[str, Any] = {name: x for name, x in (("g", g), ("initial_state", initial_state)) if x is not None}
    check_tensors(q=q, k=k, v=v, **optional)
    check_flags(output_final_state=output_final_state, normalize=normalize, head_first=head_first)
    _check_shapes(q, k, v, g, head_first)
    q, k, v = (concrete(x if head_first else x.transpose(1, 2)) for x in (q, k, v))
    g = None if g is None else concrete(g if head_first else g.transpose(1, 2))
    (batch, heads, length, key_dim), value_dim = shape_of(q), shape_of(v)[3]
    if length > 1:  # one token with many heads is decoding
        warn_if_swapped(heads, length, head_first)
    bounds = check_cu_seqlens(cu_seqlens, batch, length, q, initial_state)
    state_shape = batch if bounds is None else shape_of(bounds)[0] - 1, heads, key_dim, value_dim + normalize
    if initial_state is not None and initial_state.shape != state_shape:
        raise ValueError(
            f"initial_state must be [{'batch' if bounds is None else 'sequences'}, heads, key dim, value dim{' + 1' * normalize}] = "
            f"{state_shape}, got {initial_state.shape}"
        )
    initial = None if initial_state is None else concrete(initial_state)

    target, packed = tk.target_for(q.device), bounds is not None
    recurrence = Recurrence(
        target.operand_dtype(q.dtype, k.dtype, v.dtype),
        normalize,
        segment_size(target, state_shape[0], heads, length, key_dim, value_dim, packed),
        scale_or_default(scale, key_dim),
    )
    outputs = (
        tk.Output.like(q, shape=v.shape, zeroed=packed),
        tk.Output(state_shape, dtypes.float32) if output_final_state else None,
        tk.Output((batch, heads, length), dtypes.float32) if normalize else None,
    )
    if length == 1 and not packed:
        o, *others = linear_step(*outputs, q, k, v, g, initial, recurrence=recurrence)
    else:
        starts = segment_starts(recurrence, initial, k, v, g, bounds)
        o, *others = linear_forward(*outputs, q, k, v, g, initial, starts, bounds, recurrence=recurrence)
    return o if head_first else o.transpose(1, 2), others[0] if output_final_state else None


def _check_shapes(q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, head_first: bool) -> None:
    axes = "batch, heads, time" if head_first else "batch, time, heads"
    if q.ndim != 4:
        raise ValueError(f"q must have 4 axes, [{axes}, key dim], got {q.shape}")
    if k.shape != q.shape:
        raise ValueError(f"k must have q's shape {q.shape}, got {k.shape}")
    if v.ndim != 4 or v.shape[:3] != q.shape[:3]:
        raise ValueError(f"v must be [{axes}, value dim] with q's first three sizes {q.shape[:3]}, got {v.shape}")
    if g is not None and g.shape != q.shape[:3]:
        raise ValueError(f"g must be [{axes}] = {q.shape[:3]}, got {g.shape}")
    check_head_dim("q", shape_of(q)[3])
    check_head_dim("v", shape_of(v)[3])
