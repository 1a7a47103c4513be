"""Cuts an unpacking expression's depth into chunks, within each of which every element's place is a constant."""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence
from dataclasses import replace

from tinygrad import dtypes
from tinygrad.helpers import ceildiv
from tinygrad.uop.ops import Ops

from .arguments import View, in_runs
from .indices import Axis, Index
from .templates.recipe import Access, Recipe, Step, picked_in
from .templates.unpacking import InRun, Run, Unpacking
from .views import Element, bytes_of

_CHUNKS = range(256, 0, -32)  # elements that one thread unpacks
_MOST_CHUNK_BYTES, _ELEMENTS_PER_LONE_LOAD = 224, 16
_WORD_BYTES, _LOAD_BYTES = 4, 16


def in_chunks(steps: Sequence[Step], value: int, depth: Axis) -> Unpacking[View] | None:
    """With the largest chunk whose bytes fit in a thread's registers."""
    sizes = (size for size in _CHUNKS if depth.size % size == 0)
    return next(filter(None, (_Chunks(depth, size).unpacking(steps, value) for size in sizes)), None)


class _Chunks:
    def __init__(self, depth: Axis, size: int):
        self._chunk, self._lane = Axis("chunk", depth.size // size), Axis("lane", size)
        self._split = {depth: self._chunk.value * size + self._lane.value}

    def unpacking(self, given: Sequence[Step], value: int) -> Unpacking[View] | None:
        """Loads that start from one place become a run. Those that cannot are made one element at a time."""
        steps = [self._split_up(step) for step in given]
        runs, tensors, lone_loads = list[Run[View]](), list[View](), 0
        places: dict[int, InRun | Access] = {}
        for start, offsets in self._by_start(steps, value).items():
            if (found := self._run(start, list(offsets.values()))) is not None:
                run, first = found
                itemsize = start.tensor.dtype.itemsize
                places |= {number: InRun(len(runs), offset * itemsize + -first) for number, offset in offsets.items()}
                runs.append(run)
                continue
            accesses = {number: Access(len(tensors), start.at + offset) for number, offset in offsets.items()}
            places |= accesses
            tensors.append(in_runs(start.tensor))
            lone_loads += sum(map(self._count, accesses.values()))
        is_too_large = sum(run.size for run in runs) > _MOST_CHUNK_BYTES
        if not runs or is_too_large or lone_loads * _ELEMENTS_PER_LONE_LOAD > self._lane.size:
            return None
        placed = (x._replace(argument=places.get(number)) if x.op is Ops.LOAD else x for number, x in enumerate(steps))
        return Unpacking(tuple(placed), value, self._chunk, self._lane, tuple(runs), tuple(tensors))

    def _split_up(self, step: Step) -> Step:
        has_place = step.op in (Ops.LOAD, Ops.RANGE)
        return step._replace(argument=step.argument.substituted(self._split)) if has_place else step

    def _by_start(self, steps: Sequence[Step], value: int) -> dict[Element, dict[int, Index]]:
        """Each load's offset from a start that is the same for all the lanes."""
        groups: dict[Element, dict[int, Index]] = collections.defaultdict(dict)
        for number in (number for number in Recipe(tuple(steps), ()).inputs(value) if steps[number].op is Ops.LOAD):
            u, at = steps[number].argument
            offset = Index(tuple(term for term in at.terms if _axes_of(term[0].of) == {self._lane}), at.constant)
            groups[Element(u, at + offset * -1)][number] = offset
        return groups

    def _run(self, start: Element, offsets: Sequence[Index]) -> tuple[Run[View], int] | None:
        """The bytes that cover these elements, and how far from `start` they begin."""
        u, at = start
        itemsize, unit = u.dtype.itemsize, math.gcd(bytes_of(u), _LOAD_BYTES)
        fits_words = unit >= _WORD_BYTES >= itemsize and u.dtype != dtypes.bool
        if self._lane in at.axes or picked_in(at) or not fits_words:
            return None
        alignment = math.gcd(unit, *(factor * itemsize for _, factor in at.terms))
        first = min(offset.bounds[0] for offset in offsets) * itemsize // alignment * alignment
        size = (max(offset.bounds[1] for offset in offsets) + 1) * itemsize - first
        if size > max(4 * self._lane.size, _MOST_CHUNK_BYTES):
            return None
        units, begin = in_runs(u, unit // _WORD_BYTES, dtypes.uint32), at * itemsize + first
        count, lanes = ceildiv(size, unit), units.shape[1]
        is_inside = begin.bounds[0] >= 0 and begin.bounds[1] + size <= bytes_of(u)  # padding reads beyond its source
        whole = replace(units, shape=(units.shape[0] - count + 1, count * lanes)) if is_inside and count > 2 else None
        return Run(units, whole, begin, size, alignment, unit), first

    def _count(self, access: Access) -> int:
        """Of the elements that a chunk reads. A lookup table stays in the cache, and does not count."""
        if picked_in(access.at):
            return 0
        others = dict.fromkeys(access.at.axes, 0)
        return len({access.at.at(others | {self._lane: lane}) for lane in range(self._lane.size)})


def _axes_of(of: Axis | Index) -> frozenset[Axis]:
    return of.axes if isinstance(of, Index) else frozenset([of])
