"""HGRN's kernels. Forward scans h = a * h + x with a = exp(g). Backward scans e = a * (do + e) in reverse; e is the gradient of the h before."""

from __future__ import annotations

import tinytk as tk

from .segments import DECAY, RUN, SUM, Tiles, compose, segments


@tk.kernel(independent=1, whole=["cu_seqlens"])
def hgrn_maps(
    ker: tk.Block,
    maps: tk.Global,
    x: tk.Global,
    g: tk.Global,
    cu_seqlens: tk.Global | None,
    *,
    tile: Tiles,
    reverse: bool,
) -> None:
    """Each segment's effect on the state that enters it. With `reverse`, x is the output's gradient."""
    stages = ker.choose(tile.stages, 2, 1)
    for segment in segments(ker, tile, x.shape, cu_seqlens):
        whole = [ker.zeros(tile.steps, tile.cols, wide=RUN).sum(0) + start for start in (1, 0)]
        chunks = segment.chunks(
            tile.steps, tk.where(segment.is_first if reverse else segment.is_last, 0, segment.sequence.length)
        )
        # Against the direction of the scan, so that what the main kernel reads first is still in the cache.
        for _, (inputs, gates) in ker.pipeline(
            chunks if reverse else chunks.reversed(), segment.of(x), segment.of(g), stages=stages
        ):
            decay, inputs = tk.exp(ker.load(gates, wide=RUN)), ker.load(inputs, wide=RUN)
            _, chunk = tk.scan(compose, (decay, inputs * decay if reverse else inputs), (1, 0), 0, reverse=reverse)
            for kept, new in zip(whole, compose(chunk, whole), strict=True):
                kept.assign(new)
        maps[*segment.slot, DECAY, None, segment.cols], maps[*segment.slot, SUM, None, segment.cols] = whole


@tk.kernel(independent=1, whole=["cu_seqlens"])
def hgrn_forward(
    ker: tk.Block,
    o: tk.Global,
    final: tk.Global | None,
    x: tk.Global,
    g: tk.Global,
    initial: tk.Global | None,
    cu_seqlens: tk.Global | None,
    maps: tk.Global | None,
    *,
    tile: Tiles,
) -> None:
    stages = ker.choose(tile.stages, 2, 1)
    for segment in segments(ker, tile, x.shape, cu_seqlens):
        state = segment.entering_state(ker, tile, initial, maps, reverse=False)
        for steps, (inputs, gates) in ker.pipeline(
            segment.all_chunks(tile.steps), segment.of(x), segment.of(g), stages=stages
        ):
            so_far, chunk = tk.scan(compose, (tk.exp(ker.load(gates, wide=RUN)), ker.load(inputs, wide=RUN)), (1, 0), 0)
            segment.store(o, steps, so_far[DECAY] * state + so_far[SUM])
            state.assign(chunk[DECAY] * state + chunk[SUM])
        if final is not None:
            with ker.when(segment.is_last):
                final[segment.sequence.number, None, segment.cols] = state


@tk.kernel(independent=1, whole=["cu_seqlens"])
def hgrn_backward(
    ker: tk.Block,
    dx: tk.Global,
    dg: tk.Global,
    initial_grad: tk.Global | None,
    do: tk.Global,
    g: tk.Global,
    o: tk.Global,
    initial: tk.Global | None,
    final_grad: tk.Global | None,
    cu_seqlens: tk.Global | None,
    maps: tk.Global | None,
    *,
    tile: Tiles,
) -> None:
    stages = ker.choose(tile.stages, 2, 1)
    for segment in segments(ker, tile, g.shape, cu_seqlens):
        state = segment.entering_state(ker, tile, final_grad, maps, reverse=True)
        sources = segment.of(do), segment.of(g), lambda steps: segment.of(o)[tk.Span(steps.start - 1, steps.size)]
        for steps, (out_grads, gates, before) in ker.pipeline(
            segment.all_chunks(tile.steps).reversed(), *sources, stages=stages
        ):
            decay, out_grads, before = (
                tk.exp(ker.load(gates, wide=RUN)),
                ker.load(out_grads, wide=RUN),
                ker.load(before, wide=RUN),
            )
            later, chunk = tk.scan(compose, (decay, decay * out_grads), (1, 0), 0, reverse=True, exclusive=True)
            if initial is not None:
                before = tk.where(steps.indices == 0, initial[segment.sequence.number, None, segment.cols], before)
            state_grads = out_grads + later[DECAY] * state + later[SUM]
            segment.store(dx, steps, state_grads)
            segment.store(dg, steps, state_grads * decay * before)
            state.assign(chunk[DECAY] * state + chunk[SUM])
        if initial_grad is not None:
            with ker.when(segment.is_first):
                initial_grad[segment.sequence.number, None, segment.cols] = state
