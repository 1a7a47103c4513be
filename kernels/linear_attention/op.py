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
from .gradients import Saved, gradients
from .step import linear_step
from .summaries import entry_states
from .tiles import time_parts, timeline_of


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

    q and k are [B, H, T, K], v is [B, H, T, V] and the log gate g, at most 0, is [B, H, T]; o is [B, H, T, V] in q's
    dtype. `head_first=False` swaps heads and time in all five. The state is [B, H, K, V], and float32 when returned.
    `normalize` divides o by scale * q . (sum of keys) + 1e-10; the state is then [B, H, K, V + 1], with that sum last.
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
    value_dim = v.max_shape[3]
    if length > 1:  # one token with many heads is decoding
        warn_if_swapped(heads, length, head_first)
    bounds = check_cu_seqlens(cu_seqlens, batch, length, q, initial_state)
    packed = bounds is not None
    sequences = batch if bounds is None else bounds.max_shape[0] - 1
    state_shape = sequences, heads, key_dim, value_dim + normalize
    if initial_state is not None:
        _check_state(initial_state, state_shape, packed, normalize)
        initial_state = concrete(initial_state)

    target = tk.target_for(q.device)
    recurrence = Recurrence(
        dtype=target.operand_dtype(q.dtype, k.dtype, v.dtype),
        normalize=normalize,
        read_scale=scale_or_default(scale, key_dim),
    )
    final_shape = state_shape if output_final_state else None
    parts = time_parts(target, sequences, heads, length, key_dim, value_dim, packed)
    inputs = Inputs(q, k, v, g)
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
    check_only_time_varies("q", q, 2 if head_first else 1)
    if k.shape != q.shape:
        raise ValueError(f"k must have q's shape {q.shape}, got {k.shape}")
    if v.ndim != 4 or v.shape[:3] != q.shape[:3]:
        raise ValueError(f"v must be [{axes}, value dim] with q's first three sizes {q.shape[:3]}, got {v.shape}")
    if g is not None and g.shape != q.shape[:3]:
        raise ValueError(f"g must be [{axes}] = {q.shape[:3]}, got {g.shape}")
    check_head_dim("q", q.max_shape[3])
    check_head_dim("v", v.max_shape[3])


def _check_state(state: Tensor, wanted: tuple[int, ...], packed: bool, normalize: bool) -> None:
    if state.shape != wanted:
        first = "sequences" if packed else "batch"
        last = "value dim + 1" if normalize else "value dim"
        raise ValueError(f"initial_state must be [{first}, heads, key dim, {last}] = {wanted}, got {state.shape}")
