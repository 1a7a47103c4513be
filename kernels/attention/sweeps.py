"""Forward's inner loops. They know nothing of masks or of where tiles come from, so other ops share them."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol, TypeAlias

from tinygrad import dtypes
from tinygrad.dtype import DType

import tinytk as tk

from .tiles import Tiles

LOG2_E = math.log2(math.e)
_LARGEST_EXPONENT = 1024  # up to here, rounding an exponent to float32 moves its weight by under 1e-4

# From a block of scores and its keys' span, to the block as it should be used.
Adjust: TypeAlias = Callable[[tk.RegisterTile, tk.Span], tk.RegisterTile]


class Scattered(Protocol):
    """Tokens that no one window covers. It gives those of a span as several."""

    @property
    def dtype(self) -> DType: ...
    def __call__(self, tokens: tk.Span, /) -> list[tk.Global]: ...


class Listed(NamedTuple):
    """Blocks that are not consecutive."""

    count: tk.Int  # type: ignore[assignment]
    block: Callable[[tk.Int], tk.Span]


Steps: TypeAlias = tk.Blocks | Listed


class Operands(NamedTuple):
    """Forward's windows, each [tokens, dim] in the dtype of its product."""

    q: tk.Global | tk.SharedTile  # one block
    k: tk.Global | Scattered
    v: tk.Global | Scattered


def offset_for(peak: tk.RegisterTile, factor: float | tk.Scalar) -> tk.RegisterTile:
    """What to subtract from each row's logits before they are scaled: its peak if that is huge, and otherwise 0."""
    is_huge = tk.maximum(peak, -peak) > _LARGEST_EXPONENT / factor
    return tk.where(is_huge, peak, 0)


class OnlineSoftmax:
    """Each row's largest logit so far, and its sum of weights relative to that: exp2(factor * (logit - peak)).

    The peak lags until a weight would pass 2 ** `slack`, so that most steps rescale nothing. `unbounded` keeps the
    weights right for logits of any size, at the cost of a branch in each step.
    """

    def __init__(
        self, ker: tk.Block, tile: Tiles, factor: float | tk.Scalar, *, slack: int = 0, unbounded: bool = False
    ):
        self.factor = factor
        self._slack = slack
        self._unbounded = unbounded
        self.peak = ker.full(tile.rows, 1, -math.inf)
        self.total = ker.zeros(tile.rows, tile.cols).sum(1, partial=True)  # finish it with .sum(1)

    def step(self, logits: tk.RegisterTile) -> tuple[tk.RegisterTile, tk.RegisterTile]:
        """This block's weights, and the factor by which the earlier ones decay. It may overwrite `logits`."""
        peak = self._raised_peak(logits.max(1))
        shift = tk.where(peak == -math.inf, 0, peak)  # a row that has seen no key must not subtract two infinities
        decay = tk.exp2((self.peak - shift) * self.factor)
        weights = self._weights(logits, shift)
        self.peak.assign(peak)
        self.total.assign(self.total * decay + weights.sum(1, partial=True))
        return weights, decay

    def _raised_peak(self, highest: tk.RegisterTile) -> tk.RegisterTile:
        if not self._slack:
            return tk.maximum(self.peak, highest)
        return tk.where((highest - self.peak) * self.factor > self._slack, highest, self.peak)

    def _weights(self, logits: tk.RegisterTile, shift: tk.RegisterTile) -> tk.RegisterTile:
        if (
            isinstance(self.factor, float) and self.factor == LOG2_E
        ):  # subtracting first does not overflow on a bias near the lowest float
            return tk.exp2((logits - shift) * LOG2_E)
        if self._unbounded:  # below, only the shift's product is rounded, so huge ones would not cancel
            offset = offset_for(shift, self.factor)
            logits.shift(offset)
            shift = shift - offset
        return tk.exp2(logits * self.factor - shift * self.factor)  # one fused multiply-add for each score


def _rounded(ker: tk.Block, weights: tk.RegisterTile, dtype: DType) -> tk.RegisterTile:
    """Without an instruction for it, ties round up. A NaN may be lost, since the weights' total still has it."""
    if dtype != dtypes.bfloat16 or ker.target.rounds_to_bfloat16:
        return weights.cast(dtype)
    high_halves = (weights.bitcast(dtypes.uint32) + 0x8000) >> 16
    return high_halves.cast(dtypes.uint16).bitcast(dtype)


