"""Unpacks weights in registers.

A thread takes a *chunk* of one column, such as a whole Q4_K block, and loads its bytes 16 at a time. The recipe is then
written out for each *lane* of the chunk, so that where a lane's bits and its scale lie is settled while tracing.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

from tinygrad import dtypes
from tinygrad.dtype import DType, truncate
from tinygrad.helpers import ceildiv
from tinygrad.uop.ops import Ops, python_alu

import tinytk as tk

from ..indices import Axis, Index
from . import bits
from .bits import Bits, Field
from .elements import at_position, computed, number
from .recipe import Access, Step

Tensor = TypeVar("Tensor")
Value: TypeAlias = int | Bits | tk.Scalar  # an int is the same in every thread
Kind = TypeVar("Kind", bound="Column")
_LONGEST_TABLE = 256
_UNSIGNED = {1: dtypes.uint8, 2: dtypes.uint16, 4: dtypes.uint32}
_FOLDED = (Ops.ADD, Ops.MUL, Ops.CMPLT, Ops.CMPNE, Ops.CMPEQ)
_COMMUTING = (Ops.ADD, Ops.MUL, Ops.AND, Ops.OR)


class Rows(NamedTuple, Generic[Tensor]):
    """A column's weights, along all of the depth, are row `at` of `matrix`."""

    matrix: Tensor
    at: Index

    def window(self, axes: Mapping[Axis, Any]) -> tk.Global:
        matrix: Any = self.matrix
        window: tk.Global = matrix[self.at.at(axes)]
        return window


class Run(NamedTuple, Generic[Tensor]):
    """`size` bytes from `start`, which is a multiple of `alignment`.

    A row of `units` is the words of one load. The same row of `whole` also has as many of the next as every run needs.
    """

    units: Tensor
    whole: Tensor | None
    start: Index
    size: int
    alignment: int
    unit: int  # the bytes of one load


class InRun(NamedTuple):
    run: int
    offset: Index  # in bytes; it depends only on the lane


class Unpacking(NamedTuple, Generic[Tensor]):
    """A load's argument is an InRun, or else an Access to one of `tensors`, such as a lookup table."""

    steps: tuple[Step, ...]
    value: int
    chunk: Axis
    lane: Axis
    runs: tuple[Run[Tensor], ...]
    tensors: tuple[Tensor, ...]


