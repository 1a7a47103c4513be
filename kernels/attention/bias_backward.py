"""The gradients of the bias and of the sinks. Each is a kernel of its own, which runs only if it is used."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TypeAlias

import tinytk as tk

from ..sizes import is_one
from . import work
from .backward import operand_dtype
from .jobs import Jobs
from .patches import recomputed
from .scores import Patch, Scores
from .scoring import Scoring
from .softmax_backward import SoftmaxGradient
from .tensors import WHOLE, Inputs, runtime_axes

_Axis: TypeAlias = tk.Blocks | tk.Int
_SINK_TERMS = 1024  # summed at a time


@tk.kernel(
    independent=2,
    whole=WHOLE,
    runtime=runtime_axes(stats=(0, 3), bias_grad=(0, 2, 3)),
    operations=work.products(1, 1),
)
def attention_bias_backward(
    ker: tk.Block,
    bias_grad: tk.Global,
    do: tk.Global,
    stats: tk.Global,
    inputs: Inputs[tk.Global],
    cu_seqlens: tk.Global | None,
    *,
    scoring: Scoring,
) -> None:
    """bias_grad = p * (dp - delta), summed over the axes along which the bias is broadcast.

    A job owns a tile of `bias_grad`. It loops over those axes, and computes each patch of scores again.
    """
    q, k, bias = inputs.q, inputs.k, inputs.mask
    assert bias is not None
    dtype = operand_dtype(ker.target, scoring, inputs, do)
    size = ker.choose(64, 32, 16)
    jobs = Jobs(ker, scoring, inputs, cu_seqlens)
    axes: list[_Axis] = [jobs.sequence_count, q.shape[1], tk.blocks(q.shape[2], size), tk.blocks(k.shape[2], size)]
    summed = [axis if is_one(extent) else None for axis, extent in zip(axes, bias.shape, strict=True)]
    owned = [1 if is_one(extent) else axis for axis, extent in zip(axes, bias.shape, strict=True)]

    for batch, head, rows, cols in ker.work(*owned):
        total = ker.zeros(size, size)
        for scores, patch in _patches(ker, jobs, summed, (batch, head, rows, cols)):
            with ker.when(scores.overlaps(patch)):
                softmax = SoftmaxGradient(scores, stats)
                _, logit_grads, unhooked = softmax.of_logits(*recomputed(scores, softmax, patch, do, dtype))
                total += softmax.through(scoring.score_mod, logit_grads, unhooked.score_mod, patch)
        _store_summed(bias_grad[batch, head], rows, cols, total)


def _patches(
    ker: tk.Block, jobs: Jobs, summed: list[_Axis | None], job: tuple[tk.Scalar, tk.Scalar, tk.Span, tk.Span]
) -> Iterator[tuple[Scores, Patch]]:
    """Those that add to a job's tile: a loop over each summed axis, at the job's own place along the others."""
    numbers, heads, row_blocks, col_blocks = summed
    own_number, own_head, own_rows, own_cols = job
    for number in [own_number] if numbers is None else ker.range(numbers):
        for head in [own_head] if heads is None else ker.range(heads):
            for rows in [own_rows] if row_blocks is None else ker.range(row_blocks):
                for cols in [own_cols] if col_blocks is None else ker.range(col_blocks):
                    scores = jobs.scores(number, head)
                    rows_in_sequence = tk.Span(rows.start - scores.queries.tokens.start, rows.size)
                    cols_in_sequence = tk.Span(cols.start - scores.keys.tokens.start, cols.size)
                    yield scores, Patch(rows_in_sequence, cols_in_sequence)


def _store_summed(matrix: tk.Global, rows: tk.Span, cols: tk.Span, tile: tk.RegisterTile) -> None:
    """Sums the tile along each axis on which `matrix` has size 1."""
    height, width = matrix.shape
    if is_one(height):
        tile = tile.sum(0)
    if is_one(width):
        tile = tile.sum(1)
    matrix[slice(1) if is_one(height) else rows, slice(1) if is_one(width) else cols] = tile


@tk.kernel(independent=2, runtime=(0, 2))
def attention_sink_backward(ker: tk.Block, sink_grad: tk.Global, terms: tk.Global) -> None:
    """sink_grad = the sum of `attention_prepare`'s terms over the batch and the queries. A job is one head."""
    batches, heads, length = terms.shape
    for head in ker.work(heads, persistent=False):
        total = ker.zeros(1, _SINK_TERMS, wide=True)
        for batch in ker.range(batches):
            for rows in ker.range(tk.blocks(length, _SINK_TERMS)):
                total += terms[batch, head, None, rows]
        sink_grad[0, head] = total.sum(1)