def spans(ker: tk.Block, steps: Steps, skipped: int = 0) -> Iterator[tk.Span]:
    """A loop."""
    if isinstance(steps, Listed):
        for step in ker.range(skipped, steps.count):
            yield steps.block(step)
    else:
        yield from ker.range(steps.skip(skipped) if skipped else steps)


def pipeline(ker: tk.Block, steps: Steps, *sources: tk.Global, stages: int) -> Iterator[tuple[tk.Span, Any]]:
    if isinstance(steps, Listed):
        for step, tiles in ker.pipeline(steps.count, *(_at_step(steps, x) for x in sources), stages=stages):
            yield steps.block(step), tiles
    else:
        yield from ker.pipeline(steps, *sources, stages=stages)


def stream(ker: tk.Block, steps: Steps, source: tk.Global | Scattered, stages: int) -> tk.Stream:
    if isinstance(steps, Listed):
        return ker.stream(steps.count, _at_step(steps, source), stages=stages)
    return ker.stream(steps, source, stages=stages)


def _at_step(steps: Listed, source: tk.Global | Scattered) -> Callable[[tk.Int], Any]:
    read = source.__getitem__ if isinstance(source, tk.Global) else source
    return lambda step: read(steps.block(step))


def _held(ker: tk.Block, tile: Tiles, q: tk.Global | tk.SharedTile) -> contextlib.AbstractContextManager[tk.SharedTile]:
    return ker.fetch(q, stages=tile.held_stages) if isinstance(q, tk.Global) else contextlib.nullcontext(q)


def sweep_keys(
    ker: tk.Block,
    tile: Tiles,
    out: tk.RegisterTile,
    softmax: OnlineSoftmax,
    operands: Operands,
    blocks: Steps,
    logits: Adjust,
    dropped: Adjust = lambda weights, _: weights,
    later_logits: Adjust | None = None,
) -> None:
    """For each of `blocks` of keys, at least one:  p = softmax.step(logits(q @ k.T)),  out = decay * out + p @ v.

    With `tile.skewed` the values run a block behind the keys, so that their product overlaps the next block's softmax,
    and warpgroups start their products in turn (ping-pong). The first block then has code of its own, so the others
    can use `later_logits`, if that is cheaper.
    """
    keys = stream(ker, blocks, operands.k, stages=tile.stages)
    values = stream(ker, blocks, operands.v, stages=tile.stages)

    def weigh(
        products: tk.RegisterTile, cols: tk.Span, adjust: Adjust = logits
    ) -> tuple[tk.RegisterTile, tk.RegisterTile]:
        keys.release()
        weights, decay = softmax.step(adjust(products, cols))
        return dropped(weights, cols), decay

    with _held(ker, tile, operands.q) as queries:
        if not tile.skewed:
            for cols in spans(ker, blocks):
                weights, decay = weigh(ker.mma(queries, keys.take().T), cols)
                out.rescale(decay)
                ker.mma(_rounded(ker, weights, operands.v.dtype), values.take(), into=out)
                values.release()
            return
        first = blocks.block(0) if isinstance(blocks, Listed) else blocks[0]
        first_weights, first_decay = weigh(ker.mma(queries, keys.take().T), first)
        waiting = first_weights.cast(operands.v.dtype)
        out.rescale(first_decay)
        for cols in spans(ker, blocks, skipped=1):
            key_tile = keys.take()
            with ker.turn():
                products = ker.mma(queries, key_tile.T)
                ker.mma(waiting, values.take(), into=out)
            weights, decay = weigh(products, cols, later_logits or logits)
            values.release()
            waiting.assign(weights)
            out.rescale(decay)
    ker.mma(waiting, values.take(), into=out)
    values.release()


def sweep_latents(
    ker: tk.Block,
    tile: Tiles,
    out: tk.RegisterTile,
    softmax: OnlineSoftmax,
    operands: Operands,
    blocks: Steps,
    logits: Adjust,
    dropped: Adjust,
) -> None:
    """`sweep_keys` where the values are the keys' first columns (multi-head latent attention), so one load has both."""
    latents = stream(ker, blocks, operands.k, stages=tile.stages)
    with _held(ker, tile, operands.q) as queries:
        for cols in spans(ker, blocks):
            keys = latents.take()
            weights, decay = softmax.step(logits(ker.mma(queries, keys.T), cols))
            out.rescale(decay)
            ker.mma(dropped(weights, cols).cast(keys.dtype), keys[:, : out.shape[1]], into=out)
            latents.release()
