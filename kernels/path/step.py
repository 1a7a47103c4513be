"""One token of generation. It is bound by memory, so it is all float32: each job reflects and attends a chunk of the cache."""

from __future__ import annotations

import math
from typing import Any

from tinygrad import Tensor, dtypes

import tinytk as tk

from ..attention.tiles import head_span
from ..checks import shape_of
from .forward import per_head

_KEYS, _CHUNKS = 64, 32  # of a job, and of one step of the merge
PEAK, TOTAL, GATE = range(3)  # the planes of `stats`


def step(
    q: Tensor,
    k: Tensor,
    w: Tensor,
    beta: Tensor,
    key_cache: Tensor,
    values: Tensor,
    g: Tensor | None,
    position: Tensor,
    *,
    scale: float,
) -> tuple[Tensor, Tensor]:
    (_, _, capacity, value_dim) = shape_of(values)
    chunks = -(-capacity // _KEYS)
    new_cache, sums, stats = path_step(
        tk.Output.like(key_cache, dtype=dtypes.float32),
        per_head(q, chunks, value_dim),
        per_head(q, 3, chunks),
        q,
        k,
        w,
        beta,
        key_cache,
        values,
        g,
        position,
        scale=scale,
    )
    return path_step_merge(tk.Output.like(q, shape=(*q.shape[:3], value_dim)), sums, stats, position)[0], new_cache


def _position(ker: tk.Block, position: tk.Global, batch: Any, capacity: int) -> tk.Scalar:
    return ker.let(tk.minimum(tk.maximum(position[batch if position.shape[0] > 1 else 0].item(), 0), capacity - 1))


@tk.kernel(independent=2)
def path_step(
    ker: tk.Block,
    new_cache: tk.Global,
    sums: tk.Global,
    stats: tk.Global,
    q: tk.Global,
    k: tk.Global,
    w: tk.Global,
    beta: tk.Global,
    key_cache: tk.Global,
    values: tk.Global,
    g: tk.Global | None,
    position: tk.Global,
    *,
    scale: float,
) -> None:
    """A chunk's logits count only the gates up to its own end. `stats` gets its largest, its sum of weights, and its sum of gates."""
    (batches, key_heads, capacity, _), dims, value_dims = key_cache.shape, head_span(k), head_span(values)
    group = q.shape[1] // key_heads
    ker.launch(8)

    for batch, key_head, chunk in ker.work(batches, key_heads, sums.shape[2], persistent=False):
        now, rows, token = (
            _position(ker, position, batch, capacity),
            tk.Span(chunk * _KEYS, _KEYS),
            (batch, key_head, slice(1), dims),
        )
        keys = ker.load(key_cache[batch, key_head, :now][rows, dims], wide=True) * 1.0
        keys -= (keys * w[token]).sum(1) * beta[batch, key_head, 0].item() * w[token]
        keys.assign(tk.where(rows.indices == now, k[token], keys))
        new_cache[batch, key_head, rows, dims] = keys
        with ker.when(rows.start <= now):
            seen = ker.load(values[batch, key_head, : now + 1][rows, value_dims], wide=True)
            for member in ker.range(group):
                head = key_head * group + member
                logits, gate_sum = (keys * q[batch, head, :1, dims]).sum(1), ker.zeros(1, 1)
                if g is not None:
                    later = logits.cast(dtypes.float32).assign(
                        g[batch, head, : now + 1][tk.Span(rows.start + 1, _KEYS)]
                    )
                    logits += later.cumsum(0, reverse=True)
                    gate_sum = later.sum(0) * scale
                logits = tk.where(rows.indices <= now, logits * scale, -math.inf)
                peak = logits.max(0)
                weights = tk.exp(logits - peak)
                sums[batch, head, chunk, None, value_dims] = (seen * weights).sum(0)
                for plane, value in ((PEAK, peak), (TOTAL, weights.sum(0)), (GATE, gate_sum)):
                    stats[batch, head, plane, tk.Span(chunk, 1)] = value


@tk.kernel(independent=2)
def path_step_merge(ker: tk.Block, o: tk.Global, sums: tk.Global, stats: tk.Global, position: tk.Global) -> None:
    """Joins the chunks' softmaxes from the newest back, adding to each the gates of those after it."""
    value_dims = head_span(o)
    for batch, head in ker.work(*o.shape[:2], persistent=False):
        count = _position(ker, position, batch, sums.shape[2] * _KEYS) // _KEYS + 1
        found, out = stats[batch, head, :, :count], ker.zeros(_CHUNKS, value_dims.size, wide=True)
        peak, total, gate_sum = ker.full(1, 1, -math.inf), ker.zeros(1, 1), ker.zeros(1, 1)
        for span in ker.range(tk.blocks(count, _CHUNKS).reversed()):
            later = ker.load(found[GATE, tk.Span(span.start + 1, _CHUNKS)], wide=True)
            peaks = tk.where(
                span.indices < count, later.cumsum(0, reverse=True) + gate_sum + found[PEAK, span], -math.inf
            )
            highest = tk.maximum(peak, peaks.max(0))
            shares, decay = tk.exp(peaks - highest), tk.exp(peak - highest)
            out.assign(out * decay + ker.load(sums[batch, head, :count][span, value_dims], wide=True) * shares)
            total.assign(total * decay + (shares * found[TOTAL, span]).sum(0))
            peak.assign(highest)
            gate_sum += later.sum(0)
        o[batch, head, :1, value_dims] = out.sum(0) / total
