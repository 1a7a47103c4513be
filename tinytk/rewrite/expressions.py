"""Inlines a graph's element-wise ops and views as the steps of a recipe."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from tinygrad import UOp, dtypes
from tinygrad.dtype import Invalid
from tinygrad.uop.ops import GroupOp, Ops

from ..adapter.graphs import arange_step, is_reinterpreted_input
from .algebra import COMPARISONS, Steps
from .indices import Index, ravel, unravel
from .offsets import as_index, is_offset_slice, is_variable, through_view
from .plans import Gather, Plan
from .templates.elements import ELEMENTWISE
from .views import FLOATS, HALVES, Element, is_static, moved, operand, shape_of

_STORED = (*FLOATS, *dtypes.ints, dtypes.bool)
_MOST_STACKED = 16
_STORED_BY_TINYGRAD = (Ops.AFTER, Ops.PARAM, Ops.BUFFER, Ops.COPY, Ops.MSTACK, Ops.MSELECT, Ops.CONTIGUOUS)
INLINED = frozenset((*ELEMENTWISE, *GroupOp.Movement, Ops.STACK))


class Unsupported(Exception):
    """Work that stays tinygrad's. The message says why, in the report."""


class Misfit(Exception):
    """Values that cannot share a kernel."""


def is_stored(u: UOp) -> bool:
    return (u.op in _STORED_BY_TINYGRAD and not is_variable(u)) or is_reinterpreted_input(u)


def check_storable(u: UOp) -> None:
    if not is_static(u) and not is_offset_slice(u):
        raise Unsupported("it is empty" if 0 in u.max_shape else "a shape is symbolic")
    if u.dtype not in _STORED:
        raise Unsupported(f"it has values of {u.dtype}")


class Expressions(Steps):
    """The steps of one kernel. Inlining stops at what `is_read` from memory.

    A load's argument is an Element until the kernel's tensors are known.
    """

    def __init__(self, is_read: Callable[[UOp], bool], plans: Mapping[UOp, Plan]):
        super().__init__()
        self.results: dict[UOp, tuple[Index, int]] = {}  # what the kernel itself computes: where, and in which step
        self._is_read, self._plans = is_read, plans
        self._values: dict[Element, int] = {}

    def value(self, element: Element) -> int:
        if element.tensor in self.results:
            at, number = self.results[element.tensor]
            if at != element.at:
                raise Misfit
            return number
        if element not in self._values:
            self._values[element] = self._loaded(element) if self._is_read(element.tensor) else self.inlined(element)
        return self._values[element]

    def unpacked(self, element: Element) -> int:
        """With all of it inlined that is not in memory already, lookups in tables too."""
        usual, self._is_read = self._is_read, is_stored
        try:
            return self.value(element)
        finally:
            self._is_read = usual

    def inlined(self, element: Element) -> int:
        u, at = element
        if isinstance(gather := self._plans.get(u), Gather):
            key, entry = (x.substituted({gather.kept: at}) for x in (gather.key, gather.value))
            sources = self.value(key), self.unpacked(entry) if gather.packed else self.value(entry)
            return self.add(Ops.INDEX, u.dtype, *sources, argument=gather.picked)
        check_inlined(u)
        if is_variable(u):
            return self.cast(self._position(as_index(u)), u.dtype)
        if u.op is Ops.CONST:
            return self.constant(u.val, u.dtype)
        if u.op is Ops.PAD:
            return self._padded(u, at)
        if u.op in GroupOp.Movement:
            return self.value(through_view(u, at))
        if u.op is Ops.STACK:
            return self._stacked(u, at)
        if (step := arange_step(u)) is not None:
            count = self.cast(self._position(at + 1), u.dtype)
            return count if step == 1 else self.add(Ops.MUL, u.dtype, count, self.constant(step, u.dtype))
        return self._applied(u, [self.value(operand(u, source, at)) for source in u.src])

    def _loaded(self, element: Element) -> int:
        check_storable(element.tensor)
        return self.add(Ops.LOAD, element.tensor.dtype, argument=element)

    def _position(self, at: Index) -> int:
        return self.add(Ops.RANGE, dtypes.weakint, argument=at)

    def _below(self, at: Index, limit: int) -> int:
        return self.add(Ops.CMPLT, dtypes.bool, self._position(at), self.constant(limit, dtypes.weakint))

    def _padded(self, u: UOp, at: Index) -> int:
        zero, found = self.constant(0, u.dtype), self.value(moved(u, at))
        for x, (start, _), size in zip(unravel(at, shape_of(u)), u.marg, shape_of(u.src[0]), strict=True):
            if x.bounds[0] < start:
                found = self.add(Ops.WHERE, u.dtype, self._below(x, start), zero, found)
            if x.bounds[1] >= start + size:
                found = self.add(Ops.WHERE, u.dtype, self._below(x, start + size), found, zero)
        return found

    def _stacked(self, u: UOp, at: Index) -> int:
        which, *rest = unravel(at, shape_of(u))
        inner = ravel(rest, shape_of(u)[1:])
        first, last = (min(max(bound, 0), len(u.src) - 1) for bound in which.bounds)
        found = self.value(Element(u.src[last], inner))
        for part in reversed(range(first, last)):
            value = self.value(Element(u.src[part], inner))
            found = self.add(Ops.WHERE, u.dtype, self._below(which, part + 1), value, found)
        return found

    def _applied(self, u: UOp, sources: list[int]) -> int:
        kind = next((x.dtype for x in reversed(u.src) if x.dtype not in dtypes.weaks), u.dtype)
        if u.op is Ops.CAST and u.dtype in dtypes.weaks:
            return self.cast(sources[0], dtypes.float32) if dtypes.is_float(u.dtype) else sources[0]
        if u.op is Ops.CAST:
            return self.cast(sources[0], u.dtype)
        if u.op in COMPARISONS and kind in HALVES:  # one side may have been through memory, and the other not
            sources = [self.cast(source, kind) for source in sources]
        return self.computed(u.op, u.dtype, *sources)


def check_inlined(u: UOp) -> None:
    if u.dtype not in dtypes.weaks or not is_static(u):
        check_storable(u)
    if u.op is Ops.STACK and len(u.src) > _MOST_STACKED:
        raise Unsupported("it stacks many tensors")
    if (
        (u.op is Ops.CONST and u.val is not Invalid)
        or u.op in (*GroupOp.Movement, Ops.STACK)
        or arange_step(u) is not None
        or is_variable(u)
    ):
        return
    if u.op is Ops.THREEFRY:
        raise Unsupported("it draws random numbers")
    # A GPU's quotient may be one place under a whole number, which rounding down would turn into a large error.
    if u.op is Ops.TRUNC or (u.op is Ops.CAST and dtypes.is_float(u.src[0].dtype) and dtypes.is_int(u.dtype)):
        raise Unsupported("it rounds floats to whole numbers")
    if u.op is Ops.BITCAST and u.dtype.itemsize != u.src[0].dtype.itemsize:
        raise Unsupported("a bitcast changes the size of its elements")
    if u.op not in ELEMENTWISE:
        raise Unsupported("it reads a Variable" if u.op is Ops.PARAM else f"no kernel computes {u.op.name}")
