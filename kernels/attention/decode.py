"""A few queries against many keys. That is bound by memory, so the keys are split among blocks and the parts merged afterwards."""

from __future__ import annotations

import math
from dataclasses import replace

from tinygrad import Tensor, dtypes

import tinytk as tk

from ..checks import power_of_two_from
from .forward import attend, normalise
from .jobs import Jobs
from .scores import Scoring
from .tiles import decode_splits, decode_tiles, head_span, widest_head

MOST_QUERIES = 16
PEAK, TOTAL = range(2)


def in_parts(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, q_offset: Tensor | None, scoring: Scoring
) -> tuple[Tensor, Tensor] | None:
    """Each split's weighted values [B, H, Tq, splits, Dv] and statistics [B, H, Tq, splits, 2]; None where splitting gains nothing."""
    (batch, heads, length, dim), key_heads = q.shape, k.shape[1]
    if not isinstance(length, int) or length > MOST_QUERIES or 0 in q.shape:
        return None
    # The heads that share a key head become the rows of one tile, so that each key is read once for all of them.
    if grouped := length == 1 and heads != key_heads and not (key_heads == 1 and isinstance(q.device, tuple)):
        q, scoring = q.reshape(batch, key_heads, -1, dim), replace(scoring, shared_position=True)
        if mask is not None and mask.shape[1] != 1:
            mask = mask.reshape(mask.shape[0], key_heads, q.shape[2], mask.shape[3])
    splits = decode_splits(tk.target_for(q.device), q.max_shape[0] * q.max_shape[1], k.max_shape[2])
    if splits == 1 and not grouped:
        return None
    outputs = (tk.Output((*q.shape[:3], splits, last), dtypes.float32) for last in (v.shape[3], 2))
    values, stats = attention_parts(
        *outputs, *(x if x is None else x.detach() for x in (q, k, v, mask)), q_offset, scoring=scoring
    )
    return values.reshape(batch, heads, length, splits, -1), stats.reshape(batch, heads, length, splits, 2)


@tk.kernel(independent=2)
def attention_parts(
    ker: tk.Block,
    values: tk.Global,
    stats: tk.Global,
    q: tk.Global,
    k: tk.Global,
    v: tk.Global,
    mask: tk.Global | None,
    q_offset: tk.Global | None,
    *,
    scoring: Scoring,
) -> None:
    tile, splits = ker.choose(*decode_tiles(ker.target, widest_head(k, v), scoring.is_heavy(mask))), values.shape[3]
    ker.launch(tile.warps)
    jobs = Jobs(ker, scoring, q, k, mask, q_offset, None, None)
    for batch, head, rows, split in jobs.by_queries(tile.rows, splits):
        scores = jobs.scores(batch, head)
        seen, first = scores.seen, scores.seen.start // tile.cols * tile.cols
        share = (
            tk.blocks(seen.stop, tile.cols * splits, first).count * tile.cols
        )  # of what is in the cache now, so no block idles
        mine = slice(
            ker.let(tk.minimum(tk.maximum(first + split * share, seen.start), seen.stop)),
            ker.let(tk.minimum(first + (split + 1) * share, seen.stop)),
        )
        mine = slice(mine.start, ker.let(tk.where(mine.start < mine.stop, mine.stop, 0)))
        out, peak, total = attend(ker, tile, replace(scores, seen=mine), rows, q, k, v)
        values[batch, head, rows, split, head_span(v)] = out
        stats[batch, head, rows, split, PEAK], stats[batch, head, rows, split, TOTAL] = peak, total


@tk.kernel(independent=2, whole=["cu_seqlens"])
def attention_merge(
    ker: tk.Block,
    o: tk.Global,
    lse: tk.Global,
    lse_residue: tk.Global | None,
    q: tk.Global,
    k: tk.Global,
    v: tk.Global,
    mask: tk.Global | None,
    sinks: tk.Global | None,
    q_offset: tk.Global | None,
    cu_seqlens: None,
    seeds: None,
    values: tk.Global,
    stats: tk.Global,
    *,
    scoring: Scoring,
) -> None:
    """It takes all of attention_forward's arguments, though it reads few, so that it has the same gradient."""
    splits = tk.Span(0, power_of_two_from(values.shape[3]))
    for here in ker.work(*o.shape[:3], persistent=False):
        parts = ker.load(values[*here, splits, head_span(v)], wide=4)
        peaks = tk.where(splits.indices < values.shape[3], ker.load(stats[*here, splits, PEAK], wide=True), -math.inf)
        peak = peaks.max(0)
        weights = tk.exp(peaks - tk.where(peak == -math.inf, 0, peak))
        results = [None if x is None else x[*here, None] for x in (o, lse, lse_residue)]
        normalise(
            results,
            (parts * weights).sum(0),
            peak,
            (weights * stats[*here, splits, TOTAL]).sum(0),
            None if sinks is None else sinks[0, here[1]],
        )
