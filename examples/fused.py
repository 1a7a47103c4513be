"""A language model's ops, each as a tinytk kernel: the shipped ones, and the three small ones around them. plain.py has their twins."""

from __future__ import annotations

import math
from collections.abc import Mapping

from tinygrad import Tensor, dtypes
from tinygrad.dtype import DType
from tinygrad.helpers import round_up

import tinytk as tk
from tinytk.kernels import flash_attention, hgrn, linear_attention, matmul, path_attention, swiglu

__all__ = [
    "add_and_norm",
    "cross_entropy",
    "embed",
    "flash_attention",
    "hgrn",
    "linear_attention",
    "matmul",
    "path_attention",
    "swiglu",
]

EPSILON = 1e-6
_ROWS = 4  # tokens a tile


def _whole_row(x: tk.Global) -> tk.Span:
    return tk.Span(0, round_up(x.shape[-1], 256 if x.shape[-1] > 128 else 32))


# ---- the embedding ----


@tk.kernel(independent=1)
def gather(ker: tk.Block, out: tk.Global, table: tk.Global, tokens: tk.Global) -> None:
    for batch, time in ker.work(*tokens.shape, persistent=False):
        out[batch, time, None, _whole_row(out)] = ker.load(
            table[0, tokens[batch, time].item(), None, _whole_row(out)], wide=4
        )


@tk.kernel(independent=1)
def scatter(ker: tk.Block, table_grad: tk.Global, grad: tk.Global, tokens: tk.Global) -> None:
    for batch, time in ker.work(*tokens.shape, persistent=False):
        table_grad[0, tokens[batch, time].item(), None, _whole_row(grad)].atomic_add(
            ker.load(grad[batch, time, None, _whole_row(grad)], wide=4)
        )


@gather.gradient
def _gather_gradient(grads: Mapping[str, Tensor], out: Tensor, table: Tensor, tokens: Tensor) -> dict[str, Tensor]:
    return {"table": scatter(tk.Output(table.shape, dtypes.float32, zeroed=True), grads["out"], tokens)[0]}


def embed(table: Tensor, tokens: Tensor) -> Tensor:
    """table[tokens], for tokens [batch, time]."""
    return gather(tk.Output((*tokens.shape, table.shape[1]), table.dtype), table[None], tokens)[0]


# ---- the residual sum and RMS norm ----


@tk.kernel(independent=1)
def norm_forward(
    ker: tk.Block, total: tk.Global, out: tk.Global, stream: tk.Global, update: tk.Global | None, gain: tk.Global
) -> None:
    cols = _whole_row(out)
    for batch, rows in ker.work(out.shape[0], tk.blocks(out.shape[1], _ROWS), persistent=False):
        x = ker.load(stream[batch, rows, cols], wide=4)
        total[batch, rows, cols] = x = x if update is None else x + update[batch, rows, cols]
        out[batch, rows, cols] = x / tk.sqrt((x * x).sum(1) / out.shape[2] + EPSILON) * gain[:, cols]


@tk.kernel(independent=1)
def norm_backward(
    ker: tk.Block,
    stream_grad: tk.Global,
    gain_grad: tk.Global,
    update_grad: tk.Global | None,
    total_grad: tk.Global | None,
    out_grad: tk.Global,
    total: tk.Global,
    gain: tk.Global,
) -> None:
    (batches, length, width), cols = total.shape, _whole_row(total)
    for batch, part in ker.work(batches, tk.blocks(length, 4 * _ROWS), persistent=False):
        gain_terms = ker.zeros(_ROWS, cols.size, wide=4)
        for rows in ker.range(tk.blocks(part.stop, _ROWS, start=part.start)):
            x, upstream = (ker.load(source[batch, rows, cols], wide=4) for source in (total, out_grad))
            passed = 0.0 if total_grad is None else ker.load(total_grad[batch, rows, cols], wide=4)
            inverse = 1 / tk.sqrt((x * x).sum(1) / width + EPSILON)
            unit, unit_grad = x * inverse, upstream * gain[:, cols]
            gain_terms += upstream * unit
            stream_grad[batch, rows, cols] = found = (
                unit_grad - unit * ((unit * unit_grad).sum(1) / width)
            ) * inverse + passed
            if update_grad is not None:
                update_grad[batch, rows, cols] = found
        gain_grad[:, cols].atomic_add(gain_terms.sum(0))


