"""Backward's inner loop, in three schedules. Like forward's, it knows nothing of masks, so PaTH shares it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import tinytk as tk

from ..sizes import clamped
from .sweeps import Steps, pipeline, stream
from .tiles import Tiles

# From k @ q.T, v @ do.T, the queries' span and their statistics, to p.T and ds.T. All are keys by queries.
SoftmaxBackward: TypeAlias = Callable[
    [tk.RegisterTile, tk.RegisterTile, tk.Span, Sequence[tk.Tile]], tuple[tk.RegisterTile, tk.RegisterTile]
]

_COPIES = 3  # of ds in ping-pong: one being written, one being read, and one whose product may still be running


class KeyBlock(NamedTuple):
    """What stays on the chip while backward sweeps the queries."""

    keys: tk.SharedTile
    values: tk.SharedTile
    key_grads: tk.RegisterTile
    value_grads: tk.RegisterTile


class Queries(NamedTuple):
    """What backward sweeps. The first axis of each is the queries."""

    q: tk.Global
    do: tk.Global
    stats: Sequence[tk.Global]  # vectors, such as the log-sum-exp
    dq_sum: tk.Global | None  # added to atomically


class _Step(NamedTuple):
    rows: tk.Span
    q: tk.SharedTile
    do: tk.SharedTile
    weights: tk.RegisterTile  # p.T, in the operands' dtype
    score_grads: tk.RegisterTile  # ds.T, the same
    release_do: Callable[[], None]  # as soon as its last product has started


def sweep_queries(
    ker: tk.Block, tile: Tiles, held: KeyBlock, queries: Queries, blocks: Steps, softmax_backward: SoftmaxBackward
) -> None:
    """For each of `blocks` of queries:  dv += p.T @ do,  dk += ds.T @ q,  and if there is a `dq_sum`,  dq += ds @ k.

    Scores are held keys by queries, so that they are the left operand of dv's and dk's products as they stand.
    `softmax_backward` therefore gets each statistic as a row.
    """
    in_turns = tile.skewed and queries.dq_sum is not None
    steps = _steps(ker, tile, held, queries, blocks, softmax_backward, in_turns=in_turns)
    if in_turns:
        _ping_pong(ker, tile, held, queries, steps)
    elif ker.target.overlaps_products and tile.cols < 16 * tile.warps:
        _through_shared_memory(ker, tile, held, queries, steps)
    else:
        _in_lockstep(ker, held, queries, steps)


def _steps(
    ker: tk.Block,
    tile: Tiles,
    held: KeyBlock,
    queries: Queries,
    blocks: Steps,
    softmax_backward: SoftmaxBackward,
    *,
    in_turns: bool,
) -> Iterator[_Step]:
    """The loop, with the first two products of each step."""
    out_grads = stream(ker, blocks, queries.do, stages=1) if tile.lean else None
    sources = (queries.q,) if tile.lean else (queries.q, queries.do)
    for rows, loaded in pipeline(ker, blocks, *sources, *queries.stats, stages=tile.stages):
        q, stats = loaded[0], loaded[len(sources) :]
        with ker.turn() if in_turns else contextlib.nullcontext():
            products = ker.mma(held.keys, q.T)
            do = loaded[1] if out_grads is None else out_grads.take()
            weight_grads = ker.mma(held.values, do.T)
        weights, score_grads = softmax_backward(products, weight_grads, rows, [column.T for column in stats])
        score_grads = score_grads.cast(q.dtype)
        release_do = (lambda: None) if out_grads is None else out_grads.release
        yield _Step(rows, q, do, weights.cast(do.dtype), score_grads, release_do)


def _in_lockstep(ker: tk.Block, held: KeyBlock, queries: Queries, steps: Iterator[_Step]) -> None:
    """dq's product needs every warp's part of ds, so all meet once a step."""
    for rows, q, do, weights, score_grads, release_do in steps:
        ker.mma(weights, do, into=held.value_grads)
        shared_grads = None if queries.dq_sum is None else ker.share(score_grads)
        release_do()  # right after that barrier, it needs none of its own
        query_grads = None if shared_grads is None else ker.mma(shared_grads.T, held.keys)
        ker.mma(score_grads, q, into=held.key_grads)  # runs while dq is added
        if queries.dq_sum is not None and query_grads is not None:
            queries.dq_sum[rows].atomic_add(query_grads)


def _ping_pong(ker: tk.Block, tile: Tiles, held: KeyBlock, queries: Queries, steps: Iterator[_Step]) -> None:
    """Warpgroups take turns, so that one's softmax runs beside the other's products.

    dq runs a step behind. By then the other group has stored its part of ds and passed a turn, so they never meet.
    """
    dq_sum = queries.dq_sum
    assert dq_sum is not None and not tile.lean  # nothing here would release a lean tile's do
    copies = ker.shared(_COPIES * tile.cols, tile.rows, queries.q.dtype)
    copy, last_row = ker.variable(0), ker.variable(-1)

    def last_grads() -> tk.SharedTile:
        return copies[tk.Span(clamped(+copy, 0, _COPIES - 1) * tile.cols, tile.cols)]

    def last_sums() -> tk.Global:
        """A start that might be negative would need a second kind of store, since TMA cannot make that one."""
        return dq_sum[tk.Span(tk.maximum(+last_row, 0), tile.rows)]

    ker.sync()  # an earlier sweep may still be reading
    last_grads().store(ker.zeros(tile.cols, tile.rows, queries.q.dtype))
    for rows, q, do, weights, score_grads, _ in steps:
        earlier_grads = last_grads()
        copy.assign(tk.where(copy == _COPIES - 1, 0, copy + 1))
        last_grads().store(score_grads)
        with ker.turn():
            query_grads = ker.mma(earlier_grads.T, held.keys)
            ker.mma(weights, do, into=held.value_grads)
            ker.mma(score_grads, q, into=held.key_grads)
        with ker.when(last_row >= 0):
            last_sums().atomic_add(query_grads)
        last_row.assign(rows.start)

    ker.sync()
    with ker.when(last_row >= 0):
        last_sums().atomic_add(ker.mma(last_grads().T, held.keys))


def _through_shared_memory(
    ker: tk.Block, tile: Tiles, held: KeyBlock, queries: Queries, steps: Iterator[_Step]
) -> None:
    """With too few keys for each warp to have its own, warps divide the queries, and all need the whole of p and ds."""
    weights, score_grads = (ker.shared(tile.cols, tile.rows, queries.q.dtype) for _ in range(2))
    for step in steps:
        ker.sync()  # every warp is done with the last step's
        weights.store(step.weights)
        score_grads.store(step.score_grads)
        ker.sync()
        ker.mma(weights, step.do, into=held.value_grads)
        query_grads = None if queries.dq_sum is None else ker.mma(score_grads.T, held.keys)
        ker.mma(score_grads, step.q, into=held.key_grads)
        step.release_do()
        if queries.dq_sum is not None and query_grads is not None:
            queries.dq_sum[step.rows].atomic_add(query_grads)
