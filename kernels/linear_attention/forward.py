"""The forward pass: one sweep, after the two kernels that find each segment's starting state if time is split."""

from __future__ import annotations

from tinygrad import Tensor, dtypes

import tinytk as tk

from ..checks import shape_of
from .segments import linear_carry, slot_count
from .sweep import Read, Recurrence, States, Tokens, sweep


@tk.kernel(independent=2, whole=["cu_seqlens"])
def linear_forward(
    ker: tk.Block,
    o: tk.Global,
    final: tk.Global | None,
    inverses: tk.Global | None,
    q: tk.Global,
    k: tk.Global,
    v: tk.Global,
    g: tk.Global | None,
    initial: tk.Global | None,
    starts: tk.Global | None,
    cu_seqlens: tk.Global | None,
    *,
    recurrence: Recurrence,
) -> None:
    sweep(
        ker,
        recurrence,
        Tokens(k, v, g, cu_seqlens),
        States(initial, starts, final),
        [Read(o, q, by_key=True)],
        inverses,
    )


@tk.kernel(independent=2, whole=["cu_seqlens"])
def linear_summarise(
    ker: tk.Block,
    summaries: tk.Global,
    decays: tk.Global | None,
    k: tk.Global,
    v: tk.Global,
    g: tk.Global | None,
    cu_seqlens: tk.Global | None,
    inverses: tk.Global | None,
    offsets: tk.Global | None,
    *,
    recurrence: Recurrence,
) -> None:
    sweep(ker, recurrence, Tokens(k, v, g, cu_seqlens, inverses, offsets), States(summaries=summaries, decays=decays))


def segment_starts(
    recurrence: Recurrence,
    initial: Tensor | None,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    cu_seqlens: Tensor | None,
    inverses: Tensor | None = None,
    offsets: Tensor | None = None,
) -> Tensor | None:
    """[batch, heads, slots, K, V], or None if time is not split. It has no gradient: the sweep that takes it answers for all of time."""
    if recurrence.segment is None:
        return None
    batches, heads, length, key_dim = shape_of(k)
    slots, columns = (
        (batches, heads, slot_count(length, recurrence.segment, cu_seqlens)),
        shape_of(v)[3] + recurrence.normalize,
    )
    summaries, *decays = linear_summarise(
        tk.Output((*slots, key_dim, columns), dtypes.float32),
        None if g is None else tk.Output(slots, dtypes.float32),
        k,
        v,
        g,
        cu_seqlens,
        inverses,
        offsets,
        recurrence=recurrence,
    )
    (starts,) = linear_carry(
        tk.Output((*slots, key_dim * columns), dtypes.float32),
        summaries.flatten(3),
        decays[0] if decays else None,
        None if initial is None else initial.flatten(2),
        cu_seqlens,
        length=length,
        size=recurrence.segment,
        reverse=recurrence.reverse,
    )
    return starts.reshape(summaries.shape).detach()
