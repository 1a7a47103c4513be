"""A language model's ops, each on tinytk's kernels: the shipped ones, and the three small ones around them.

plain.py has their twins.
"""

from __future__ import annotations

import math
from typing import Generic, NamedTuple, TypeVar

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

T = TypeVar("T")

EPSILON = 1e-6
_ROWS = 4  # tokens a tile


def _whole_row(x: tk.Global) -> tk.Span:
    return tk.Span(0, round_up(x.shape[-1], 256 if x.shape[-1] > 128 else 32))


# ---- the embedding ----


@tk.kernel(independent=1)
def gather(ker: tk.Block, out: tk.Global, table: tk.Global, tokens: tk.Global) -> None:
    """out[t] = table[tokens[t]], with a block for each token."""
    cols = _whole_row(out)
    for batch, time in ker.work(*tokens.shape, persistent=False):
        token = tokens[batch, time].item()
        out[batch, time, None, cols] = ker.load(table[0, token, None, cols], wide=4)


@tk.kernel(independent=1)
def scatter(ker: tk.Block, table_grad: tk.Global, grad: tk.Global, tokens: tk.Global) -> None:
    """table_grad[tokens[t]] += grad[t], with a block for each token. Tokens repeat, so the sum is atomic."""
    cols = _whole_row(grad)
    for batch, time in ker.work(*tokens.shape, persistent=False):
        token = tokens[batch, time].item()
        table_grad[0, token, None, cols].atomic_add(ker.load(grad[batch, time, None, cols], wide=4))


class Lookup(NamedTuple):
    tokens: Tensor
    table_shape: tuple[int, ...]


@tk.op
def embed(table: Tensor, tokens: Tensor) -> tuple[Tensor, Lookup]:
    """table[tokens], for tokens [batch, time]."""
    # A batch axis of size 1 lets every device read the table, and sums its gradient over them.
    (out,) = gather(tk.Output((*tokens.shape, table.shape[1]), table.dtype), table[None], tokens)
    return out, Lookup(tokens, table.max_shape)


@embed.gradient
def _embed_gradient(grad: Tensor, saved: Lookup) -> dict[str, Tensor]:
    zeros = tk.Output((1, *saved.table_shape), dtypes.float32, zeroed=True)
    (table_grad,) = scatter(zeros, grad, saved.tokens)
    return {"table": table_grad.squeeze(0)}


# ---- the residual sum and RMS norm ----


class Normed(NamedTuple, Generic[T]):
    total: T  # stream + update
    out: T  # its norm


class NormInputs(NamedTuple, Generic[T]):
    stream: T
    update: T | None
    gain: T


@tk.kernel(independent=1)
def norm_forward(ker: tk.Block, results: Normed[tk.Global], inputs: NormInputs[tk.Global]) -> None:
    """total = stream + update, and out = total / rms(total) * gain. A block holds a few whole rows."""
    batches, length, width = inputs.stream.shape
    cols = _whole_row(inputs.stream)
    for batch, rows in ker.work(batches, tk.blocks(length, _ROWS), persistent=False):
        here = batch, rows, cols
        stream = ker.load(inputs.stream[here], wide=4)
        total = stream if inputs.update is None else stream + inputs.update[here]
        results.total[here] = total
        rms = tk.sqrt((total * total).sum(1) / width + EPSILON)
        results.out[here] = total / rms * inputs.gain[:, cols]


@tk.kernel(independent=1)
def norm_backward(
    ker: tk.Block,
    grads: NormInputs[tk.Global],
    total_grad: tk.Global | None,
    out_grad: tk.Global,
    total: tk.Global,
    gain: tk.Global,
) -> None:
    """With unit = total / rms and dunit = out_grad * gain:

        dstream = dupdate = (dunit - unit * mean(unit * dunit)) / rms + total_grad
        dgain = the sum over tokens of out_grad * unit

    A block sums dgain over several tiles of rows before it adds that atomically.
    """
    batches, length, width = total.shape
    cols = _whole_row(total)
    for batch, part in ker.work(batches, tk.blocks(length, 4 * _ROWS), persistent=False):
        gain_terms = ker.zeros(_ROWS, cols.size, wide=4)
        for rows in ker.range(tk.blocks(part.stop, _ROWS, start=part.start)):
            here = batch, rows, cols
            x = ker.load(total[here], wide=4)
            upstream = ker.load(out_grad[here], wide=4)
            passed = 0.0 if total_grad is None else ker.load(total_grad[here], wide=4)
            inverse_rms = 1 / tk.sqrt((x * x).sum(1) / width + EPSILON)
            unit = x * inverse_rms
            unit_grad = upstream * gain[:, cols]
            gain_terms += upstream * unit
            x_grad = (unit_grad - unit * ((unit * unit_grad).sum(1) / width)) * inverse_rms + passed
            grads.stream[here] = x_grad
            if grads.update is not None:
                grads.update[here] = x_grad
        grads.gain[:, cols].atomic_add(gain_terms.sum(0))