class Stage:
    """Shared memory through which chunks pass, so that neighbouring threads load neighbouring bytes, a turn ahead."""

    def __init__(self, scope: tk.Scope, cols: int, unpackings: Iterable[Unpacking[tk.Global]]):
        self._scope = scope
        widths = (
            (which, run.whole.shape[1])
            for each in unpackings
            for which, run in enumerate(each.runs)
            if run.whole is not None
        )
        self.tiles = {key: scope.shared(cols, key[1], dtypes.uint32) for key in dict.fromkeys(widths)}

    def fetch(self, unpacking: Unpacking[tk.Global], axes: Mapping[Axis, Any], cols: Axis) -> None:
        self._scope.sync()  # the last chunk may still be being read
        for which, run in enumerate(unpacking.runs):
            if run.whole is not None:
                self.tiles[which, run.whole.shape[1]].store(run.whole[_start_of(run, axes, cols) // run.unit])


class Chunk:
    """One chunk of each of several columns, still packed. In `axes` the columns' value is a column of indices."""

    def __init__(
        self,
        scope: tk.Scope,
        unpacking: Unpacking[tk.Global],
        axes: Mapping[Axis, Any],
        cols: Axis,
        stage: Stage | None = None,
    ):
        """A `stage` has been told to fetch this chunk."""
        self._unpacking, self._axes, self._cols = unpacking, axes, cols
        self._tiles: dict[Hashable, tk.Tile] = {}
        if stage is not None:
            scope.sync()
        for which, run in enumerate(unpacking.runs):
            start, unit = _start_of(run, axes, cols), run.unit
            windows: list[tk.Tile] = []
            if run.whole is not None:
                windows.append(run.whole[start // unit] if stage is None else stage.tiles[which, run.whole.shape[1]])
            covered = 0 if run.whole is None else 4 * run.whole.shape[1] // unit
            windows += [
                run.units[start // unit + i] for i in range(covered, ceildiv(unit - run.alignment + run.size, unit))
            ]
            self._tiles[which, "excess"] = start % unit
            self._tiles |= {(which, i): scope.load(x, wide=x.shape[1]) for i, x in enumerate(windows)}

    def weights(self, lanes: range) -> tk.RegisterTile:
        """As [columns, lanes]."""
        dtype = self._unpacking.steps[self._unpacking.value].dtype
        return self.apply(Column, lambda column: [column.scalar(column.value(lane), dtype) for lane in lanes])

    def apply(self, kind: type[Kind], function: Callable[..., list[tk.Scalar]], *others: tk.Tile) -> tk.RegisterTile:
        """`function` gets each column's chunk as a `kind`, and then its row of each of `others`."""

        def row(col: list[tk.Scalar], *rows: list[tk.Scalar]) -> list[tk.Scalar]:
            held = dict(zip(self._tiles, rows, strict=False))
            return function(kind(self._unpacking, {**self._axes, self._cols: col[0]}, held), *rows[len(held) :])

        return tk.apply_rows(row, self._axes[self._cols], *self._tiles.values(), *others)


def with_tables(ker: tk.Block, unpacking: Unpacking[tk.Global]) -> Unpacking[tk.Global]:
    """Small lookup tables go to shared memory, which takes a 32-bit index as it is."""
    is_small = (ker.target.is_gpu and x.shape[0] <= _LONGEST_TABLE for x in unpacking.tensors)
    return unpacking._replace(
        tensors=tuple(ker.table(x) if small else x for x, small in zip(unpacking.tensors, is_small, strict=True))
    )


def _start_of(run: Run[tk.Global], axes: Mapping[Axis, Any], cols: Axis) -> tk.Tile:
    """A column, even if all the columns share their bytes."""
    start: tk.Tile = axes[cols] * 0 + run.start.at(axes)
    return start


class Column:
    """One thread's chunk. What several lanes have in common is computed once."""

    def __init__(
        self, unpacking: Unpacking[tk.Global], axes: Mapping[Axis, Any], held: Mapping[Hashable, list[tk.Scalar]]
    ):
        self._unpacking, self.steps, self._axes, self._held = unpacking, unpacking.steps, axes, held
        self._known: dict[Hashable, tuple[Value, Sequence[Value]]] = {}  # with its sources, whose ids then stay theirs
        self.word = functools.cache(self._aligned_word)

    def value(self, lane: int) -> Value:
        return self._value(self._unpacking.value, {**self._axes, self._unpacking.lane: lane}, {})

    def remembered(self, what: Hashable, sources: Sequence[Value], make: Callable[[], Value]) -> Value:
        name = (what, *(x if isinstance(x, int | Bits) else id(x) for x in sources))
        if name not in self._known:
            self._known[name] = make(), sources
        return self._known[name][0]

    def _value(self, which: int, axes: Mapping[Axis, Any], found: dict[int, Value]) -> Value:
        if which not in found:
            found[which] = self._evaluated(which, axes, found)
        return found[which]

    def _evaluated(self, which: int, axes: Mapping[Axis, Any], found: dict[int, Value]) -> Value:
        step = self.steps[which]
        if step.op is Ops.CONST and not dtypes.is_float(step.dtype):
            return step.argument
        if step.op is Ops.RANGE:
            return step.argument.at(axes)
        if step.op is Ops.LOAD:
            return self._loaded(step, axes)
        if step.op is Ops.INDEX:
            key = self._value(step.sources[0], axes, found)
            lane = axes[self._unpacking.lane] if which in self._placed_by_lane else None
            return self.remembered((which, lane), [key], lambda: self._looked_up(step, key, axes))
        if step.op is Ops.WHERE and isinstance(condition := self._value(step.sources[0], axes, found), int):
            return self._value(step.sources[1 if condition else 2], axes, found)
        sources = [self._value(source, axes, found) for source in step.sources]
        return self.remembered(which, sources, lambda: self.applied(which, sources))

    def _looked_up(self, step: Step, key: Value, axes: Mapping[Axis, Any]) -> tk.Scalar:
        index = self.scalar(key, self.steps[step.sources[0]].dtype)
        is_inside = (index >= 0) & (index < step.argument.size)
        entry = self._value(step.sources[1], {**axes, step.argument: tk.where(is_inside, index, 0)}, {})
        found: tk.Scalar = tk.where(is_inside, self.scalar(entry, step.dtype), number(0, step.dtype))
        return found

    @functools.cached_property
    def _placed_by_lane(self) -> set[int]:
        """The lookups whose entry is more than a load at the key alone."""
        entries = {which: self.steps[step.sources[1]] for which, step in enumerate(self.steps) if step.op is Ops.INDEX}
        plain = {
            which
            for which, x in entries.items()
            if isinstance(x.argument, Access) and self._unpacking.lane not in x.argument.at.axes
        }
        return entries.keys() - plain

    def _loaded(self, step: Step, axes: Mapping[Axis, Any]) -> Value:
        if not isinstance(step.argument, InRun):
            return at_position(self._unpacking.tensors[step.argument.slot], step.argument.at.at(axes)).item()
        word, byte = divmod(step.argument.offset.at(axes), 4)
        raw = Bits((Field((step.argument.run, word), 8 * byte, 8 * step.dtype.itemsize),))
        if step.dtype in dtypes.ints and (value := raw.wrapped(step.dtype)) is not None:
            return value
        return self.scalar(raw, _UNSIGNED[step.dtype.itemsize]).bitcast(step.dtype)

    def applied(self, which: int, sources: Sequence[Value]) -> Value:
        step = self.steps[which]
        kinds = [self.steps[source].dtype for source in step.sources]
        if sources and all(isinstance(x, int) for x in sources) and step.op in _FOLDED and dtypes.bool not in kinds:
            folded = python_alu[step.op](*sources)
            return folded if step.dtype in dtypes.weaks else truncate[step.dtype](folded)
        x, *others = sources[::-1] if step.op in _COMMUTING and isinstance(sources[0], int) else sources or [0]
        other = others[0] if others else None
        if isinstance(x, Bits) and len(others) < 2 and isinstance(other, int | Bits | None):
            is_conversion = step.op is Ops.CAST and step.dtype == dtypes.float32
            found = x.as_float(self.word) if is_conversion else bits.applied(step.op, step.dtype, x, other)
            if found is not None:
                return found
        return computed(step, list(map(self.scalar, sources, kinds)), kinds)

    def scalar(self, value: Value, dtype: DType) -> tk.Scalar:
        if isinstance(value, Bits):
            return value.as_integer(self.word, dtype)
        return number(value, dtype) if isinstance(value, int) else value

    def _aligned_word(self, name: Any) -> tk.Scalar:
        """Counted from the run's start, which may lie some way into the first load."""
        which, index = name
        run = self._unpacking.runs[which]
        lanes, (excess,) = run.units.shape[1], self._held[which, "excess"]
        parts = itertools.takewhile(self._held.__contains__, ((which, i) for i in itertools.count()))
        words = [word for part in parts for word in self._held[part]]

        def word(index: int, step: int) -> tk.Scalar:
            """After the skips of `step` words or more."""
            if step >= lanes:
                return words[min(index, len(words) - 1)]  # one beyond them is shifted out
            if run.alignment > 4 * step:
                return word(index, 2 * step)
            return tk.where(excess & 4 * step != 0, word(index + step, 2 * step), word(index, 2 * step))

        if run.alignment >= 4:
            return word(index, 1)
        pair = word(index + 1, 1).cast(dtypes.uint64) << 32 | word(index, 1).cast(dtypes.uint64)
        return (pair >> (excess % 4 * 8).cast(dtypes.uint64)).cast(dtypes.uint32)
