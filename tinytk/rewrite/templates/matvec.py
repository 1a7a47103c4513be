"""The template for a few vectors times weights, which should take no longer than reading the weights does."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, Generic, NamedTuple

from tinygrad.helpers import ceildiv, round_up

import tinytk as tk

from ...kernels.sizes import clamped
from ..indices import Axis
from . import dots
from .epilogue import Epilogue, finish
from .limit import Limit, skip_beyond
from .prologue import Prologue, Vectors, in_shared, prepared
from .unpacking import Chunk, Stage, Tensor, Unpacking, with_tables
from .weights import Dense, Weights, with_expert

_RUN, _RUNS_IN_FLIGHT = 8, 4  # of dense weights: the elements of one load, and the loads of one thread
_DENSE_THREADS, _DENSE_BLOCKS = 256, 4  # the blocks are a multiprocessor's
_PACKED_THREADS, _PACKED_BLOCKS, _PACKED_WAVES = 512, 4, 4  # the first two are a multiprocessor's
_MOST_STAGED_BYTES = 176  # of a chunk. Staging a larger one makes its kernel spill


class Part(NamedTuple, Generic[Tensor]):
    weights: Weights[Tensor]
    epilogue: Epilogue[Tensor]


class _Shape(NamedTuple):
    warps: int
    cols: int  # in a group, which a block multiplies at once
    groups: int  # in a job
    occupancy: int
    is_staged: bool = False


def matvec(
    ker: tk.Block,
    vectors: tk.Global | Prologue[tk.Global],
    parts: Sequence[Part[tk.Global]],
    limit: Limit[tk.Scalar] | None,
    *,
    depth: Axis,
) -> None:
    """For each part, vectors @ weights and then its epilogue. Products are float32 multiply-adds.

    A job takes some groups of columns of one part, and first computes the vectors into shared memory.
    """
    *batches, rows, first_cols = parts[0].epilogue.axes
    shape = ker.choose(*_shapes(ker.target, parts, depth.size))
    ker.launch(shape.warps, occupancy=shape.occupancy, early=True)
    packed = [part.weights.form for part in parts if isinstance(part.weights.form, Unpacking)]
    stage = Stage(ker.warp, shape.cols, packed) if shape.is_staged else None
    width = shape.cols * shape.groups
    starts = [0, *itertools.accumulate(ceildiv(part.epilogue.axes[-1].size, width) for part in parts)]
    for _, *batch, job in ker.work(1, *(axis.size for axis in batches), starts[-1], persistent=False):
        axes = dict(zip(batches, batch, strict=True))
        skip_beyond(ker, limit, {**axes, first_cols: tk.Span(job * width, width)})
        ker.sync()  # an earlier job may still be reading the vectors
        jobs = [
            _Job(ker, part, axes, tk.Span((job - start) * width, width), shape.cols, stage)
            for part, start in zip(parts, starts, strict=False)
        ]
        are_due = [(start <= job) & (job < stop) for start, stop in itertools.pairwise(starts)]
        for each, is_due in zip(jobs, are_due, strict=True):
            with ker.when(is_due):
                each.fetch(0, ker.warp.index)
        x: Vectors
        if isinstance(vectors, Prologue):
            x = (prepared if packed else in_shared)(ker, vectors, axes, rows, depth, _step(depth.size))
        else:
            x = [vectors[*batch, tk.Span(row, 1)] for row in range(rows.size)]
        for each, is_due in zip(jobs, are_due, strict=True):
            with ker.when(is_due):
                each.multiply(x)


def _shapes(target: tk.Target, parts: Sequence[Part[tk.Global]], depth: int) -> list[_Shape]:
    """From the fastest to the one that takes the least shared memory."""
    *batches, rows, _ = parts[0].epilogue.axes
    lines = math.prod(axis.size for axis in batches) * sum(part.epilogue.axes[-1].size for part in parts)
    form, lanes = parts[0].weights.form, max(target.lanes, 32)
    if isinstance(form, Dense):
        cols = 2 ** (_RUNS_IN_FLIGHT * _RUN * _DENSE_THREADS // _step(depth)).bit_length() // 2 if target.is_gpu else 4
        groups = ceildiv(lines, cols * target.multiprocessors * _DENSE_BLOCKS)
        return [
            _Shape(_DENSE_THREADS // lanes, cols, groups, blocks)
            for blocks in range(_DENSE_BLOCKS if rows.size == 1 else 2, 0, -1)
        ]
    each = ceildiv(lines, target.lanes * target.multiprocessors)  # groups of columns for a multiprocessor
    # Small blocks stall each other least, but a few would pile onto the multiprocessors that are free first.
    blocks = 1 if each == 1 else 2 if each < _PACKED_BLOCKS else _PACKED_BLOCKS
    # A power of two, since threads divide the vectors only so.
    warps = min(2 ** (form.chunk.size - 1).bit_length(), _PACKED_THREADS // blocks // lanes)
    most = _PACKED_THREADS // (warps * lanes)
    best = _Shape(warps, target.lanes, max(each // (most * _PACKED_WAVES), 1), most)
    sizes = (sum(run.size for run in x.runs) for part in parts if isinstance(x := part.weights.form, Unpacking))
    may_stage = target.loads_ahead and max(sizes) <= _MOST_STAGED_BYTES
    staged = [best._replace(occupancy=blocks, is_staged=True) for blocks in range(most, most // 2, -1) if may_stage]
    return [*staged, *(best._replace(occupancy=blocks) for blocks in range(most, 0, -1))]


def _step(depth: int) -> int:
    """Along the depth, for dense weights."""
    return min(round_up(depth, 32 * _RUN), _DENSE_THREADS * _RUN)


class _Job:
    """Some columns of one part, in groups."""

    def __init__(
        self,
        ker: tk.Block,
        part: Part[tk.Global],
        batch: Mapping[Axis, Any],
        cols: tk.Span,
        group: int,
        stage: Stage | None,
    ):
        self._ker, self._part, self._batch, self._stage = ker, part, batch, stage
        self._along = part.epilogue.axes[-1]
        self._groups = tk.blocks(tk.minimum(cols.stop, self._along.size), group, cols.start)
        self._axes, self._exists = with_expert(part.weights.key, batch)

    def fetch(self, group: tk.Int, chunk: tk.Int) -> None:
        """Starts to load a warp's chunk, if there is a stage and such a chunk."""
        if self._stage is not None and isinstance(weights := self._part.weights.form, Unpacking):
            with self._ker.when((group < self._groups.count) & (chunk < weights.chunk.size)):
                self._stage.fetch(
                    weights, {**self._at(group), weights.chunk: _below(chunk, weights.chunk.size)}, self._along
                )

    def multiply(self, x: Vectors) -> None:
        ker, (weights, key) = self._ker, self._part.weights
        weights = weights if isinstance(weights, Dense) else with_tables(ker, weights)
        for group in ker.range(self._groups.count):
            totals = self._dense(weights, x, group) if isinstance(weights, Dense) else self._packed(weights, x, group)
            for row, total in enumerate(totals):
                place = (*self._batch.values(), tk.Span(row, 1), self._groups[group])
                finish(ker, self._part.epilogue, total if key is None else tk.where(self._exists, total, 0), place)

    def _at(self, group: tk.Int) -> Mapping[Axis, Any]:
        size = self._groups.size
        start = self._ker.let(_below(self._groups[group].start // size, ceildiv(self._along.size, size)) * size)
        return {**self._axes, self._along: tk.Span(start, size).indices}

    def _dense(self, weights: Dense[tk.Global], x: Vectors, group: tk.Int) -> list[tk.RegisterTile]:
        """Threads spread along the depth, so that loads are coalesced and each holds a part of x for many columns."""
        ker, window = self._ker, weights.window(self._at(group))
        steps = tk.blocks(window.shape[1], _step(window.shape[1]))

        def sums(step: tk.Span) -> list[tk.RegisterTile]:
            tile = ker.load(window[:, step], wide=_RUN)
            return [(tile * vector[:, step]).sum(1, partial=True) for vector in x]

        totals = sums(steps[0])
        for step in ker.range(steps.skip(1)) if steps.count > 1 else ():
            for total, more in zip(totals, sums(step), strict=True):
                total += more
        return [total.sum(1).T for total in totals]

    def _packed(self, weights: Unpacking[tk.Global], x: Vectors, group: tk.Int) -> list[tk.RegisterTile]:
        """A warp takes the same chunk of its threads' columns, so they all read the same part of x."""
        ker, warp = self._ker, self._ker.warp
        totals = [warp.zeros(self._groups.size, 1, wide=1) for _ in x]
        for index in ker.range(warp.index, weights.chunk.size, warp.count):
            chunk = Chunk(warp, weights, {**self._at(group), weights.chunk: index}, self._along, self._stage)
            is_last = index + warp.count >= weights.chunk.size
            self.fetch(group + is_last, tk.where(is_last, warp.index, index + warp.count))
            for start in range(0, weights.lane.size, dots.LANES):
                for vector, total in zip(x, totals, strict=True):
                    total += _dot(warp, chunk, start, vector, index * weights.lane.size + start)
        return [_over_warps(ker, total) for total in totals]


def _below(index: tk.Int, count: int) -> tk.Scalar:
    """It is already, but knowing so spares each load a check."""
    return clamped(index, 0, count - 1)


def _dot(warp: tk.Scope, chunk: Chunk, start: int, vector: tk.Global | tk.SharedTile, place: tk.Int) -> tk.RegisterTile:
    """Of the chunk's lanes from `start`, and the vector's from `place`."""
    if vector.shape[0] == 1:
        lanes = warp.load(vector[:, tk.Span(place, dots.LANES)], wide=dots.LANES)
        return (chunk.weights(range(start, start + dots.LANES)) * lanes).sum(1)
    row = warp.load(vector[place // dots.LANES], wide=vector.shape[1])
    return chunk.apply(dots.Factoring, lambda column, row: [column.dot(start, row)], row)


def _over_warps(ker: tk.Block, own: tk.RegisterTile) -> tk.RegisterTile:
    """The sum of each warp's column, as a row of the block's."""
    partials, total = ker.shared(ker.warp.count, own.shape[0]), ker.zeros(1, own.shape[0], wide=1)
    ker.sync()  # the last group's may still be being read
    partials[ker.warp.index] = own.T
    ker.sync()
    for i in range(ker.warp.count):
        total += partials[i]
    return total