@norm_forward.gradient
def _norm_gradient(
    grads: Mapping[str, Tensor], total: Tensor, out: Tensor, stream: Tensor, update: Tensor | None, gain: Tensor
) -> dict[str, Tensor]:
    found = norm_backward(
        tk.Output.like(stream),
        tk.Output(gain.shape, dtypes.float32, zeroed=True),
        None if update is None else tk.Output.like(update),
        grads.get("total"),
        grads["out"],
        total,
        gain,
    )
    return dict(zip(("stream", "gain", "update"), found, strict=False))


def add_and_norm(stream: Tensor, update: Tensor | None, gain: Tensor, dtype: DType) -> tuple[Tensor, Tensor]:
    """stream + update, [batch, time, width], and its RMS norm in `dtype`."""
    total, out = norm_forward(
        tk.Output(stream.shape, stream.dtype), tk.Output(stream.shape, dtype), stream, update, gain[None]
    )
    return total, out


# ---- the loss ----

_TOKENS, _CLASSES = 16, 256


@tk.kernel(independent=1)
def entropy_forward(ker: tk.Block, losses: tk.Global, lse: tk.Global, logits: tk.Global, targets: tk.Global) -> None:
    batches, length, classes = logits.shape
    for batch, rows in ker.work(batches, tk.blocks(length, _TOKENS), persistent=False):
        total = ker.zeros(_TOKENS, _CLASSES, wide=True).sum(1)
        peak, picked, wanted = (
            total.like(-math.inf),
            total.like(0),
            total.cast(dtypes.int32).assign(targets[batch, rows]),
        )
        for cols in ker.range(tk.blocks(classes, _CLASSES)):
            tile = tk.where(classes > cols.indices.T, ker.load(logits[batch, rows, cols], wide=True), -math.inf)
            highest = tk.maximum(peak, tile.max(1))
            total.assign(total * tk.exp(peak - highest) + tk.exp(tile - highest).sum(1))
            peak.assign(highest)
            picked += tk.apply(
                lambda x, col, target: tk.where(col == target, x, 0.0), tile, cols.indices.T, wanted
            ).sum(1)
        lse[batch, rows] = logsumexp = peak + tk.log(total)
        losses[batch, rows] = logsumexp - picked


@tk.kernel(independent=1)
def entropy_backward(
    ker: tk.Block, logit_grads: tk.Global, grad: tk.Global, lse: tk.Global, logits: tk.Global, targets: tk.Global
) -> None:
    batches, length, classes = logits.shape
    for batch, rows, cols in ker.work(
        batches, tk.blocks(length, _TOKENS), tk.blocks(classes, _CLASSES), persistent=False
    ):
        chances = tk.exp(ker.load(logits[batch, rows, cols], wide=True) - lse[batch, rows])
        errors = tk.apply(
            lambda p, col, target: tk.where(col == target, p - 1, p), chances, cols.indices.T, targets[batch, rows]
        )
        logit_grads[batch, rows, cols] = errors * grad[batch, rows]


@entropy_forward.gradient
def _entropy_gradient(
    grads: Mapping[str, Tensor], losses: Tensor, lse: Tensor, logits: Tensor, targets: Tensor
) -> dict[str, Tensor]:
    return {"logits": entropy_backward(tk.Output.like(logits), grads["losses"], lse, logits, targets)[0]}


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """The mean over tokens, for logits [batch, time, classes]."""
    per_token = tk.Output(targets.shape, dtypes.float32)
    return entropy_forward(per_token, per_token, logits, targets)[0].mean()
