"""HGRN's kernels. Each streams a segment in chunks, scans a chunk in parallel, and carries one row between chunks."""

from __future__ import annotations

from typing import Generic, NamedTuple, TypeVar

import tinytk as tk

from ..segments import Timeline
from .jobs import jobs
from .maps import Map
from .tiles import RUN, Tiles

T = TypeVar("T")


class Inputs(NamedTuple, Generic[T]):
    """Or their gradients."""

    x: T
    g: T
    initial: T | None


class Results(NamedTuple, Generic[T]):
    o: T
    final: T | None


class Saved(NamedTuple, Generic[T]):
    g: T
    o: T
    initial: T | None


@tk.kernel(independent=1, whole=["timeline"], runtime=(0, 1))
def hgrn_forward(
    ker: tk.Block,
    results: Results[tk.Global],
    inputs: Inputs[tk.Global],
    timeline: Timeline[tk.Global],
    maps: tk.Global | None,
    *,
    tile: Tiles,
) -> None:
    """h[t] = exp(g[t]) * h[t - 1] + x[t].

    A chunk's scan gives the map from the state that enters it to each of its steps.
    """
    stages = ker.choose(tile.stages, 2, 1)
    for job in jobs(ker, tile, inputs.x.shape, timeline):
        state = job.entering_state(inputs.initial, maps, reverse=False)
        sources = job.steps_of(inputs.x), job.steps_of(inputs.g)
        for chunk, (x, g) in job.pipeline(job.chunks, *sources, stages=stages):
            decay = tk.exp(ker.load(g, wide=RUN))
            so_far, whole = Map(decay, ker.load(x, wide=RUN)).scan()
            job.store(results.o, chunk, so_far.apply(job.advance(state, whole)))
        if results.final is not None:
            with ker.when(job.segment.is_last & (ker.cluster.index == 0)):
                job.state_of(results.final).store(state)


@tk.kernel(independent=1, whole=["timeline"], runtime=(0, 1))
def hgrn_backward(
    ker: tk.Block,
    grads: Inputs[tk.Global],
    do: tk.Global,
    saved: Saved[tk.Global],
    final_grad: tk.Global | None,
    timeline: Timeline[tk.Global],
    maps: tk.Global | None,
    *,
    tile: Tiles,
) -> None:
    """With e[t] the gradient that step t passes back to h[t - 1], from the last step to the first:

        dx[t] = do[t] + e[t + 1]
        e[t]  = exp(g[t]) * dx[t]
        dg[t] = e[t] * h[t - 1]

    So e is a scan in reverse, and an exclusive one gives each step its e[t + 1]. h is read from the saved output.
    """
    stages = ker.choose(tile.stages, 2, 1)
    for job in jobs(ker, tile, saved.g.shape, timeline):

        def outputs_before(chunk: tk.Span) -> tk.Global:
            return job.steps_of(saved.o)[tk.Span(chunk.start - 1, chunk.size)]

        passed_back = job.entering_state(final_grad, maps, reverse=True)
        sources = job.steps_of(do), job.steps_of(saved.g), outputs_before
        for chunk, (do_tile, g_tile, h_tile) in job.pipeline(job.chunks.reversed(), *sources, stages=stages):
            decay = tk.exp(ker.load(g_tile, wide=RUN))
            out_grads = ker.load(do_tile, wide=RUN)
            h_before = ker.load(h_tile, wide=RUN)
            later, whole = Map(decay, decay * out_grads).scan(reverse=True, exclusive=True)
            if saved.initial is not None:
                h_before = tk.where(chunk.indices == 0, job.state_of(saved.initial), h_before)
            dx = out_grads + later.decay * job.advance(passed_back, whole, reverse=True) + later.added
            job.store(grads.x, chunk, dx)
            job.store(grads.g, chunk, dx * decay * h_before)
        if grads.initial is not None:
            with ker.when(job.segment.is_first & (ker.cluster.index == 0)):
                job.state_of(grads.initial).store(passed_back)


@tk.kernel(independent=1, whole=["timeline"], runtime=(0, 1))
def hgrn_maps(
    ker: tk.Block,
    maps: tk.Global,
    x: tk.Global,
    g: tk.Global,
    timeline: Timeline[tk.Global],
    *,
    tile: Tiles,
    reverse: bool,
) -> None:
    """Each segment's map: the composition of its steps h -> exp(g) * h + x, or in reverse, e -> exp(g) * (e + x).

    All segments run in parallel. Chunks go against the direction of the scan, so that what the main kernel reads first
    is still in the cache.
    """
    stages = ker.choose(tile.stages, 2, 1)
    for job in jobs(ker, tile, x.shape, timeline, only_if_split=True):
        whole = Map(decay=job.zero_row() + 1, added=job.zero_row())
        unused = job.segment.is_first if reverse else job.segment.is_last  # no segment comes after it
        chunks = job.chunks_before(tk.where(unused, 0, job.segment.sequence.length))
        sources = job.steps_of(x), job.steps_of(g)
        for _, (x_tile, g_tile) in ker.pipeline(chunks if reverse else chunks.reversed(), *sources, stages=stages):
            decay = tk.exp(ker.load(g_tile, wide=RUN))
            added = ker.load(x_tile, wide=RUN)
            _, of_chunk = Map(decay, added * decay if reverse else added).scan(reverse=reverse)
            whole.assign(of_chunk.then(whole))
        job.store_map(maps, whole)
