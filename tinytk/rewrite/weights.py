"""Finds weights: tensors in memory, or expressions that unpack them from fewer bytes, as GGUF's formats are."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tinygrad import UOp, dtypes
from tinygrad.helpers import ceildiv
from tinygrad.uop.ops import Ops

from ..adapter.graphs import arange_step
from .arguments import View, in_rows, in_runs
from .expressions import INLINED, Expressions, Unsupported, is_stored
from .indices import Axis, Index
from .offsets import offsets_in
from .plans import Gather, Plan
from .templates.recipe import Access, Recipe, Step, picked_in
from .templates.unpacking import InRun, Rows, Run, Unpacking
from .templates.weights import Dense
from .traversal import sources
from .views import FLOATS, Element, is_static, size_of

_MOST_OPS = 300  # views included
_MOST_ELEMENTS_PER_BYTE = 8  # more come from broadcasting, or from looking up an embedding
_CHUNKS = range(256, 0, -32)  # elements that one thread unpacks
_MOST_CHUNK_BYTES, _ELEMENTS_PER_LONE_LOAD = 224, 16
_WORD_BYTES, _LOAD_BYTES = 4, 16


def packed_tensors(u: UOp, plans: Mapping[UOp, Plan]) -> tuple[UOp, ...]:
    """The tensors in memory from which `u` is unpacked. There are none unless they are integers, and smaller."""
    stored, tables, seen, due = [], set[UOp](), {u}, [u]
    while due and len(seen) <= _MOST_OPS:
        if is_stored(x := due.pop()):
            stored.append(x)
            continue
        inputs = sources(x)
        if isinstance(gather := plans.get(x), Gather):
            inputs = gather.key.tensor, gather.value.tensor
            tables.add(gather.value.tensor)
        elif not is_static(x) or (x.op not in (*INLINED, Ops.CONST) and arange_step(x) is None):
            return ()
        due += [source for source in dict.fromkeys(inputs) if source not in seen]
        seen.update(inputs)
    codes = [x for x in stored if x not in tables]
    if due or not codes or max(codes, key=_bytes).dtype not in dtypes.ints:
        return ()
    return tuple(stored) if size_of(u) // _MOST_ELEMENTS_PER_BYTE <= sum(map(_bytes, codes)) < _bytes(u) else ()


def dense(weight: Element, depth: Axis) -> Dense[View] | None:
    """If it is a tensor in memory, or casts of one, with adjacent elements along `depth`."""
    beneath = weight.tensor.base
    while beneath.op is Ops.CAST:
        beneath = beneath.src[0].base
    if not is_stored(beneath) or (found := _inlined(weight, {})) is None:
        return None
    load, *casts = (found[0][number] for number in Recipe(found[0], ()).inputs(found[1]))
    if load.op is not Ops.LOAD or any(step.op is not Ops.CAST or step.dtype not in FLOATS for step in casts):
        return None
    start = load.argument.substituted({depth: Index()})
    if load.dtype not in FLOATS or load.argument.at != start.at + depth.value or offsets_in([start.at]):
        return None
    return Dense(Rows(*in_rows(start, depth.size)), tuple(step.dtype for step in casts))


def unpacking(weight: Element, depth: Axis, plans: Mapping[UOp, Plan]) -> Unpacking[View] | None:
    """With the largest chunk whose bytes fit in a thread's registers."""
    if (found := _inlined(weight, plans)) is None:
        return None
    sizes = (size for size in _CHUNKS if depth.size % size == 0)
    return next(filter(None, (_Chunks(depth, size).unpacking(*found) for size in sizes)), None)


def _inlined(weight: Element, plans: Mapping[UOp, Plan]) -> tuple[tuple[Step, ...], int] | None:
    expressions = Expressions(is_stored, plans)
    try:
        value = expressions.value(weight)
    except Unsupported:
        return None
    return tuple(expressions.steps), expressions.unrounded(value)


class _Chunks:
    """Cuts the depth into chunks, within each of which every element's place is a constant."""

    def __init__(self, depth: Axis, size: int):
        self._chunk, self._lane = Axis("chunk", depth.size // size), Axis("lane", size)
        self._split = {depth: self._chunk.value * size + self._lane.value}

    def unpacking(self, steps: Sequence[Step], value: int) -> Unpacking[View] | None:
        steps = [self._in_chunks(step) for step in steps]
        groups: dict[Element, dict[int, Index]] = {}  # the loads that start from one place, with their offsets
        for number in (number for number in Recipe(tuple(steps), ()).inputs(value) if steps[number].op is Ops.LOAD):
            u, at = steps[number].argument
            offset = Index(tuple(term for term in at.terms if _axes_of(term[0].of) == {self._lane}), at.constant)
            groups.setdefault(Element(u, at + offset * -1), {})[number] = offset
        runs, tensors, lone_loads = list[Run[View]](), list[View](), 0
        for start, offsets in groups.items():
            if (found := self._run(start, list(offsets.values()))) is not None:
                run, first = found
                places = {
                    number: InRun(len(runs), offset * start.tensor.dtype.itemsize + -first)
                    for number, offset in offsets.items()
                }
                runs.append(run)
            else:
                places = {number: Access(len(tensors), start.at + offset) for number, offset in offsets.items()}  # type: ignore[misc]
                tensors.append(in_runs(start.tensor))
                lone_loads += sum(map(self._count, places.values()))  # type: ignore[arg-type]
            for number, place in places.items():
                steps[number] = steps[number]._replace(argument=place)
        is_too_large = sum(run.size for run in runs) > _MOST_CHUNK_BYTES
        if not runs or is_too_large or lone_loads * _ELEMENTS_PER_LONE_LOAD > self._lane.size:
            return None
        used = tuple(step._replace(argument=None) if isinstance(step.argument, Element) else step for step in steps)
        return Unpacking(used, value, self._chunk, self._lane, tuple(runs), tuple(tensors))

    def _in_chunks(self, step: Step) -> Step:
        return (
            step._replace(argument=step.argument.substituted(self._split)) if step.op in (Ops.LOAD, Ops.RANGE) else step
        )

    def _run(self, start: Element, offsets: Sequence[Index]) -> tuple[Run[View], int] | None:
        """The bytes that cover these elements, and how far from `start` they begin."""
        u, at = start
        itemsize, unit = u.dtype.itemsize, math.gcd(_bytes(u), _LOAD_BYTES)
        if (
            self._lane in at.axes
            or picked_in(at)
            or unit < _WORD_BYTES
            or itemsize > _WORD_BYTES
            or u.dtype == dtypes.bool
        ):
            return None
        alignment = math.gcd(unit, *(factor * itemsize for _, factor in at.terms))
        first = min(offset.bounds[0] for offset in offsets) * itemsize // alignment * alignment
        size = (max(offset.bounds[1] for offset in offsets) + 1) * itemsize - first
        if size > max(4 * self._lane.size, _MOST_CHUNK_BYTES):
            return None
        units, begin = in_runs(u, unit // _WORD_BYTES, dtypes.uint32), at * itemsize + first
        count, lanes = ceildiv(size, unit), units.shape[1]
        is_inside = begin.bounds[0] >= 0 and begin.bounds[1] + size <= _bytes(u)  # padding reads beyond its source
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


def _bytes(u: UOp) -> int:
    return size_of(u) * u.dtype.itemsize
