"""The template for a few vectors times weights, which should take no longer than reading the weights does."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, Generic, NamedTuple

from tinygrad.helpers import ceildiv, round_up
from tinygrad.uop.ops import Ops

import tinytk as tk

from ..indices import Axis
from .elements import Elements, at_position, identity, reduced
from .epilogue import Epilogue, finish
from .limit import Limit, skip_beyond
from .recipe import Access, Recipe
from .unpacking import Chunk, Tensor, Unpacking
from .weights import Dense, Weights, with_expert

_RUN, _RUNS_IN_FLIGHT = 8, 8  # of dense weights: the elements of one load, and the loads of one thread
_DENSE_THREADS, _DENSE_BLOCKS = 256, 4  # the blocks are a multiprocessor's
_PACKED_WARPS, _PACKED_BLOCKS = (8, 16), 8
_LANES_AT_ONCE = 32  # of a chunk
_LONGEST_PROLOGUE = 2**14
_SPARE_SHARED_BYTES = 8192
_PREFETCH, _STAGED = True, True


class Prologue(NamedTuple, Generic[Tensor]):
    """A recipe whose one write is the vectors. Its reductions are along the depth."""

    recipe: Recipe
    tensors: tuple[Tensor, ...]


class Part(NamedTuple, Generic[Tensor]):
    weights: Weights[Tensor]
    epilogue: Epilogue[Tensor]


class _Shape(NamedTuple):
    warps: int
    cols: int  # in a group, which a block multiplies at once
    groups: int  # in a job
    occupancy: int


def vectors_fit(target: tk.Target, count: int, depth: int) -> bool:
    """Whether a block can compute them for itself."""
    return (
        count * depth <= _LONGEST_PROLOGUE and 4 * count * _padded(depth) + _SPARE_SHARED_BYTES <= target.shared_bytes
    )


def matvec(
    ker: tk.Block,
    vectors: tk.Global | Prologue[tk.Global],
    parts: Sequence[Part[tk.Global]],
    limit: Limit[tk.Scalar] | None,
    *,
    depth: Axis,
) -> None:
    """For each part, vectors @ weights and then its epilogue. Products are float32 multiply-adds.

    A job takes some columns of one part. It asks for its first weights, which need not wait for the kernel before, and
    then computes the vectors into shared memory.
    """
    *batches, rows, _ = parts[0].epilogue.axes
    shape = _shape_of(ker.target, parts, depth.size)
    ker.launch(shape.warps, occupancy=shape.occupancy, early=True)
    width = shape.cols * shape.groups
    held = 4 * rows.size * _padded(depth.size) * isinstance(vectors, Prologue)
    room = (ker.target.shared_bytes // shape.occupancy - held - _SPARE_SHARED_BYTES) // len(parts)
    starts = [0, *itertools.accumulate(ceildiv(part.epilogue.axes[-1].size, width) for part in parts)]
    for _, *batch, job in ker.work(1, *(axis.size for axis in batches), starts[-1], persistent=False):
        axes = dict(zip(batches, batch, strict=True))
        skip_beyond(ker, limit, {**axes, parts[0].epilogue.axes[-1]: tk.Span(job * width, width)})
        for part, (start, stop) in zip(parts, itertools.pairwise(starts), strict=True):
            with ker.when((start <= job) & (job < stop)):
                _prefetch(ker, part, axes, tk.Span((job - start) * width, shape.cols))
        x = (
            _computed(ker, vectors, axes, rows, depth, shape.warps)
            if isinstance(vectors, Prologue)
            else vectors[*batch]
        )
        for part, (start, stop) in zip(parts, itertools.pairwise(starts), strict=True):
            with ker.when((start <= job) & (job < stop)):
                first = (job - start) * width
                _columns(
                    ker,
                    part,
                    x,
                    axes,
                    tk.blocks(tk.minimum(first + width, part.epilogue.axes[-1].size), shape.cols, first),
                    room,
                )


def _shape_of(target: tk.Target, parts: Sequence[Part[tk.Global]], depth: int) -> _Shape:
    lines = sum(
        functools.reduce(lambda n, axis: n * axis.size, part.epilogue.axes[:-2], part.epilogue.axes[-1].size)
        for part in parts
    )
    form = parts[0].weights.form
    if isinstance(form, Dense):
        cols = 2 ** (_RUNS_IN_FLIGHT * _RUN * _DENSE_THREADS // _step(depth)).bit_length() // 2 if target.is_gpu else 4
        groups = ceildiv(ceildiv(lines, cols), target.multiprocessors * _DENSE_BLOCKS)
        return _Shape(
            _DENSE_THREADS // max(target.lanes, 32),
            cols,
            groups,
            _DENSE_BLOCKS if parts[0].epilogue.axes[-2].size == 1 else 2,
        )
    count = ceildiv(lines, target.lanes)
    most = _PACKED_WARPS[count <= target.multiprocessors] * 32 // max(target.lanes, 32)
    warps = ceildiv(form.chunk.size, ceildiv(form.chunk.size, most))
    return _Shape(
        warps,
        target.lanes,
        max(count // (target.multiprocessors * _PACKED_BLOCKS), 1),
        max(512 // (warps * max(target.lanes, 32)), 1),
    )


def _step(depth: int) -> int:
    """Along the depth, for dense weights."""
    return min(round_up(depth, 32 * _RUN), _DENSE_THREADS * _RUN)


def _padded(depth: int) -> int:
    return round_up(depth, _step(depth))


def _prefetch(ker: tk.Block, part: Part[tk.Global], axes: Mapping[Axis, Any], cols: tk.Span) -> None:
    rows, along = part.weights.form.rows, part.epilogue.axes[-1]
    if _PREFETCH and rows is not None and rows.at.axes <= {*axes, along}:
        ker.prefetch(rows.window({**axes, along: cols.indices}))


def _computed(
    ker: tk.Block, prologue: Prologue[tk.Global], axes: Mapping[Axis, Any], rows: Axis, depth: Axis, warps: int
) -> tk.SharedTile:
    """Beyond the depth they are zeros."""
    recipe, width = prologue.recipe, round_up(_padded(depth.size), ker.warp.count * ker.target.lanes)
    vectors, along = ker.shared(rows.size, width), tk.Span(0, width).indices.T

    def read(access: Access, axes: Mapping[Axis, Any]) -> tk.Scalar:
        return at_position(prologue.tensors[access.slot], access.at.at(axes)).item()

    ker.sync()  # an earlier job may still be reading them
    for row in range(rows.size):
        totals: dict[int, tk.RegisterTile] = {}
        elements = Elements(recipe, ker.zeros(1, width, wide=1), {**axes, rows: row, depth: along}, totals.get, read)
        for number in (number for number in recipe.needed if recipe.steps[number].op is Ops.REDUCE):
            step = recipe.steps[number]
            totals[number] = reduced(
                step, tk.where(along < depth.size, elements.tile(step.sources[0]), identity(step)), 1
            )
        vectors[row] = tk.where(along < depth.size, elements.tile(recipe.writes[0].value), 0)
    ker.sync()
    return vectors


def _columns(
    ker: tk.Block,
    part: Part[tk.Global],
    x: tk.Global | tk.SharedTile,
    axes: Mapping[Axis, Any],
    groups: tk.Blocks,
    room: int,
) -> None:
    (form, key), epilogue = part.weights, part.epilogue
    batch, along = list(axes.values()), epilogue.axes[-1]
    axes, exists = with_expert(key, axes)
    for group in ker.range(groups.count):
        cols = groups[group]
        here = {**axes, along: cols.indices}
        totals = _dense(ker, form, x, here) if isinstance(form, Dense) else _packed(ker, form, x, here, along, room)
        for row, total in enumerate(totals):
            finish(ker, epilogue, total if key is None else tk.where(exists, total, 0), (*batch, tk.Span(row, 1), cols))


def _dense(
    ker: tk.Block, weights: Dense[tk.Global], x: tk.Global | tk.SharedTile, axes: Mapping[Axis, Any]
) -> list[tk.RegisterTile]:
    """Threads spread along the depth, so that loads are coalesced and each holds a part of x for many columns."""
    window = weights.window(axes)
    steps = tk.blocks(window.shape[1], _step(window.shape[1]))

    def sums(step: tk.Span) -> list[tk.RegisterTile]:
        tile = ker.load(window[:, step], wide=_RUN)
        return [(tile * x[tk.Span(row, 1), step]).sum(1, partial=True) for row in range(x.shape[0])]

    totals = sums(steps[0])
    for step in ker.range(steps.skip(1)) if steps.count > 1 else ():
        for total, more in zip(totals, sums(step), strict=True):
            total += more
    return [total.sum(1).T for total in totals]


def _packed(
    ker: tk.Block,
    weights: Unpacking[tk.Global],
    x: tk.Global | tk.SharedTile,
    axes: Mapping[Axis, Any],
    along: Axis,
    room: int,
) -> list[tk.RegisterTile]:
    """A warp takes the same chunk of its threads' columns, so they all read the same part of x."""
    warp, cols = ker.warp, axes[along].shape[0]
    staged_bytes = warp.count * cols * sum(run.size + 16 for run in weights.runs)
    is_staged = _STAGED and ker.target.loads_ahead and staged_bytes <= room
    totals = [warp.zeros(cols, 1, wide=1) for _ in range(x.shape[0])]
    for index in ker.range(warp.index, weights.chunk.size, warp.count):
        chunk = Chunk(warp, weights, {**axes, weights.chunk: index}, along, staged=is_staged)
        for start in range(0, weights.lane.size, _LANES_AT_ONCE):
            tile = chunk.weights(range(start, start + _LANES_AT_ONCE))
            lanes = tk.Span(index * weights.lane.size + start, _LANES_AT_ONCE)
            for row, total in enumerate(totals):
                total += (tile * warp.load(x[tk.Span(row, 1), lanes], wide=_LANES_AT_ONCE)).sum(1)
    partials = [ker.shared(warp.count, cols) for _ in totals]
    ker.sync()  # the last group's may still be being read
    for partial, total in zip(partials, totals, strict=True):
        partial[warp.index] = total.T
    ker.sync()
    totals = [ker.zeros(1, cols, wide=1) for _ in partials]
    for total, partial in zip(totals, partials, strict=True):
        for i in range(warp.count):
            total += partial[i]
    return totals