class NormSaved(NamedTuple):
    total: Tensor
    gain: Tensor
    update_dtype: DType | None  # None without an update


@tk.op
def _add_and_norm(
    stream: Tensor, update: Tensor | None, gain: Tensor, *, dtype: DType
) -> tuple[Normed[Tensor], NormSaved]:
    outputs = Normed(total=tk.Output(stream.shape, stream.dtype), out=tk.Output(stream.shape, dtype))
    (results,) = norm_forward(outputs, NormInputs(stream, update, gain))
    return results, NormSaved(results.total, gain, None if update is None else update.dtype)


@_add_and_norm.gradient
def _norm_gradient(grads: Normed[Tensor | None], saved: NormSaved, *, dtype: DType) -> dict[str, Tensor | None]:
    total, gain, update_dtype = saved
    outputs = NormInputs(
        stream=tk.Output.like(total),
        update=None if update_dtype is None else tk.Output.like(total, dtype=update_dtype),
        gain=tk.Output(gain.shape, dtypes.float32, zeroed=True),
    )
    out_grad = total.zeros_like() if grads.out is None else grads.out
    (found,) = norm_backward(outputs, grads.total, out_grad, total, gain)
    return {"stream": found.stream, "update": found.update, "gain": found.gain}


def add_and_norm(stream: Tensor, update: Tensor | None, gain: Tensor, dtype: DType) -> Normed[Tensor]:
    """stream + update, [batch, time, width], and its RMS norm in `dtype`."""
    return _add_and_norm(stream, update, gain[None], dtype=dtype)


# ---- the loss ----

_TOKENS, _CLASSES = 16, 256


class Predictions(NamedTuple, Generic[T]):
    lse: T  # each token's log-sum-exp of its logits
    logits: T
    targets: T


@tk.kernel(independent=1)
def entropy_forward(ker: tk.Block, losses: tk.Global, lse: tk.Global, logits: tk.Global, targets: tk.Global) -> None:
    """loss = lse - logits[target]. A block sweeps the classes of a few tokens, with an online softmax."""
    batches, length, classes = logits.shape
    for batch, rows in ker.work(batches, tk.blocks(length, _TOKENS), persistent=False):
        total = ker.zeros(_TOKENS, _CLASSES, wide=True).sum(1)  # a column, laid out as the tiles' row sums are
        peak = total.like(-math.inf)
        picked = total.like(0)
        wanted = total.cast(dtypes.int32).assign(targets[batch, rows])
        for cols in ker.range(tk.blocks(classes, _CLASSES)):
            tile = tk.where(classes > cols.indices.T, ker.load(logits[batch, rows, cols], wide=True), -math.inf)
            highest = tk.maximum(peak, tile.max(1))
            total.assign(total * tk.exp(peak - highest) + tk.exp(tile - highest).sum(1))
            peak.assign(highest)
            at_target = tk.apply(lambda x, col, target: tk.where(col == target, x, 0.0), tile, cols.indices.T, wanted)
            picked += at_target.sum(1)
        logsumexp = peak + tk.log(total)
        lse[batch, rows] = logsumexp
        losses[batch, rows] = logsumexp - picked


@tk.kernel(independent=1)
def entropy_backward(ker: tk.Block, logit_grads: tk.Global, grad: tk.Global, saved: Predictions[tk.Global]) -> None:
    """dlogits = (softmax(logits) - one_hot(target)) * grad. Element-wise, with a block for each tile."""
    batches, length, classes = saved.logits.shape
    jobs = batches, tk.blocks(length, _TOKENS), tk.blocks(classes, _CLASSES)
    for batch, rows, cols in ker.work(*jobs, persistent=False):
        chances = tk.exp(ker.load(saved.logits[batch, rows, cols], wide=True) - saved.lse[batch, rows])
        wanted = saved.targets[batch, rows]
        errors = tk.apply(lambda p, col, target: tk.where(col == target, p - 1, p), chances, cols.indices.T, wanted)
        logit_grads[batch, rows, cols] = errors * grad[batch, rows]


@tk.op
def _token_losses(logits: Tensor, targets: Tensor) -> tuple[Tensor, Predictions[Tensor]]:
    per_token = tk.Output(targets.shape, dtypes.float32)
    losses, lse = entropy_forward(per_token, per_token, logits, targets)
    return losses, Predictions(lse, logits, targets)


@_token_losses.gradient
def _entropy_gradient(grad: Tensor, saved: Predictions[Tensor]) -> dict[str, Tensor]:
    (logit_grads,) = entropy_backward(tk.Output.like(saved.logits), grad, saved)
    return {"logits": logit_grads}


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """The mean over tokens, for logits [batch, time, classes]."""
    return _token_losses(logits, targets).mean()
