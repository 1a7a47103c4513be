"""hgrn's entry point, and its gradient."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tinygrad import Tensor, dtypes

import tinytk as tk

from ..checks import check_flags, check_shape, check_tensors, concrete, shape_of
from ..packing import check_cu_seqlens, slot_counts
from .passes import hgrn_backward, hgrn_forward, hgrn_maps
from .segments import Tiles, hgrn_tiles


def hgrn(
    x: Tensor,
    g: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | Sequence[int] | None = None,
) -> tuple[Tensor, Tensor | None]:
    """h[t] = exp(g[t]) * h[t - 1] + x[t]. Returns every h in x's dtype, and the last in float32 or None.

    x and g are [B, T, D], and g is at most 0; -inf erases the state. States are [B, D], or [sequences, D] with `cu_seqlens`.
    """
    check_tensors(x=x, g=g)
    check_flags(output_final_state=output_final_state)
    if x.ndim != 3:
        raise ValueError(f"x must be [batch, time, width], got {x.shape}")
    check_shape("g", g, shape_of(x), "of x")
    (batch, length, width), x, g = shape_of(x), concrete(x), concrete(g)
    bounds = check_cu_seqlens(cu_seqlens, batch, length, x, initial_state)
    states = batch if bounds is None else shape_of(bounds)[0] - 1, width
    if initial_state is not None:
        check_tensors(initial_state=initial_state)
        check_shape("initial_state", initial_state, states, "[sequences, width]")
    tile = hgrn_tiles(tk.target_for(x.device or g.device), batch, length, width)
    o, *final = hgrn_forward(
        tk.Output.like(x),
        tk.Output(states, dtypes.float32) if output_final_state else None,
        x,
        g,
        initial_state,
        bounds,
        _maps(x.detach(), g.detach(), bounds, tile, reverse=False),
        tile=tile,
    )
    return o, final[0] if final else None


def _maps(x: Tensor, g: Tensor, bounds: Tensor | None, tile: Tiles, reverse: bool) -> Tensor | None:
    batch, length, width = shape_of(x)
    if length <= tile.segment:
        return None
    slots = slot_counts(None if bounds is None else shape_of(bounds)[0] - 1, batch, length, tile.segment)
    return hgrn_maps(tk.Output((*slots, 2, width), dtypes.float32), x, g, bounds, tile=tile, reverse=reverse)[0]


@hgrn_forward.gradient
def _gradients(
    grads: Mapping[str, Tensor],
    o: Tensor,
    final: Tensor | None,
    x: Tensor,
    g: Tensor,
    initial: Tensor | None,
    bounds: Tensor | None,
    maps: Tensor | None,
    *,
    tile: Tiles,
) -> dict[str, Tensor]:
    do = grads["o"] if "o" in grads else o.const_like(0)
    found = hgrn_backward(
        tk.Output.like(x),
        tk.Output.like(g),
        None if initial is None else tk.Output.like(initial),
        do,
        g,
        o,
        initial,
        grads.get("final"),
        bounds,
        _maps(do, g, bounds, tile, reverse=True),
        tile=tile,
    )
    return dict(zip(("x", "g", "initial"), found, strict=False))
