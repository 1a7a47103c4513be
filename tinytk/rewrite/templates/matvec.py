"""The template for a few vectors times weights, which should take no longer than reading the weights does."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeAlias

from tinygrad.helpers import ceildiv, round_up
from tinygrad.uop.ops import Ops

import tinytk as tk

from ..indices import Axis
from . import dots
from .elements import Elements, at_position, identity, reduced
from .epilogue import Epilogue, finish
from .limit import Limit, skip_beyond
from .recipe import Access, Recipe
from .unpacking import Chunk, Tensor, Unpacking, with_tables
from .weights import Dense, Weights, with_expert

Totals: TypeAlias = Iterator[tuple[tk.Span, list[tk.RegisterTile]]]  # each group of columns, with a row for each vector
Vectors: TypeAlias = Sequence[tk.Global | tk.SharedTile]  # each a row, unless it is `_raised`
_RUN, _RUNS_IN_FLIGHT = 8, 4  # of dense weights: the elements of one load, and the loads of one thread
_DENSE_THREADS, _DENSE_BLOCKS = 256, 4  # the blocks are a multiprocessor's
_PACKED_THREADS, _PACKED_WARPS, _PACKED_WAVES = 1024, 8, 4
_SMALL_CHUNK_BYTES = 176  # up to this, 64 registers are enough for a thread
_LONGEST_PROLOGUE = 2**14
_SPARE_SHARED_BYTES = 8192
_STAGED, _COLS = False, 1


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
    return count * depth <= _LONGEST_PROLOGUE and _held_bytes(count, depth) <= target.shared_bytes


def _held_bytes(count: int, depth: int) -> int:
    return 5 * count * round_up(depth, _PACKED_THREADS) + _SPARE_SHARED_BYTES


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
    shape = _shape_of(ker.target, parts, depth.size)
    is_packed = isinstance(parts[0].weights.form, Unpacking)
    held_bytes = _held_bytes(rows.size, depth.size) if isinstance(vectors, Prologue) else _SPARE_SHARED_BYTES
    ker.launch(shape.warps, occupancy=max(min(shape.occupancy, ker.target.shared_bytes // held_bytes), 1), early=True)
    width = shape.cols * shape.groups
    starts = [0, *itertools.accumulate(ceildiv(part.epilogue.axes[-1].size, width) for part in parts)]
    for _, *batch, job in ker.work(1, *(axis.size for axis in batches), starts[-1], persistent=False):
        axes = dict(zip(batches, batch, strict=True))
        skip_beyond(ker, limit, {**axes, first_cols: tk.Span(job * width, width)})
        x: Vectors
        if isinstance(vectors, Prologue):
            x = (_raised if is_packed else _in_shared)(
                ker, functools.partial(_computed, ker, vectors, axes, rows, depth), rows.size, depth.size
            )
        else:
            x = [vectors[*batch, tk.Span(row, 1)] for row in range(rows.size)]
        for part, (start, stop) in zip(parts, itertools.pairwise(starts), strict=True):
            with ker.when((start <= job) & (job < stop)):
                first = (job - start) * width
                groups = tk.blocks(tk.minimum(first + width, part.epilogue.axes[-1].size), shape.cols, first)
                _multiply(ker, part, x, axes, groups)


def _shape_of(target: tk.Target, parts: Sequence[Part[tk.Global]], depth: int) -> _Shape:
    *batches, rows, _ = parts[0].epilogue.axes
    lines = math.prod(axis.size for axis in batches) * sum(part.epilogue.axes[-1].size for part in parts)
    form, lanes = parts[0].weights.form, max(target.lanes, 32)
    if isinstance(form, Dense):
        cols = 2 ** (_RUNS_IN_FLIGHT * _RUN * _DENSE_THREADS // _step(depth)).bit_length() // 2 if target.is_gpu else 4
        groups = ceildiv(lines, cols * target.multiprocessors * _DENSE_BLOCKS)
        return _Shape(_DENSE_THREADS // lanes, cols, groups, _DENSE_BLOCKS if rows.size == 1 else 2)
    count = ceildiv(lines, target.lanes * _COLS)
    is_small = sum(run.size for run in form.runs) <= _SMALL_CHUNK_BYTES and rows.size == 1
    threads = _PACKED_THREADS if is_small else _PACKED_THREADS // 2
    most = (threads if count <= target.multiprocessors else _PACKED_WARPS * 32) // lanes
    warps = min(2 ** (form.chunk.size - 1).bit_length(), most)  # threads divide the vectors only by powers of two
    occupancy = max(threads // (warps * lanes), 1)
    return _Shape(
        warps, target.lanes * _COLS, max(count // (target.multiprocessors * occupancy * _PACKED_WAVES), 1), occupancy
    )


def _step(depth: int) -> int:
    """Along the depth, for dense weights."""
    return min(round_up(depth, 32 * _RUN), _DENSE_THREADS * _RUN)


def _computed(
    ker: tk.Block,
    prologue: Prologue[tk.Global],
    batch: Mapping[Axis, Any],
    rows: Axis,
    depth: Axis,
    row: int,
    shape: tuple[int, int],
) -> tk.RegisterTile:
    """One vector, in the rows of a tile. Beyond the depth it has zeros."""
    recipe, along = prologue.recipe, tk.Span(0, shape[0]).indices * shape[1] + tk.Span(0, shape[1]).indices.T

    def read(access: Access, axes: Mapping[Axis, Any]) -> tk.Scalar:
        return at_position(prologue.tensors[access.slot], access.at.at(axes)).item()

    totals: dict[int, tk.RegisterTile] = {}
    elements = Elements(recipe, ker.zeros(*shape, wide=1), {**batch, rows: row, depth: along}, totals.get, read)
    for number in (number for number in recipe.needed if recipe.steps[number].op is Ops.REDUCE):
        step = recipe.steps[number]
        terms = tk.where(along < depth.size, elements.tile(step.sources[0]), identity(step))
        totals[number] = reduced(step, reduced(step, terms, 0), 1)
    found: tk.RegisterTile = tk.where(along < depth.size, elements.tile(recipe.writes[0].value), 0)
    return found


def _in_shared(ker: tk.Block, compute: Callable[..., tk.RegisterTile], count: int, depth: int) -> Vectors:
    vectors = [ker.shared(1, round_up(depth, _step(depth))) for _ in range(count)]
    ker.sync()  # an earlier job may still be reading them
    for row, vector in enumerate(vectors):
        vector.store(compute(row, vector.shape))
    ker.sync()
    return vectors


def _raised(ker: tk.Block, compute: Callable[..., tk.RegisterTile], count: int, depth: int) -> Vectors:
    """A row of each has what `dots.raised` makes of its lanes. On a CPU subnormals are slow, so it takes plain ones."""
    if not ker.target.is_gpu:
        return _in_shared(ker, compute, count, depth)
    height = round_up(ceildiv(depth, dots.LANES), ker.target.lanes)
    vectors = [ker.shared(height, dots.LANES + 4) for _ in range(count)]
    ker.sync()  # an earlier job may still be reading them
    for row, vector in enumerate(vectors):
        vector[:, : dots.LANES] = compute(row, (height, dots.LANES))
    ker.sync()
    for vector in vectors:
        for part in ker.range(ker.warp.index, ceildiv(height, ker.target.lanes), ker.warp.count):
            lines = vector[tk.Span(part * ker.target.lanes, ker.target.lanes)]
            lines.store(tk.apply_rows(dots.raised, ker.warp.load(lines[:, : dots.LANES], wide=dots.LANES)))
    ker.sync()
    return vectors


def _multiply(ker: tk.Block, part: Part[tk.Global], x: Vectors, batch: Mapping[Axis, Any], groups: tk.Blocks) -> None:
    (form, key), epilogue = part.weights, part.epilogue
    axes, exists = with_expert(key, batch)
    multiplied = _dense if isinstance(form, Dense) else _packed
    for cols, totals in multiplied(ker, form, x, axes, epilogue.axes[-1], groups):  # type: ignore[arg-type]
        for row, total in enumerate(totals):
            place = (*batch.values(), tk.Span(row, 1), cols)
            finish(ker, epilogue, total if key is None else tk.where(exists, total, 0), place)


def _dense(
    ker: tk.Block, weights: Dense[tk.Global], x: Vectors, axes: Mapping[Axis, Any], along: Axis, groups: tk.Blocks
) -> Totals:
    """Threads spread along the depth, so that loads are coalesced and each holds a part of x for many columns."""
    depth = weights.rows.matrix.shape[1]
    steps = tk.blocks(depth, _step(depth))

    def sums(cols: tk.Span, step: tk.Span) -> list[tk.RegisterTile]:
        tile = ker.load(weights.window({**axes, along: cols.indices})[:, step], wide=_RUN)
        return [(tile * vector[:, step]).sum(1, partial=True) for vector in x]

    for cols in ker.range(groups):
        totals = sums(cols, steps[0])
        for step in ker.range(steps.skip(1)) if steps.count > 1 else ():
            for total, more in zip(totals, sums(cols, step), strict=True):
                total += more
        yield cols, [total.sum(1).T for total in totals]


def _packed(
    ker: tk.Block, weights: Unpacking[tk.Global], x: Vectors, axes: Mapping[Axis, Any], along: Axis, groups: tk.Blocks
) -> Totals:
    """A warp takes the same chunk of its threads' columns, so they all read the same part of x."""
    warp, weights = ker.warp, with_tables(ker, weights)
    for cols in ker.range(groups):
        totals = [warp.zeros(cols.size, 1, wide=1) for _ in x]
        for index in ker.range(warp.index, weights.chunk.size, warp.count):
            chunk = Chunk(warp, weights, {**axes, along: cols.indices, weights.chunk: index}, along, staged=_STAGED)
            for start in range(0, weights.lane.size, dots.LANES):
                for vector, total in zip(x, totals, strict=True):
                    total += _dot(warp, chunk, start, vector, index * weights.lane.size + start)
        yield cols, [_over_warps(ker, total) for total in totals]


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
