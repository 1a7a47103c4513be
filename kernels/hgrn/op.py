"""hgrn's entry point, and its gradient."""

from __future__ import annotations

from collections.abc import Sequence

from tinygrad import Tensor, dtypes

import tinytk as tk

from ..checks import check_flags, check_shape, check_tensors, concrete, shape_of
from ..packing import check_cu_seqlens, slot_counts
from .passes import Inputs, Results, Saved, hgrn_backward, hgrn_forward, hgrn_maps
from .tiles import Tiles, hgrn_tiles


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
    check_shape("g", g, shape_of(x), "of x")
    batch, length, width = shape_of(x)
    bounds = check_cu_seqlens(cu_seqlens, batch, length, x, initial_state)
    sequences = batch if bounds is None else shape_of(bounds)[0] - 1
    if initial_state is not None:
        check_tensors(initial_state=initial_state)
        check_shape("initial_state", initial_state, (sequences, width), "[sequences, width]")

    tile = hgrn_tiles(tk.target_for(x.device or g.device), batch, length, width)
    final_shape = (sequences, width) if output_final_state else None
    o, final = _scan(Inputs(concrete(x), concrete(g), initial_state), bounds, tile=tile, final_shape=final_shape)
    return o, final


@tk.op
def _scan(
    inputs: Inputs[Tensor], cu_seqlens: Tensor | None, *, tile: Tiles, final_shape: tuple[int, int] | None
) -> tuple[Results[Tensor], tuple[Saved[Tensor], Tensor | None]]:
    x, g, initial = inputs
    outputs = Results(tk.Output.like(x), None if final_shape is None else tk.Output(final_shape, dtypes.float32))
    maps = _segment_maps(x, g, cu_seqlens, tile, reverse=False)
    (results,) = hgrn_forward(outputs, inputs, cu_seqlens, maps, tile=tile)
    return results, (Saved(g, results.o, initial), cu_seqlens)


@_scan.gradient
def _scan_gradient(
    grads: Results[Tensor | None],
    kept: tuple[Saved[Tensor], Tensor | None],
    *,
    tile: Tiles,
    final_shape: tuple[int, int] | None,
) -> dict[str, Inputs[Tensor]]:
    saved, cu_seqlens = kept
    do = saved.o.const_like(0) if grads.o is None else grads.o
    outputs = Inputs(
        x=tk.Output.like(saved.o),  # which is like x
        g=tk.Output.like(saved.g),
        initial=None if saved.initial is None else tk.Output.like(saved.initial),
    )
    maps = _segment_maps(do, saved.g, cu_seqlens, tile, reverse=True)
    (input_grads,) = hgrn_backward(outputs, do, saved, grads.final, cu_seqlens, maps, tile=tile)
    return {"inputs": input_grads}


def _segment_maps(x: Tensor, g: Tensor, cu_seqlens: Tensor | None, tile: Tiles, *, reverse: bool) -> Tensor | None:
    """None if time is not split."""
    batch, length, width = shape_of(x)
    if length <= tile.segment:
        return None
    packed_sequences = None if cu_seqlens is None else shape_of(cu_seqlens)[0] - 1
    slots = slot_counts(packed_sequences, batch, length, tile.segment)
    (maps,) = hgrn_maps(tk.Output((*slots, 2, width), dtypes.float32), x, g, cu_seqlens, tile=tile, reverse=reverse)
    return maps
