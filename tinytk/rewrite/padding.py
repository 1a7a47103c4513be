"""Gives work on symbolic shapes its largest shape, at which it can be planned like any other.

A value's *twin* has that shape, and equals the value where the value exists. The rest of it may hold anything, so it
never takes part in a reduction. extents.py later spares the kernels that rest.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from tinygrad import UOp
from tinygrad.helpers import all_int
from tinygrad.uop.ops import Ops, sint

from ..adapter.graphs import has_shape, written_in
from .templates.elements import ELEMENTWISE
from .traversal import inputs_first, readers_in, sources, with_sources
from .views import size_of

_DIVISIONS = (Ops.CDIV, Ops.CMOD, Ops.FLOORDIV, Ops.FLOORMOD)
_LEAST_TERMS = 2**12  # with fewer, tinygrad's one kernel is faster than ours and a copy


class Padding:
    """In `sink`, twins compute `reductions`, the element-wise work around those, and what is stored."""

    def __init__(self, sink: UOp, without: Collection[UOp] = ()):
        self.reductions: dict[UOp, UOp] = {}  # each with its twin
        self._values: dict[UOp, UOp] = {}  # what each of the graph's has become
        self._twins: dict[UOp, UOp] = {}
        self._free: set[UOp] = set()  # whose twins need no padded copy that a reduction does not need anyway
        self._replaced: set[UOp] = set()
        order = inputs_first([sink], sources)
        self._sink, self._readers, self._written = sink, readers_in(order), written_in(order)
        for u in order:
            self._values[u] = with_sources(u, self._values.__getitem__)
            if u not in without and any(map(_is_symbolic, (u, *sources(u)))):
                self._visit(u)
        self.sink = self._values[sink]

    def _visit(self, u: UOp) -> None:
        if u.op is Ops.STORE:
            self._store(u)
            return
        if u.op is Ops.AFTER:
            self._result(u)
            return
        if u.op in _DIVISIONS and _is_symbolic(u.src[1]) and u.src[1].device is not None:
            self._values[u] = self._values[u].contiguous()  # or a CPU would stop at a zero in the rest of the divisor
            return
        if (twin := self._twin(u)) is None or twin.shape != u.max_shape:
            return
        self._twins[u] = twin
        symbolic = [x for x in sources(u) if _is_symbolic(x)]
        if u.op is Ops.REDUCE:
            self.reductions[u] = twin
        elif not self._free.issuperset(symbolic):
            return
        self._free.add(u)
        if u.op is Ops.REDUCE or not self._replaced.isdisjoint(symbolic):
            self._replaced.add(u)
            self._values[u] = twin.shrink_to(u.shape)

    def _store(self, u: UOp) -> None:
        target, value = u.src[:2]
        is_alike = value.max_shape == target.max_shape and value.device == target.device
        if value in self._twins and is_alike and size_of(value) >= _LEAST_TERMS:
            store = self._values[u]
            self._values[u] = store.replace(
                src=(store.src[0], self._twins[value].shrink_to(value.shape), *store.src[2:])
            )

    def _result(self, u: UOp) -> None:
        """A function's result is a parameter of a symbolic shape, whose memory has the largest."""
        param, (store, *others) = u.src[0], self._values[u].src[1:]
        if param.op is not Ops.PARAM or others or store.op is not Ops.STORE or self._readers[u] != [self._sink]:
            return
        target = store.src[0]
        is_start = target.op is Ops.SHRINK and target.src[0] is param and target.max_shape == param.max_shape
        if is_start and set(self._readers[param]) == {u, target} and self._readers[target] == [u.src[1]]:
            whole = _at_largest(param)
            self._values[u] = whole.after(
                store.replace(src=(target.replace(src=(whole, *target.src[1:])), *store.src[1:]))
            )

    def _twin(self, u: UOp) -> UOp | None:
        if not has_shape(u) or 0 in u.max_shape:
            return None
        if u.op is Ops.PARAM:  # its memory has that shape already
            return None if u in self._written else _at_largest(u)
        if u.op in (*ELEMENTWISE, Ops.STACK, Ops.PERMUTE, Ops.CONTIGUOUS):
            return with_sources(u, self._padded) if _broadcasts_alike(u) else None
        if not sources(u) or not has_shape(source := u.src[0]):
            return None
        match u.op:
            case Ops.REDUCE if (
                all_int(source.shape[: u.arg[1]]) and u.device is not None and size_of(source) >= _LEAST_TERMS
            ):
                return with_sources(u, self._padded)
            case Ops.EXPAND:
                return self._padded(source).expand(u.max_shape)
            case Ops.RESHAPE if _stretches(u.shape) == _stretches(source.shape):
                return self._padded(source).reshape(u.max_shape)
            case Ops.SHRINK | Ops.PAD if all_int(starts := [start for start, _ in u.marg]):
                return self._cut(u, starts)
        return None

    def _cut(self, u: UOp, starts: Sequence[int]) -> UOp | None:
        """Of a SHRINK or a PAD. Zeros that pad a symbolic axis are real, and a twin does not have them."""
        source = u.src[0]
        axes = list(zip(starts, u.max_shape, source.max_shape, strict=True))
        if u.op is Ops.SHRINK:
            fits = all(start + size <= whole for start, size, whole in axes)
            return (
                self._padded(source).shrink(tuple((start, start + size) for start, size, _ in axes)) if fits else None
            )
        if not all(all_int((old, new)) or old is new for old, new in zip(source.shape, u.shape, strict=True)):
            return None
        return self._padded(source).pad(tuple((start, size - start - part) for start, size, part in axes))

    def _padded(self, u: UOp) -> UOp:
        if not _is_symbolic(u):
            return self._values[u]
        return self._twins[u] if u in self._twins else self._values[u].pad_to(u.max_shape)


def _at_largest(param: UOp) -> UOp:
    return UOp.param(param.arg.slot, param.dtype, param.max_shape, param.device)


def _is_symbolic(u: UOp) -> bool:
    return has_shape(u) and not all_int(u.shape)


def _broadcasts_alike(u: UOp) -> bool:
    if u.op not in ELEMENTWISE:
        return True
    pairs = (pair for x in u.src for pair in zip(reversed(x.max_shape), reversed(u.max_shape), strict=False))
    return all(size in (1, whole) for size, whole in pairs)


def _stretches(shape: Sequence[sint]) -> list[object]:
    """Its symbolic axes, and the number of elements before, between and after them."""
    found: list[object] = [1]
    for size in shape:
        if isinstance(size, UOp):
            found += [size.key, 1]
        else:
            found[-1] *= size  # type: ignore[operator]
    return found
