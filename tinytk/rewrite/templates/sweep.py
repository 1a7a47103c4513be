"""The template for element-wise work, and for reductions with the element-wise work around them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tinygrad import dtypes
from tinygrad.helpers import ceildiv, round_up
from tinygrad.uop.ops import Ops

import tinytk as tk

from ..indices import Axis, Index
from .elements import Elements, at_position, held_as, identity, reduced
from .limit import Limit, skip_beyond
from .recipe import Access, Recipe, Step, Write, depths, picked_in

_LANES = (8, 4, 2)
_BUSY_THREADS = 2**15  # with fewer, a GPU waits on its memory
_WARP_ELEMENTS, _BLOCK_ELEMENTS = 1024, 8192  # of the longest row that each holds in registers
_BRIEF = 2**18  # elements, of a kernel that takes little longer than its launch
_AT_ONCE = 8  # loads that a thread has in flight, down a column


class Sweep(NamedTuple):
    """A result for each position along `kept`, which combines those along `summed`.

    Threads spread along the *wide* axis: `summed` for rows, and `kept` for columns and for element-wise work. It is
    cut into *runs* of adjacent *lanes*, which one instruction moves, and a tile is [runs, lanes].
    """

    kept: Axis
    summed: Axis
    along_rows: bool = False
    lanes: int = 1

    @property
    def wide(self) -> Axis:
        return self.summed if self.along_rows else self.kept

    @property
    def run(self) -> Axis:
        return Axis("run", self.wide.size // self.lanes)

    @property
    def lane(self) -> Axis:
        return Axis("lane", self.lanes)

    def by_lanes(self, at: Index) -> Index:
        return at.substituted({self.wide: self.run.value * self.lanes + self.lane.value})

    def whole_run(self, at: Index) -> Index | None:
        """If the lanes reach adjacent and aligned elements, which of the tensor's runs that is."""
        run, lane = divmod(self.by_lanes(at), self.lanes)
        return run if lane == self.lane.value and self.lane not in run.axes and not picked_in(at) else None


