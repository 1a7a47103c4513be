"""The backward pass: a sweep forward in time for dq, and one in reverse for dk, dv and the initial state's gradient."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from tinygrad import Tensor, dtypes

import tinytk as tk

from ..checks import round_up, shape_of
from .forward import segment_starts
from .gate_backward import linear_gate_backward
from .segments import slot_count
from .sweep import Read, Recurrence, States, Tokens, sweep
from .tiles import PERIOD, holds_whole_state, padded

_ROWS = 32  # of a tile, in the kernel that only moves memory


def gradients(
    grads: Mapping[str, Tensor],
    o: Tensor,
    final: Tensor | None,
    inverses: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    initial: Tensor | None,
    starts: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    *,
    recurrence: Recurrence,
) -> dict[str, Tensor | None]:
    target, packed, scale = tk.target_for(q.device), cu_seqlens is not None, recurrence.read_scale
    (batches, heads, length, key_dim), value_dim = shape_of(k), shape_of(v)[3]
    do, final_grad = grads["o"].cast(o.dtype) if "o" in grads else o.const_like(0), grads.get("final")
    offsets = None if inverses is None else linear_offsets(tk.Output(shape_of(inverses), dtypes.float32), o, do)[0]
    # A float32 gradient may be of any size, so it must not be rounded to float16.
    forward = replace(
        recurrence, dtype=target.operand_dtype(dtypes.bfloat16) if do.dtype == dtypes.float32 else recurrence.dtype
    )
    # While the state's gradient is seen by nobody, the scale can wait for the results, and q goes into its product as it is.
    unseen = final_grad is None and initial is None and g is None
    reverse = (
        replace(forward, reverse=True) if unseen else replace(forward, reverse=True, read_scale=1.0, write_scale=scale)
    )

    columns = value_dim + recurrence.normalize
    history = (
        None
        if g is None
        else tk.Output(
            (batches, heads, slot_count(length, PERIOD, cu_seqlens), key_dim, round_up(columns, 8)),
            dtypes.bfloat16 if forward.dtype == dtypes.bfloat16 else dtypes.float32,
        )
    )
    dq_out, dk_out, dv_out = (tk.Output.like(x, zeroed=packed) for x in (q, k, v))
    dq, *states = linear_query_backward(
        dq_out, history, k, v, do, g, initial, starts, cu_seqlens, inverses, offsets, recurrence=forward
    )

    ends = segment_starts(reverse, final_grad, q, do, g, cu_seqlens, inverses, offsets)
    inputs = q, k, v, do, g, final_grad, ends, cu_seqlens, inverses, offsets
    together = holds_whole_state(target, key_dim, value_dim)
    outputs = {
        "k": dk_out,
        "v": dv_out if together else None,
        "history": history,
        "initial": None if initial is None else tk.Output(shape_of(initial), initial.dtype),
    }
    results = iter(linear_key_value_backward(*outputs.values(), *inputs, recurrence=reverse))
    found = {"q": dq} | {name: next(results) for name, output in outputs.items() if output is not None}
    if not together:
        (found["v"],) = linear_key_value_backward(None, dv_out, None, None, *inputs, recurrence=reverse)
    if g is not None:  # a kernel of its own, which never runs unless this gradient is used
        (found["g"],) = linear_gate_backward(
            tk.Output.like(g, zeroed=packed),
            q,
            k,
            v,
            do,
            g,
            states[0][..., :columns],
            found.pop("history")[..., :columns],
            cu_seqlens,
            inverses,
            offsets,
            scale=scale,
            dtype=forward.dtype,
        )
    return dict(found)


@tk.kernel(independent=2)
def linear_offsets(ker: tk.Block, offsets: tk.Global, o: tk.Global, do: tk.Global) -> None:
    """The gradient of each denominator, times that denominator."""
    for batch, head, rows in ker.work(*o.shape[:2], tk.blocks(o.shape[2], _ROWS), persistent=False):
        here = batch, head, rows, tk.Span(0, padded(o.shape[3]))
        offsets[batch, head, rows] = -(ker.load(o[here], wide=True) * do[here]).sum(1)


@tk.kernel(independent=2, whole=["cu_seqlens"])
def linear_query_backward(
    ker: tk.Block,
    dq: tk.Global,
    history: tk.Global | None,
    k: tk.Global,
    v: tk.Global,
    do: tk.Global,
    g: tk.Global | None,
    initial: tk.Global | None,
    starts: tk.Global | None,
    cu_seqlens: tk.Global | None,
    inverses: tk.Global | None,
    offsets: tk.Global | None,
    *,
    recurrence: Recurrence,
) -> None:
    sweep(
        ker,
        recurrence,
        Tokens(k, v, g, cu_seqlens, inverses, offsets),
        States(initial, starts, history=history),
        [Read(dq, do, by_key=False)],
    )


@tk.kernel(independent=2, whole=["cu_seqlens"])
def linear_key_value_backward(
    ker: tk.Block,
    dk: tk.Global | None,
    dv: tk.Global | None,
    history: tk.Global | None,
    initial_grad: tk.Global | None,
    q: tk.Global,
    k: tk.Global,
    v: tk.Global,
    do: tk.Global,
    g: tk.Global | None,
    final_grad: tk.Global | None,
    ends: tk.Global | None,
    cu_seqlens: tk.Global | None,
    inverses: tk.Global | None,
    offsets: tk.Global | None,
    *,
    recurrence: Recurrence,
) -> None:
    reads = [Read(out, queries, by_key) for out, queries, by_key in ((dv, k, True), (dk, v, False)) if out is not None]
    sweep(
        ker,
        recurrence,
        Tokens(q, do, g, cu_seqlens, inverses, offsets),
        States(final_grad, ends, initial_grad, history=history),
        reads,
    )
