"""The gradient of a tensor that `score_mod` reads. It is a kernel of its own, which runs only if it is used."""

from __future__ import annotations

import tinytk as tk

from ..closed import add_at
from ..sizes import EVERY_AXIS, ceildiv
from . import work
from .backward import operand_dtype
from .jobs import Jobs
from .patches import recomputed
from .scores import Patch
from .scoring import COL, ROW, SCORE, Scoring
from .softmax_backward import SoftmaxGradient
from .tensors import WHOLE, Inputs, runtime_axes


@tk.kernel(
    independent=2, whole=WHOLE, runtime=runtime_axes(stats=(0, 3), grad=EVERY_AXIS), operations=work.products(1, 1)
)
def attention_closed_backward(
    ker: tk.Block,
    grad: tk.Global,
    do: tk.Global,
    stats: tk.Global,
    inputs: Inputs[tk.Global],
    cu_seqlens: tk.Global | None,
    *,
    scoring: Scoring,
    tensor: int,
) -> None:
    """grad[index] += p * (dp - delta) * the hook's derivative, for each score and each index at which it reads.

    A job walks one diagonal of patches. A relative position is the same all along it, so the terms that such an index
    reads add up in registers, and reach memory once.
    """
    assert scoring.score_mod is not None
    reads = scoring.score_mod.reads(tensor)
    dtype = operand_dtype(ker.target, scoring, inputs, do)
    roomy = [(64, 2)] if ker.target.overlaps_products else []
    size, occupancy = ker.choose(*roomy, (64, 1), (32, 1), (16, 1))
    ker.launch(4, occupancy=occupancy)
    jobs = Jobs(ker, scoring, inputs, cu_seqlens)
    down, across = ceildiv(inputs.q.shape[2], size), ceildiv(inputs.k.shape[2], size)

    for number, head, diagonal in ker.work(jobs.sequence_count, inputs.q.shape[1], down + across):
        scores, shift = jobs.scores(number, head), ker.let((diagonal - down) * size)
        softmax = SoftmaxGradient(scores, stats)
        totals = {read: ker.zeros(size, size) for read in reads if _is_relative(read)}
        is_visited = ker.variable(False)
        stop = tk.minimum(scores.query_count, scores.keys.length - shift)
        for rows in ker.range(tk.blocks(stop, size, tk.maximum(-shift, 0))):
            patch = Patch(rows, tk.Span(rows.start + shift, size))
            with ker.when(scores.overlaps(patch)):
                is_visited.assign(True)
                _, logit_grads, unhooked = softmax.of_logits(*recomputed(scores, softmax, patch, do, dtype))
                arguments = scores.hook_arguments(patch, unhooked.score_mod)
                for read in reads:
                    terms = softmax.times(read.derivative, logit_grads, unhooked.score_mod, patch)
                    if read in totals:
                        totals[read].assign(totals[read] + terms)
                    else:
                        add_at(ker, grad, read.key(arguments, scores.closed.score), terms)
        with ker.when(is_visited):
            arguments = scores.hook_arguments(Patch(tk.Span(0, size), tk.Span(shift, size)))
            for read, total in totals.items():
                add_at(ker, grad, read.key(arguments, scores.closed.score), total)


def _is_relative(read: tk.Read) -> bool:
    return all(index.uses_only_difference(ROW, COL) and not index.uses(SCORE) for index in read.indices)
