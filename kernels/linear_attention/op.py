"""linear_attention's entry point: its checks, and the choice of kernels."""

from __future__ import annotations

from collections.abc import Sequence

from tinygrad import Tensor, dtypes

import tinytk as tk

from ..checks import (
    check_flags,
    check_head_dim,
    check_only_time_varies,
    check_tensors,
    concrete,
    scale_or_default,
    warn_if_swapped,
)
from ..packing import check_cu_seqlens
from ..sizes import ceildiv, is_one
from .arguments import Entry, Inputs, Outputs, Recurrence, Writes
from .forward import linear_forward
from .general import general_attention
from .gradients import Saved, gradients
from .step import linear_step
from .summaries import entry_states
from .tiles import WIDEST_FUSED, time_parts, timeline_of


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

    q is [B, H, T, K], k is [B, Hk, T, K] and v is [B, Hk, T, V], where Hk divides H. The log gate g, at most 0, is
    [B, Hk, T] or [B, Hk, T, K]. o is [B, H, T, V] in q's dtype. `head_first=False` swaps heads and time in all five.
    The state is [B, Hk, K, V], and float32 when returned.
    `normalize` divides o by scale * q . (sum of keys) + 1e-10; the state then has that sum as one more column.
    `cu_seqlens`, [0, ..., total], packs sequences end to end in a batch of 1; the state's first axis then counts them.
    """
    check_tensors(q=q, k=k, v=v)
    if g is not None:
        check_tensors(g=g)
    if initial_state is not None:
        check_tensors(initial_state=initial_state)
    check_flags(output_final_state=output_final_state, normalize=normalize, head_first=head_first)
    _check_shapes(q, k, v, g, head_first)
    q, k, v = (concrete(x if head_first else x.transpose(1, 2)) for x in (q, k, v))
    g = None if g is None else concrete(g if head_first else g.transpose(1, 2))
    batch, heads, length, key_dim = q.max_shape
    _, key_heads, _, value_dim = v.max_shape
    if length > 1:  # one token with many heads is decoding
        warn_if_swapped(heads, length, head_first)
    bounds = check_cu_seqlens(cu_seqlens, batch, length, q, initial_state)
    packed = bounds is not None
    sequences = batch if bounds is None else bounds.max_shape[0] - 1
    state_shape = sequences, key_heads, key_dim, value_dim + normalize
    if initial_state is not None:
        _check_state(initial_state, state_shape, packed, normalize)
        initial_state = concrete(initial_state)

    final_shape = state_shape if output_final_state else None
    read_scale = scale_or_default(scale, key_dim)
    inputs = Inputs(q, k, v, g)
    has_channel_gates = g is not None and g.ndim == 4
    if has_channel_gates or key_heads != heads or value_dim > WIDEST_FUSED:
        o, final = general_attention(
            inputs, initial_state, bounds, scale=read_scale, normalize=normalize, final_shape=final_shape
        )
        return o if head_first else o.transpose(1, 2), final

    target = tk.target_for(q.device)
    recurrence = Recurrence(
        dtype=target.operand_dtype(q.dtype, k.dtype, v.dtype),
        normalize=normalize,
        read_scale=read_scale,
    )
    parts = time_parts(target, sequences, heads, length, key_dim, value_dim, packed)
    o, final = _attend(inputs, initial_state, bounds, recurrence=recurrence, parts=parts, final_shape=final_shape)
    return o if head_first else o.transpose(1, 2), final


@tk.op
def _attend(
    inputs: Inputs[Tensor],
    initial: Tensor | None,
    cu_seqlens: Tensor | None,
    *,
    recurrence: Recurrence,
    parts: int,
    final_shape: tuple[int, ...] | None,
) -> tuple[tuple[Tensor, Tensor | None], Saved]:
    q, k, v, g = inputs
    batch, heads, length, _ = q.shape
    packed = cu_seqlens is not None
    room = length if is_one(length) else ceildiv(length, 4) * 4  # aligned at any length, which saves compiling
    outputs = Outputs(
        o=tk.Output.like(q, shape=v.shape, zeroed=packed),  # no job visits the padding
        final=None if final_shape is None else tk.Output(final_shape, dtypes.float32),
        inverses=tk.Output((batch, heads, room), dtypes.float32) if recurrence.normalize else None,
    )
    if is_one(length) and not packed:
        entry = Entry(initial)
        (found,) = linear_step(outputs, inputs, initial, recurrence=recurrence)
    else:
        timeline = timeline_of(k, cu_seqlens, parts)
        entry = entry_states(recurrence, Writes(k, v, g), initial, timeline, parts)
        (found,) = linear_forward(outputs, inputs, entry, timeline, recurrence=recurrence)
    return (found.o, found.final), Saved(inputs, entry, cu_seqlens, found.o, found.inverses)


@_attend.gradient
def _attend_gradient(
    grads: tuple[Tensor | None, Tensor | None],
    saved: Saved,
    *,
    recurrence: Recurrence,
    parts: int,
    final_shape: tuple[int, ...] | None,
) -> dict[str, Inputs[Tensor] | Tensor | None]:
    do, final_grad = grads
    input_grads, initial_grad = gradients(do, final_grad, saved, recurrence, parts)
    return {"inputs": input_grads, "initial": initial_grad}


def _check_shapes(q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, head_first: bool) -> None:
    axes = "batch, heads, time" if head_first else "batch, time, heads"
    if q.ndim != 4:
        raise ValueError(f"q must have 4 axes, [{axes}, key dim], got {q.shape}")
    head_axis, time_axis = (1, 2) if head_first else (2, 1)
    check_only_time_varies("q", q, time_axis)
    if k.ndim != 4 or any(k.shape[axis] != q.shape[axis] for axis in (0, time_axis, 3)):
        raise ValueError(f"k must have q's shape {q.shape}, or that with fewer heads, got {k.shape}")
    check_only_time_varies("k", k, time_axis)
    heads, key_heads = q.max_shape[head_axis], k.max_shape[head_axis]
    if heads != key_heads and (not 0 < key_heads < heads or heads % key_heads):
        raise ValueError(f"k's heads must divide q's {heads}, got {key_heads}")
    if v.ndim != 4 or v.shape[:3] != k.shape[:3]:
        raise ValueError(f"v must be [{axes}, value dim] with k's first three sizes {k.shape[:3]}, got {v.shape}")
    if g is not None and g.shape not in (k.shape[:3], k.shape):
        raise ValueError(f"g must be [{axes}] = {k.shape[:3]}, or have k's shape {k.shape}, got {g.shape}")
    check_head_dim("q", q.max_shape[3])
    check_head_dim("v", v.max_shape[3], largest=512)


def _check_state(state: Tensor, wanted: tuple[int, ...], packed: bool, normalize: bool) -> None:
    if state.shape != wanted:
        first = "sequences" if packed else "batch"
        last = "value dim + 1" if normalize else "value dim"
        raise ValueError(f"initial_state must be [{first}, heads, key dim, {last}] = {wanted}, got {state.shape}")
