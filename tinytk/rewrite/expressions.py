"""Inlines a graph's element-wise ops and views as the steps of a recipe."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from tinygrad import UOp, dtypes
from tinygrad.dtype import DType, Invalid
from tinygrad.uop.ops import GroupOp, Ops

from ..adapter.graphs import arange_step
from .indices import Index, ravel, unravel
from .templates.elements import ELEMENTWISE
from .templates.recipe import Step
from .views import FLOATS, HALVES, Element, is_static, moved, operand, shape_of

_STORED = (*FLOATS, *dtypes.ints, dtypes.bool)
_COMPARISONS = (Ops.CMPLT, Ops.CMPNE, Ops.CMPEQ)
_MOST_STACKED = 16
_DEEPEST_FACTOR = 5
_LARGEST_POWER = 64  # that is multiplied out


class Unsupported(Exception):
    """Work that stays tinygrad's. The message says why, in the report."""


class Misfit(Exception):
    """Values that cannot share a kernel."""


def check_storable(u: UOp) -> None:
    if not is_static(u):
        raise Unsupported("it is empty" if 0 in u.max_shape else "a shape is symbolic")
    if u.dtype not in _STORED:
        raise Unsupported(f"it has values of {u.dtype}")


class Expressions:
    """The steps of one kernel, each held once. Inlining stops at what `is_read` from memory.

    A load's argument is an Element until the kernel's tensors are known.
    """

    def __init__(self, is_read: Callable[[UOp], bool]):
        self.steps: list[Step] = []
        self.results: dict[UOp, tuple[Index, int]] = {}  # what the kernel itself computes: where, and in which step
        self._is_read = is_read
        self._numbers: dict[Step, int] = {}
        self._varying: set[int] = set()  # the steps that are not constants
        self._values: dict[Element, int] = {}

    def add(self, op: Ops, dtype: DType, *sources: int, argument: Any = None) -> int:
        step = Step(op, dtype, sources, argument)
        if step not in self._numbers:
            self._numbers[step] = len(self.steps)
            self.steps.append(step)
            if op in (Ops.LOAD, Ops.RANGE, Ops.WMMA) or not self._varying.isdisjoint(sources):
                self._varying.add(self._numbers[step])
        return self._numbers[step]

    def value(self, element: Element) -> int:
        if element.tensor in self.results:
            at, number = self.results[element.tensor]
            if at != element.at:
                raise Misfit
            return number
        if element not in self._values:
            self._values[element] = self._loaded(element) if self._is_read(element.tensor) else self.inlined(element)
        return self._values[element]

    def inlined(self, element: Element) -> int:
        u, at = element
        check_inlined(u)
        if u.op is Ops.CONST:
            return self._constant(u.val, u.dtype)
        if u.op is Ops.PAD:
            return self._padded(u, at)
        if u.op in GroupOp.Movement:
            return self.value(moved(u, at))
        if u.op is Ops.STACK:
            return self._stacked(u, at)
        if (step := arange_step(u)) is not None:
            count = self.cast(self._position(at + 1), u.dtype)
            return count if step == 1 else self.add(Ops.MUL, u.dtype, count, self._constant(step, u.dtype))
        return self._applied(u, [self.value(operand(u, source, at)) for source in u.src])

    def cast(self, number: int, dtype: DType) -> int:
        """Also rounds a value that has that dtype already, since arithmetic between casts is in float32."""
        step = self.steps[number]
        if step.op is Ops.CONST and step.dtype in dtypes.weaks and dtypes.is_float(dtype):
            step = self.steps[number := self._constant(step.argument, dtypes.float32)]
        is_rounded = dtype not in HALVES or step.op in (Ops.LOAD, Ops.CAST, Ops.BITCAST)
        return number if step.dtype == dtype and is_rounded else self.add(Ops.CAST, dtype, number)

    def unrounded(self, number: int) -> int:
        """For a store, which rounds by itself."""
        step = self.steps[number]
        is_rounding = (
            step.op is Ops.CAST
            and step.dtype in HALVES
            and self.steps[step.sources[0]].dtype in (step.dtype, dtypes.float32)
        )
        return step.sources[0] if is_rounding else number

    def _loaded(self, element: Element) -> int:
        check_storable(element.tensor)
        return self.add(Ops.LOAD, element.tensor.dtype, argument=element)

    def _constant(self, value: Any, dtype: DType) -> int:
        return self.add(Ops.CONST, dtype, argument=dtype.const(value))

    def _position(self, at: Index) -> int:
        return self.add(Ops.RANGE, dtypes.weakint, argument=at)

    def _below(self, at: Index, limit: int) -> int:
        return self.add(Ops.CMPLT, dtypes.bool, self._position(at), self._constant(limit, dtypes.weakint))

    def _padded(self, u: UOp, at: Index) -> int:
        zero, found = self._constant(0, u.dtype), self.value(moved(u, at))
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
        if u.op in _COMPARISONS and kind in HALVES:  # one side may have been through memory, and the other not
            sources = [self.cast(source, kind) for source in sources]
        if u.op is Ops.POW:
            return self._power(sources[0], sources[1], u.dtype)
        if u.op is Ops.MUL and dtypes.is_float(u.dtype):
            for x, other in (sources, sources[::-1]):
                if (found := self._simpler_product(x, other, u.dtype)) is not None:
                    return found
        return self.add(u.op, u.dtype, *sources)

    def _power(self, base: int, exponent: int, dtype: DType) -> int:
        """As in tinygrad, a constant exponent that is a multiple of one half takes no logarithm."""
        step = self.steps[exponent]
        if step.op is not Ops.CONST or not abs(step.argument) <= _LARGEST_POWER or step.argument % 0.5:
            return self.add(Ops.POW, dtype, base, exponent)
        if step.argument < 0:
            base = self.add(Ops.RECIPROCAL, dtype, base)
        whole, half = divmod(abs(float(step.argument)), 1)
        found = self.add(Ops.SQRT, dtype, base) if half else self._constant(1, dtype)
        for bit in range(int(whole).bit_length()):
            found = self.add(Ops.MUL, dtype, found, base) if int(whole) >> bit & 1 else found
            base = self.add(Ops.MUL, dtype, base, base)
        return found

    def _simpler_product(self, x: int, other: int, dtype: DType) -> int | None:
        """tinygrad's own simplifications, where models rely on them to keep a product finite."""
        if self.steps[x].op is Ops.CONST and self.steps[x].argument == 0 and other in self._varying:
            return self._constant(0, dtype)
        for power in self._factors(x):
            if self.steps[power].op is Ops.EXP2 and (found := self._times_logistic(power, other, dtype)) is not None:
                return self._replacing(x, power, found, dtype)
        return None

    def _times_logistic(self, power: int, other: int, dtype: DType) -> int | None:
        """power * other, if that has a factor 1 / (1 + power). The two become 1 - 1 / (1 + power).

        This is in every sigmoid's gradient, which would otherwise be NaN where the power overflows.
        """
        for factor in (factor for factor in self._factors(other) if factor > power):
            op, _, sources, _ = self.steps[factor]
            if op is Ops.ADD:
                first, second = (self._times_logistic(power, term, dtype) for term in sources)
                if first is not None and second is not None:
                    return self._replacing(other, factor, self.add(Ops.ADD, dtype, first, second), dtype)
            if op is Ops.RECIPROCAL and (total := self.steps[sources[0]]).op is Ops.ADD and power in total.sources:
                one = total.sources[total.sources[0] == power]
                if self.steps[one].op is Ops.CONST and float(self.steps[one].argument) == 1:
                    return self._replacing(other, factor, self.add(Ops.SUB, dtype, one, factor), dtype)
        return None

    def _factors(self, number: int, depth: int = _DEEPEST_FACTOR) -> list[int]:
        step = self.steps[number]
        return (
            [x for side in step.sources for x in self._factors(side, depth - 1)]
            if step.op is Ops.MUL and depth
            else [number]
        )

    def _replacing(self, product: int, old: int, new: int, dtype: DType) -> int:
        """The product, with one of its factors replaced."""
        others = self._factors(product)
        others.remove(old)
        return functools.reduce(lambda a, b: self.add(Ops.MUL, dtype, a, b), others, new)


def check_inlined(u: UOp) -> None:
    if u.dtype not in dtypes.weaks or not is_static(u):
        check_storable(u)
    if u.op is Ops.STACK and len(u.src) > _MOST_STACKED:
        raise Unsupported("it stacks many tensors")
    if (
        (u.op is Ops.CONST and u.val is not Invalid)
        or u.op in (*GroupOp.Movement, Ops.STACK)
        or arange_step(u) is not None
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
