"""Finds gathers and scatters. tinygrad writes both as sums of zeros, except where a key meets an arange."""

from __future__ import annotations

from tinygrad import UOp, dtypes
from tinygrad.uop.ops import Ops

from ..adapter.graphs import arange_step
from .indices import Axis, Index
from .plans import Gather, Scatter
from .templates.recipe import picked
from .terms import Terms, count, merged, operands, position
from .views import Element, constant

_FEWEST_CLASSES = 5  # with fewer, a scatter's atomics collide more than a plain sum repeats itself


def plan_one_hot(reduce: UOp, terms: Terms) -> Gather | Scatter | None:
    if terms.op is not Ops.ADD or not (parts := operands(terms.top, Ops.WHERE)):
        return None
    condition, value, otherwise = parts
    if constant(otherwise) != 0 or not (sides := _equal_sides(condition)):
        return None
    for key, counter in (sides, sides[::-1]):
        classes = _counted(counter)
        if classes is None or classes.axes & key.at.axes or key.tensor.dtype not in dtypes.ints:
            continue
        if classes == position(terms.summed):
            return _gather(terms, key, value)
        axis = next((axis for axis in terms.kept if axis.value == classes and axis not in value.at.axes), None)
        if axis is not None and axis.size >= _FEWEST_CLASSES and reduce.dtype == dtypes.float32:
            return _scatter(terms, axis, key, value)
    return None


def _gather(terms: Terms, key: Element, value: Element) -> Gather:
    kept, classes = Axis("kept", count(terms.kept)), picked(count(terms.summed))
    axes = merged(terms.kept, kept) | merged(terms.summed, classes)
    return Gather(kept, classes, key.substituted(axes), value.substituted(axes))


def _scatter(terms: Terms, classes: Axis, key: Element, value: Element) -> Scatter:
    others = [axis for axis in (*terms.summed, *terms.kept) if axis != classes]
    kept = Axis("kept", count(others))
    axes = merged(others, kept) | {classes: picked(classes.size).value}
    return Scatter(kept, key.substituted(axes), value.substituted(axes), position(terms.kept).substituted(axes))


def _equal_sides(condition: Element) -> list[Element]:
    if negated := operands(condition, Ops.CMPNE):
        return operands(negated[0], Ops.CMPNE) if constant(negated[1]) == 1 else []
    return operands(condition, Ops.CMPEQ)


def _counted(element: Element) -> Index | None:
    """The element's value, if it is that of an integer arange."""
    u, at = element
    if not dtypes.is_int(u.dtype) or u.device is not None:
        return None
    if (step := arange_step(u)) is not None:
        found: Index | None = (at + 1) * int(step)
    elif (sides := operands(element, Ops.ADD)) and (offset := constant(sides[1])) is not None:
        found = (start := _counted(sides[0])) and start + int(offset)
    else:
        found = _counted(source[0]) if (source := operands(element, Ops.CAST)) else None
    return found if found is not None and (u.dtype in dtypes.weaks or found.bounds[1] <= u.dtype.max) else None
