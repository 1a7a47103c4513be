"""One token of generation, as split-K decoding. It is bound by memory, so it is all float32."""

from __future__ import annotations

import math
from typing import Generic, NamedTuple

from tinygrad import Tensor, dtypes

import tinytk as tk

from ..attention.tiles import head_span
from ..sizes import ceildiv, clamped, is_one
from .groups import T, Tokens, per_head
from .tree import group_size, query_heads

_KEYS = 64  # of a chunk
_CHUNKS = 32  # of one step of the merge
_RUNTIME = {"*": (0, 2), "partials.stats": (0, 3)}
_PEAK, _TOTAL, _GATE = range(3)  # the planes of `Partials.stats`


class Cache(NamedTuple, Generic[T]):
    """The carried keys before the new tokens, and the values and gates up to and including them."""

    keys: T
    values: T
    g: T | None


class Partials(NamedTuple, Generic[T]):
    """Each chunk's own softmax, whose logits count only the gates up to that chunk's end."""

    sums: T  # of the weighted values
    stats: T  # the largest logit, the sum of the weights, and the scaled sum of the gates


def step(token: Tokens[Tensor], cache: Cache[Tensor], position: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """The output, and the next key cache."""
    q = token.q
    _, _, capacity, value_dim = cache.values.shape
    chunks = ceildiv(capacity, _KEYS)
    new_keys, partials = path_step(
        tk.Output.like(cache.keys, dtype=dtypes.float32),
        Partials(sums=per_head(q, chunks, value_dim), stats=per_head(q, 3, chunks)),
        token,
        cache,
        position,
        scale=scale,
    )
    (o,) = path_step_merge(tk.Output.like(q, shape=(*q.shape[:3], value_dim)), partials, position)
    return o, new_keys


def clamped_position(ker: tk.Block, position: tk.Global, batch: tk.Scalar, last: tk.Int) -> tk.Scalar:
    given = position[0 if is_one(position.shape[0]) else batch].item()
    return ker.let(clamped(given, 0, last))


@tk.kernel(independent=2, runtime=_RUNTIME)
def path_step(
    ker: tk.Block,
    new_keys: tk.Global,
    partials: Partials[tk.Global],
    token: Tokens[tk.Global],
    cache: Cache[tk.Global],
    position: tk.Global,
    *,
    scale: float,
) -> None:
    """keys -= beta (keys . w) w, and k joins them at `position`. Key j's logit is scale (q . key + g_{j+1} + ...).

    A job reflects one chunk of the cache, then attends to it for each of the group's query heads.
    """
    batches, key_heads, capacity, _ = cache.keys.shape
    dims = head_span(token.k)
    value_dims = head_span(cache.values)
    ker.launch(8)

    for batch, key_head, chunk in ker.work(batches, key_heads, partials.sums.shape[2], persistent=False):
        now = clamped_position(ker, position, batch, capacity - 1)
        rows = tk.Span(chunk * _KEYS, _KEYS)
        w = token.w[batch, key_head, :1, dims]
        keys = ker.load(cache.keys[batch, key_head, :now][rows, dims], wide=True) * 1.0
        keys -= (keys * w).sum(1) * token.beta[batch, key_head, 0].item() * w
        keys.assign(tk.where(rows.indices == now, token.k[batch, key_head, :1, dims], keys))
        new_keys[batch, key_head, rows, dims] = keys

        with ker.when(rows.start <= now):
            values = ker.load(cache.values[batch, key_head, : now + 1][rows, value_dims], wide=True)
            for head in query_heads(ker, key_head, group_size(token.q, token.k)):
                scores = (keys * token.q[batch, head, :1, dims]).sum(1)
                if cache.g is None:
                    gate_sum = ker.zeros(1, 1)
                else:
                    following = scores.like(cache.g[batch, head, : now + 1][tk.Span(rows.start + 1, _KEYS)])
                    scores += following.cumsum(0, reverse=True)
                    gate_sum = following.sum(0) * scale
                logits = tk.where(rows.indices <= now, scores * scale, -math.inf)
                peak = logits.max(0)
                weights = tk.exp(logits - peak)
                partials.sums[batch, head, chunk, None, value_dims] = (values * weights).sum(0)
                for plane, statistic in (_PEAK, peak), (_TOTAL, weights.sum(0)), (_GATE, gate_sum):
                    partials.stats[batch, head, plane, tk.Span(chunk, 1)] = statistic


@tk.kernel(independent=2, runtime=_RUNTIME)
def path_step_merge(ker: tk.Block, o: tk.Global, partials: Partials[tk.Global], position: tk.Global) -> None:
    """o = sum(share * sums) / sum(share * total), where a chunk's share is exp(its peak + the later chunks' gates).

    A job is one head. It runs an online softmax over the chunks, from the newest back.
    """
    value_dims = head_span(o)
    capacity = partials.sums.shape[2] * _KEYS

    for batch, head in ker.work(*o.shape[:2], persistent=False):
        count = clamped_position(ker, position, batch, capacity - 1) // _KEYS + 1
        stats = partials.stats[batch, head, :, :count]
        sums = partials.sums[batch, head, :count]
        out = ker.zeros(_CHUNKS, value_dims.size, wide=True)
        peak = ker.full(1, 1, -math.inf)
        total = ker.zeros(1, 1)
        gate_sum = ker.zeros(1, 1)
        for span in ker.range(tk.blocks(count, _CHUNKS).reversed()):
            following = ker.load(stats[_GATE, tk.Span(span.start + 1, _CHUNKS)], wide=True)
            later_gates = following.cumsum(0, reverse=True) + gate_sum
            peaks = tk.where(span.indices < count, later_gates + stats[_PEAK, span], -math.inf)
            highest = tk.maximum(peak, peaks.max(0))
            shares = tk.exp(peaks - highest)
            decay = tk.exp(peak - highest)
            out.assign(out * decay + ker.load(sums[span, value_dims], wide=True) * shares)
            total.assign(total * decay + (shares * stats[_TOTAL, span]).sum(0))
            peak.assign(highest)
            gate_sum += following.sum(0)
        o[batch, head, :1, value_dims] = out.sum(0) / total
