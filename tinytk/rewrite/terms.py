"""The terms of a REDUCE, with an axis for each of their dimensions."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from tinygrad import UOp
from tinygrad.helpers import argsort
from tinygrad.uop.ops import Ops

from ..adapter.graphs import reduced
from .indices import Axis, Index, ravel, unravel
from .views import Element, followed, is_static, operand, shape_of


class Terms:
    """Axes of size 1 are left out of `summed` and `kept`. `top` is the term, beneath its views."""

    def __init__(self, reduce: UOp):
        self.op, count = reduce.arg
        self._reduce, self.source, self.rank = reduce, reduce.src[0], reduce.ndim
        self.axes = axes_of(self.source)
        self.summed = [axis for axis in self.axes[:count] if axis.size > 1]
        self.kept = [axis for axis in self.axes[count:] if axis.size > 1]
        self.top = followed(Element(self.source, position(self.axes)))

    def factor(self, factor: Element, axes: Sequence[Axis]) -> UOp:
        """One of `factors_of` as a tensor, with axes of size 1 and then these, which are all that it varies along."""
        return self.aligned(factor).permute(self._ending_with(axes))

    def spread(self, u: UOp, axes: Sequence[Axis]) -> UOp:
        """A dense tensor along these axes, in the shape that `aligned` gives."""
        order = self._ending_with(axes)
        return u.reshape([self.axes[i].size if self.axes[i] in axes else 1 for i in order]).permute(argsort(order))

    def reduced(self, others: UOp) -> UOp:
        """The same REDUCE, of other terms."""
        return self._reduce.replace(src=(others.expand(self.source.shape),))

    def aligned(self, factor: Element) -> UOp:
        """One of `factors_of`, with the terms' axes. Those that it does not vary along have size 1."""
        product = self.top.tensor
        source = product.src[factors_of(self).index(factor)]

        def rebuilt(u: UOp) -> UOp:
            if u is product:
                return source.expand(product.shape)
            under = rebuilt(u.src[0])
            return under if u.op is Ops.CAST else u.replace(dtype=under.dtype, src=(under, *u.src[1:]))

        return rebuilt(self.source).shrink_to(tuple(axis.size if axis in factor.at.axes else 1 for axis in self.axes))

    def _ending_with(self, axes: Sequence[Axis]) -> list[int]:
        return [self.axes.index(axis) for axis in (*(x for x in self.axes if x not in axes), *axes)]


def factors_of(terms: Terms) -> list[Element]:
    """There are none unless it is a sum of products."""
    return operands(terms.top, Ops.MUL) if terms.op is Ops.ADD else []


def operands(element: Element, op: Ops) -> list[Element]:
    """Those of an element-wise op, each beneath its views. There are none if the element is another op's."""
    u, at = element
    return [followed(operand(u, source, at)) for source in u.src] if u.op is op and is_static(u) else []


def axes_of(u: UOp) -> list[Axis]:
    return [Axis(f"dimension{i}", size) for i, size in enumerate(shape_of(u))]


def count(axes: Iterable[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


def position(axes: Sequence[Axis]) -> Index:
    """In a dense tensor with these axes."""
    return ravel([axis.value for axis in axes], [axis.size for axis in axes])


def merged(axes: Sequence[Axis], into: Axis) -> dict[Axis, Index]:
    """Each of several axes, in terms of one that runs through them all."""
    return dict(zip(axes, unravel(into.value, [axis.size for axis in axes]), strict=True))


def reordered(reduce: UOp, order: Sequence[int]) -> UOp:
    """The same value, as a view of a REDUCE whose result has its axes in `order`."""
    summed = reduce.arg[1]
    terms = reduce.src[0].permute(*range(summed), *(summed + axis for axis in order))
    return reduce.replace(src=(terms,)).permute(argsort(order))


def in_parts(reduce: UOp, parts: int) -> UOp:
    """The same value. Only a sum may be cut into parts that do not divide it, since the last is padded with zeros."""
    op, summed = reduce.arg
    kept = shape_of(reduce)
    length = math.prod(shape_of(reduce.src[0])[:summed])
    share = -(-length // parts)
    terms = reduce.src[0].reshape(length, *kept).pad_to(parts * share, *kept).reshape(parts, share, *kept)
    return reduced(reduced(terms, op, 1), op, 0)
