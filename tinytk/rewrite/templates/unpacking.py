"""Unpacks weights in registers.

A thread takes a *chunk* of one column, such as a whole Q4_K block, and loads its bytes 16 at a time. The recipe is then
written out for each *lane* of the chunk, so that where a lane's bits and its scale lie is settled while tracing.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Mapping, Sequence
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
from .recipe import Step

Tensor = TypeVar("Tensor")
Value: TypeAlias = int | Bits | tk.Scalar  # an int is the same in every thread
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
    rows: Rows[Tensor] | None  # to prefetch


class Chunk:
    """One chunk of each of several columns, still packed. In `axes` the columns' value is a column of indices."""

    def __init__(
        self,
        scope: tk.Scope,
        unpacking: Unpacking[tk.Global],
        axes: Mapping[Axis, Any],
        cols: Axis,
        *,
        staged: bool = False,
    ):
        """If `staged`, the bytes pass through shared memory, so that neighbouring threads load neighbouring ones."""
        self._unpacking, self._axes, self._cols = unpacking, axes, cols
        self._tiles: dict[Hashable, tk.Tile] = {cols: axes[cols]}
        for which, (units, whole, start, size, alignment) in enumerate(unpacking.runs):
            unit = 4 * units.shape[1]
            first = axes[cols] * 0 + start.at(axes)
            windows: list[tk.Tile] = []
            if whole is not None:
                windows.append(_staged(scope, whole[first // unit]) if staged else whole[first // unit])
            covered = 0 if whole is None else 4 * whole.shape[1] // unit
            windows += [units[first // unit + i] for i in range(covered, ceildiv(unit - alignment + size, unit))]
            self._tiles[which, "excess"] = (first % unit).cast(dtypes.int32)
            self._tiles |= {(which, i): scope.load(x, wide=x.shape[1]) for i, x in enumerate(windows)}

    def weights(self, lanes: range) -> tk.RegisterTile:
        """As [columns, lanes]."""

        def row(*rows: list[tk.Scalar]) -> list[tk.Scalar]:
            held = dict(zip(self._tiles, rows, strict=True))
            column = _Column(self._unpacking, {**self._axes, self._cols: held[self._cols][0]}, held)
            return [column.weight(lane) for lane in lanes]

        return tk.apply_rows(row, *self._tiles.values())


def _staged(scope: tk.Scope, words: tk.Global) -> tk.SharedTile:
    tile = scope.shared(words.shape[0], words.shape[1], words.dtype)
    scope.sync()  # the last chunk may still be being read
    tile.store(words)
    scope.sync()
    return tile


class _Column:
    """One thread's chunk. What several lanes have in common is computed once."""

    def __init__(
        self, unpacking: Unpacking[tk.Global], axes: Mapping[Axis, Any], held: Mapping[Hashable, list[tk.Scalar]]
    ):
        self._unpacking, self._steps, self._axes, self._held = unpacking, unpacking.steps, axes, held
        self._known: dict[Hashable, tuple[Value, list[Value]]] = {}  # with its sources, whose ids then stay theirs
        self._word = functools.cache(self._aligned_word)

    def weight(self, lane: int) -> tk.Scalar:
        value = self._unpacking.value
        return self._scalar(
            self._value(value, {**self._axes, self._unpacking.lane: lane}, {}), self._steps[value].dtype
        )

    def _value(self, which: int, axes: Mapping[Axis, Any], found: dict[int, Value]) -> Value:
        if which not in found:
            found[which] = self._evaluated(which, axes, found)
        return found[which]

    def _evaluated(self, which: int, axes: Mapping[Axis, Any], found: dict[int, Value]) -> Value:
        step = self._steps[which]
        if step.op is Ops.CONST and not dtypes.is_float(step.dtype):
            return step.argument
        if step.op is Ops.RANGE:
            return step.argument.at(axes)
        if step.op is Ops.LOAD:
            return self._loaded(step, axes)
        if step.op is Ops.INDEX:
            key = self._scalar(self._value(step.sources[0], axes, found), self._steps[step.sources[0]].dtype)
            is_inside = (key >= 0) & (key < step.argument.size)
            entry = self._value(step.sources[1], {**axes, step.argument: tk.where(is_inside, key, 0)}, {})
            return tk.where(is_inside, self._scalar(entry, step.dtype), number(0, step.dtype))
        if step.op is Ops.WHERE and isinstance(condition := self._value(step.sources[0], axes, found), int):
            return self._value(step.sources[1 if condition else 2], axes, found)
        sources = [self._value(source, axes, found) for source in step.sources]
        name = (which, *(id(x) if isinstance(x, tk.Scalar) else x for x in sources))
        if name not in self._known:
            self._known[name] = self._applied(step, sources), sources
        return self._known[name][0]

    def _loaded(self, step: Step, axes: Mapping[Axis, Any]) -> Value:
        if not isinstance(step.argument, InRun):
            return at_position(self._unpacking.tensors[step.argument.slot], step.argument.at.at(axes)).item()
        word, byte = divmod(step.argument.offset.at(axes), 4)
        raw = Bits((Field((step.argument.run, word), 8 * byte, 8 * step.dtype.itemsize),))
        if step.dtype in dtypes.ints and (value := raw.wrapped(step.dtype)) is not None:
            return value
        return self._scalar(raw, _UNSIGNED[step.dtype.itemsize]).bitcast(step.dtype)

    def _applied(self, step: Step, sources: Sequence[Value]) -> Value:
        kinds = [self._steps[source].dtype for source in step.sources]
        if sources and all(isinstance(x, int) for x in sources) and step.op in _FOLDED and dtypes.bool not in kinds:
            folded = python_alu[step.op](*sources)
            return folded if step.dtype in dtypes.weaks else truncate[step.dtype](folded)
        x, *others = sources[::-1] if step.op in _COMMUTING and isinstance(sources[0], int) else sources or [0]
        other = others[0] if others else None
        if isinstance(x, Bits) and len(others) < 2 and not isinstance(other, tk.Scalar):
            is_conversion = step.op is Ops.CAST and step.dtype == dtypes.float32
            found = x.as_float(self._word) if is_conversion else bits.applied(step.op, step.dtype, x, other)
            if found is not None:
                return found
        return computed(step, list(map(self._scalar, sources, kinds)), kinds)

    def _scalar(self, value: Value, dtype: DType) -> tk.Scalar:
        if isinstance(value, Bits):
            return value.as_integer(self._word, dtype)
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