def with_lanes(space: Sweep, recipe: Recipe, sizes: Sequence[int], unit: int) -> Sweep:
    """The most lanes that divide `unit`, at which every store and some load moves whole runs. `sizes` are tensors'."""

    def suits(candidate: Sweep) -> bool:
        def is_whole(access: Access) -> bool:
            return sizes[access.slot] % candidate.lanes == 0 and candidate.whole_run(access.at) is not None

        stores = [write.target for write in recipe.writes if space.wide in write.target.at.axes]
        return all(map(is_whole, stores)) and any(map(is_whole, [*stores, *recipe.loads.values()]))

    is_narrow = not space.along_rows and space.summed.size > 1
    most = max(space.wide.size // _BUSY_THREADS, 2) if is_narrow else space.wide.size // 32
    candidates = (space._replace(lanes=n) for n in _LANES if n <= most and math.gcd(space.wide.size, unit) % n == 0)
    return next(filter(suits, candidates), space)


def sweep(
    ker: tk.Block,
    sets: Sequence[Sequence[tk.Global]],
    offsets: Sequence[tuple[Axis, tk.Scalar]],
    limit: Limit[tk.Scalar] | None,
    *,
    recipe: Recipe,
    space: Sweep,
) -> None:
    """The same is done to each set of tensors. A tensor is [runs, lanes], or a column if its size does not divide."""
    scope, warps, height = _spread(ker, space)
    ker.launch(warps, early=space.kept.size * space.summed.size <= _BRIEF)
    each = scope.count if space.along_rows else height * space.lanes  # positions along `kept`
    for copy, job in ker.work(len(sets), ceildiv(space.kept.size, each), persistent=False):
        skip_beyond(ker, limit, {space.kept: tk.Span(job * each, each)})
        for number, tensors in enumerate(sets):
            with ker.when(copy == number):
                worker = Worker(
                    ker,
                    scope,
                    recipe,
                    space,
                    tensors,
                    height,
                    dict(offsets),
                    limit if limit and limit.is_exact else None,
                )
                if space.along_rows:
                    worker.row(job if scope is ker else job * scope.count + scope.index)
                else:
                    worker.columns(tk.Span(job * height, height))


def _spread(ker: tk.Block, space: Sweep) -> tuple[tk.Scope, int, int]:
    """The scope that takes a job, the block's warps, and the runs in a tile."""
    width, runs = ker.target.lanes, space.run.size
    if not space.along_rows:
        each = 1 if space.summed.size > 1 else max(4 // space.lanes, 1)
        return ker, 4, min(4 * max(width, 32) * each, round_up(runs, 4 * width))
    if space.summed.size <= _WARP_ELEMENTS:
        return ker.warp, 4, round_up(runs, width)
    warps = 4 if space.summed.size <= _BLOCK_ELEMENTS // 2 else 512 // max(width, 32)
    return ker, warps, round_up(min(runs, _BLOCK_ELEMENTS // space.lanes), warps * width)


class Worker:
    """One job. It sweeps the summed axis once for each stage of reductions that wait on one another."""

    def __init__(
        self,
        ker: tk.Block,
        scope: tk.Scope,
        recipe: Recipe,
        space: Sweep,
        tensors: Sequence[tk.Global],
        height: int,
        offsets: Mapping[Axis, tk.Scalar],
        limit: Limit[tk.Scalar] | None,
    ):
        self.ker, self.scope, self.recipe, self.space, self.tensors = ker, scope, recipe, space, tensors
        self.height, self.offsets, self.limit = height, offsets, limit
        self._depths = depths(recipe.steps)
        self.totals: dict[int, tk.RegisterTile] = {}  # of the reductions, and of what else a whole row shares

    def row(self, kept: tk.Scalar) -> None:
        space, is_real = self.space, kept < self.space.kept.size

        def strip(runs: tk.Span) -> Strip:
            return Strip(self, {space.kept: kept}, runs, is_real)

        def in_parts(visit: Callable[[Strip], None]) -> None:
            for runs in self.ker.range(tk.blocks(space.run.size, self.height)):
                visit(strip(runs))

        whole = strip(tk.Span(0, self.height)) if space.run.size <= self.height else None
        elements = Elements(
            self.recipe, self.scope.zeros(1, 1), {**self.offsets, space.kept: kept}, self.totals.get, self.read
        )
        shared = self._shared_by_row()
        for stage in self._stages():
            self.totals.update({number: elements.tile(number) for number in shared if self._depths[number] == stage})
            self._sweep(stage, in_parts if whole is None else lambda visit: visit(whole))
        for write in self._writes(is_inner=False):
            tensor, at = self.tensors[write.target.slot], write.target.at.at({space.kept: kept})
            at_position(tensor, tk.where(is_real, at, -1)).store(elements.tile(write.value))

    def columns(self, runs: tk.Span) -> None:
        summed = self.space.summed

        def in_parts(visit: Callable[[Strip], None]) -> None:
            together = min(summed.size, max(_AT_ONCE // max(len(self.recipe.loads), 1), 2))
            for group in self.ker.range(ceildiv(summed.size, together)):
                for i in range(together):
                    step = group * together + i
                    visit(Strip(self, {summed: step}, runs, step < summed.size))

        for stage in self._stages():
            self._sweep(stage, in_parts)
        Strip(self, {}, runs, True).store(self._writes(is_inner=False))

    def read(self, access: Access, axes: Mapping[Axis, Any]) -> tk.Scalar:
        return at_position(self.tensors[access.slot], access.at.at(axes)).item()

    def _writes(self, is_inner: bool) -> list[Write]:
        return [write for write in self.recipe.writes if (self.space.summed in write.target.at.axes) == is_inner]

    def _stages(self) -> range:
        return range(max(self._depths) + 1)

    def _shared_by_row(self) -> list[int]:
        """The floats that are the same all along a row, and that its elements use. A compiler would not hoist them."""
        steps, along = self.recipe.steps, self.recipe.dependences((), self.space.summed)
        used = {x for number in self.recipe.needed if self.space.summed in along[number] for x in steps[number].sources}
        shared = (number for number in sorted(used) if along[number] <= {self.space.kept, *self.offsets})
        return [x for x in shared if steps[x].op not in (Ops.CONST, Ops.REDUCE) and dtypes.is_float(steps[x].dtype)]

    def _sweep(self, stage: int, each_strip: Callable[[Callable[[Strip], None]], None]) -> None:
        steps = self.recipe.steps
        due = [
            number for number, step in enumerate(steps) if (step.op, self._depths[number]) == (Ops.REDUCE, stage + 1)
        ]
        writes = [write for write in self._writes(is_inner=True) if self._depths[write.value] == stage]
        partials = {number: self._start(steps[number]) for number in due}
        if partials or writes:
            each_strip(functools.partial(Strip.advance, partials=partials, writes=writes))
        for number, partial in partials.items():
            self.totals[number] = reduced(steps[number], partial, 0) if self.space.along_rows else partial

    def _start(self, step: Step) -> tk.RegisterTile:
        """Along a row, the lanes of a run share a partial result."""
        lanes = self.space.lanes
        tile = self.scope.full(self.height, lanes, identity(step), held_as(step.dtype), wide=lanes)
        return +tile[:, :1] if self.space.along_rows else tile


class Strip:
    """A tile of the wide axis, at one position along the other."""

    def __init__(self, worker: Worker, position: Mapping[Axis, Any], runs: tk.Span, is_real: Any):
        self._worker, self._space, self._recipe = worker, worker.space, worker.recipe
        lanes = self._space.lanes
        self._axes = {
            **worker.offsets,
            **position,
            self._space.run: runs.indices,
            self._space.lane: tk.Span(0, lanes).indices.T,
        }
        self._exists = (runs.indices < self._space.run.size) & is_real
        if worker.limit is not None:
            place = self._space.by_lanes(Index(((worker.limit.digit, 1),)))
            self._exists &= place.at(self._axes) < worker.limit.length
        self._loaded: dict[int, tk.Tile] = {}
        layout = worker.scope.zeros(runs.size, lanes, wide=lanes)
        steps = tuple(self._by_lanes(step) for step in self._recipe.steps)
        self._elements = Elements(self._recipe._replace(steps=steps), layout, self._axes, self._given, worker.read)

    def advance(self, partials: Mapping[int, tk.RegisterTile], writes: Sequence[Write]) -> None:
        for number, partial in partials.items():
            step = self._recipe.steps[number]
            terms = self._elements.tile(step.sources[0], functools.partial(tk.Scalar.cast, dtype=partial.dtype))
            terms = reduced(step, terms, 1) if self._space.along_rows else terms
            partial.assign(tk.apply(functools.partial(_add, step), partial, terms, self._exists))
        self.store(writes)

    def store(self, writes: Sequence[Write]) -> None:
        """All is computed before anything is stored, since a store may replace what another reads."""
        values = [self._elements.tile(write.value) for write in writes]
        for write, value in zip(writes, values, strict=True):
            if write.key is None:
                self._window(write.target).store(value)
            else:
                self._scattered(write.target, write.key).atomic_add(value)

    def _by_lanes(self, step: Step) -> Step:
        if step.op is Ops.LOAD:
            return step._replace(argument=step.argument._replace(at=self._space.by_lanes(step.argument.at)))
        return step._replace(argument=self._space.by_lanes(step.argument)) if step.op is Ops.RANGE else step

    def _given(self, number: int) -> tk.Tile | None:
        step = self._recipe.steps[number]
        if step.op is Ops.LOAD and number not in self._loaded:
            is_written = any(write.target.slot == step.argument.slot for write in self._recipe.writes)
            if is_written or self._run_of(step.argument) is not None:
                self._loaded[number] = self._worker.scope.load(self._window(step.argument), wide=self._space.lanes)
        return self._loaded.get(number, self._worker.totals.get(number))

    def _run_of(self, access: Access) -> Index | None:
        if self._worker.tensors[access.slot].shape[1] != self._space.lanes or self._space.wide not in access.at.axes:
            return None
        return self._space.whole_run(access.at)

    def _window(self, access: Access) -> tk.Global:
        run = self._space.whole_run(access.at)
        assert run is not None, "with_lanes chose lanes at which stores are whole"
        return self._worker.tensors[access.slot][tk.where(self._exists, run.at(self._axes), -1)]

    def _scattered(self, target: Access, key: int) -> tk.Global:
        (axis,) = picked_in(target.at)
        at, names = self._space.by_lanes(target.at), list(self._axes)

        def place(key: tk.Scalar, exists: tk.Scalar, *values: tk.Scalar) -> Any:
            is_inside = exists & (key >= 0) & (key < axis.size)
            return tk.where(
                is_inside, at.at({**dict(zip(names, values, strict=True)), axis: key.cast(dtypes.int64)}), -1
            )

        return self._worker.tensors[target.slot][self._elements.tile(key, place, self._exists, *self._axes.values())]


def _add(step: Step, partial: tk.Scalar, value: tk.Scalar, exists: tk.Scalar) -> Any:
    return tk.where(exists, partial + value if step.argument is Ops.ADD else tk.maximum(partial, value), partial)
