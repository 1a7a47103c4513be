"""hgrn's entry point, and its gradient."""

from __future__ import annotations

from collections.abc import Sequence

from tinygrad import Tensor, dtypes

import tinytk as tk

from ..checks import check_flags, check_only_time_varies, check_shape, check_tensors, concrete
from ..packing import check_cu_seqlens
from ..segments import Timeline, most_slots, timeline_for
from .passes import Inputs, Results, Saved, hgrn_backward, hgrn_forward, hgrn_maps
from .tiles import Tiles, backward_tiles, hgrn_schedule


def hgrn(
    x: Tensor,
    g: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | Sequence[int] | None = None,
) -> tuple[Tensor, Tensor | None]:
    """h[t] = exp(g[t]) * h[t - 1] + x[t]. Returns every h in x's dtype, and the last in float32 or None.

    x and g are [B, T, D], and g is at most 0; -inf erases the state. States are [B, D], or [sequences, D] with
    `cu_seqlens`.
    """
    check_tensors(x=x, g=g)
    check_flags(output_final_state=output_final_state)
    if x.ndim != 3:
        raise ValueError(f"x must be [batch, time, width], got {x.shape}")
    check_only_time_varies("x", x, 1)
    check_shape("g", g, x.shape, "of x")
    batch, length, width = x.max_shape
    bounds = check_cu_seqlens(cu_seqlens, batch, length, x, initial_state)
    sequences = batch if bounds is None else bounds.max_shape[0] - 1
    if initial_state is not None:
        check_tensors(initial_state=initial_state)
        check_shape("initial_state", initial_state, (sequences, width), "[sequences, width]")

    tile, parts = hgrn_schedule(
        tk.target_for(x.device or g.device), batch, x.shape[1], width, is_packed=bounds is not None
    )
    inputs = Inputs(concrete(x), concrete(g), initial_state)
    o, final = _scan(
        inputs, bounds, tile=tile, parts=parts, final_shape=(sequences, width) if output_final_state else None
    )
    return o, final


@tk.op
def _scan(
    inputs: Inputs[Tensor], cu_seqlens: Tensor | None, *, tile: Tiles, parts: int, final_shape: tuple[int, int] | None
) -> tuple[Results[Tensor], tuple[Saved[Tensor], Tensor | None]]:
    x, g, initial = inputs
    outputs = Results(tk.Output.like(x), None if final_shape is None else tk.Output(final_shape, dtypes.float32))
    timeline, maps = _divided(x, g, cu_seqlens, tile, parts, reverse=False)
    (results,) = hgrn_forward(outputs, inputs, timeline, maps, tile=tile)
    return results, (Saved(g, results.o, initial), cu_seqlens)


@_scan.gradient
def _scan_gradient(
    grads: Results[Tensor | None],
    kept: tuple[Saved[Tensor], Tensor | None],
    *,
    tile: Tiles,
    parts: int,
    final_shape: tuple[int, int] | None,
) -> dict[str, Inputs[Tensor]]:
    saved, cu_seqlens = kept
    do = saved.o.const_like(0) if grads.o is None else grads.o
    outputs = Inputs(
        x=tk.Output.like(saved.o),  # which is like x
        g=tk.Output.like(saved.g),
        initial=None if saved.initial is None else tk.Output.like(saved.initial),
    )
    timeline, maps = _divided(do, saved.g, cu_seqlens, tile, parts, reverse=True)
    (input_grads,) = hgrn_backward(outputs, do, saved, grads.final, timeline, maps, tile=backward_tiles(tile))
    return {"inputs": input_grads}


def _divided(
    x: Tensor, g: Tensor, cu_seqlens: Tensor | None, tile: Tiles, parts: int, *, reverse: bool
) -> tuple[Timeline[Tensor], Tensor | None]:
    """How time is divided and, if it is split, each segment's map."""
    batch, length, width = x.shape
    timeline = timeline_for(cu_seqlens, length, parts, shortest=tile.steps, step=tile.steps)
    if parts == 1:
        return timeline, None
    output = tk.Output((batch, most_slots(cu_seqlens, parts), 2, width), dtypes.float32)
    (maps,) = hgrn_maps(output, x, g, timeline, tile=tile, reverse=reverse)
    return timeline, maps
