"""Finds attention that is written out as softmax(scale * q @ k.T + mask) @ v, where nothing else reads its scores.

A gradient does read them, so this serves inference. Training keeps the two products and the softmax between them.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tinygrad import Tensor, UOp, dtypes
from tinygrad.uop.ops import Ops

from ..kernels.attention.switch import attend, scoring_for, suits
from .indices import Axis, unravel
from .settings import Precision
from .terms import Terms, axes_of, count, factors_of, operands, position
from .traversal import inputs_first, readers_in, sources, with_sources
from .views import FLOATS, Element, constant, followed, is_static, shape_of

_HIDING = -1e9  # a logit this low gets no weight, and float32 has no bits left for the score beside it
_MOST_NODES = 64  # between the two products


class _NoMatch(Exception):
    pass


class _Logits(NamedTuple):
    product: Element
    scale: float
    bias: Element | None


def with_attention_marked(graph: UOp, precision: Precision) -> UOp:
    order = inputs_first([graph], sources)
    if not any(u.op is Ops.REDUCE and u.arg[0] is Ops.MAX for u in order):
        return graph
    readers = readers_in(order)
    rebuilt: dict[UOp, UOp] = {}
    for u in order:
        rebuilt[u] = with_sources(u, rebuilt.__getitem__)
        with contextlib.suppress(_NoMatch):
            if _is_read_only_by(_match(u)[2].product.tensor, u, readers):
                rebuilt[u] = _marked(rebuilt[u], precision)
    return rebuilt[graph]


def _require(condition: object) -> None:
    if not condition:
        raise _NoMatch


def _terms(u: UOp, op: Ops) -> Terms:
    _require(u.op is Ops.REDUCE and u.arg == (op, 1) and is_static(u) and not u.is_virtual and u.dtype in FLOATS)
    return Terms(u)


def _match(result: UOp) -> tuple[Element, Element, _Logits]:
    """The weights, the values, and what the softmax is of."""
    terms = _terms(result, Ops.ADD)
    _require(len(factors := factors_of(terms)) == 2 and terms.summed)
    for weights, values in (factors, factors[::-1]):
        with contextlib.suppress(_NoMatch):
            return weights, values, _peeled(_softmax_of(weights, terms.summed[0]))
    raise _NoMatch


def _uncast(element: Element) -> Element:
    while element.tensor.op is Ops.CAST and element.tensor.src[0].dtype in FLOATS:
        element = followed(Element(element.tensor.src[0], element.at))
    return element


def _parts(element: Element, op: Ops) -> list[Element]:
    found = [_uncast(x) for x in operands(_uncast(element), op)]
    _require(found)
    return found


def _softmax_of(weights: Element, keys: Axis) -> Element:
    powers, inverse = _parts(weights, Ops.MUL)
    exponent, log2_e = _parts(_parts(powers, Ops.EXP2)[0], Ops.MUL)
    logits, negated = _parts(exponent, Ops.ADD)
    peak, minus_one = _parts(negated, Ops.MUL)
    _require(math.isclose(constant(log2_e) or 0, math.log2(math.e), rel_tol=1e-6) and constant(minus_one) == -1)
    for reduction, op, term in ((_parts(inverse, Ops.RECIPROCAL)[0], Ops.ADD, powers), (peak, Ops.MAX, logits)):
        terms = _terms(reduction.tensor, op)
        _require(count(terms.summed) == keys.size and keys not in reduction.at.axes)
        coordinates = [keys.value, *unravel(reduction.at, shape_of(reduction.tensor))]
        _require(_uncast(terms.top).substituted(dict(zip(terms.axes, coordinates, strict=True))) == term)
    return logits


def _peeled(logits: Element) -> _Logits:
    """A mask comes off first, and then constant factors."""
    u, scale, bias = logits.tensor, 1.0, None
    if u.op is Ops.ADD:
        bias, logits = Element(u.src[1].expand(u.shape), logits.at), _parts(logits, Ops.ADD)[0]
    elif u.op is Ops.WHERE:
        sides = _parts(logits, Ops.WHERE)[1:]
        fills = [fill if (fill := constant(side) or 0.0) <= _HIDING else 0.0 for side in sides]
        _require(fills.count(0) == 1)
        bias, logits = (
            Element(u.src[0].where(*fills).cast(dtypes.float32).expand(u.shape), logits.at),
            sides[fills.index(0)],
        )
    while logits.tensor.op is not Ops.REDUCE:
        logits, factor = _parts(logits, Ops.MUL)
        scale *= constant(factor) or 0
        _require(0 < scale < math.inf)
    return _Logits(logits, scale, bias)


def _is_read_only_by(scores: UOp, result: UOp, readers: Mapping[UOp, Sequence[UOp]]) -> bool:
    reached, due = {result}, [scores]
    while due and len(reached) < _MOST_NODES:
        if (u := due.pop()) not in reached:
            if u.op in (Ops.STORE, Ops.CALL, Ops.CONTIGUOUS, Ops.SINK):
                return False
            reached.add(u)
            due += readers[u]
    return not due


def _marked(result: UOp, precision: Precision) -> UOp:
    weights, values, logits = _match(result)
    second, first = Terms(result), _terms(logits.product.tensor, Ops.ADD)
    (keys,), channels = second.summed, [axis for axis in second.kept if axis not in weights.at.axes]
    in_first = {axis: first.axes[1 + i] for axis, i in _dimensions(logits.product, second).items()}
    _require(len(channels) == 1 and in_first.keys() == {*second.kept, keys} - {*channels})
    factors = sorted(factors_of(first), key=lambda factor: in_first[keys] in factor.at.axes)
    _require(len(factors) == 2 and first.summed and in_first[keys] not in factors[0].at.axes)
    others = [axis for axis in second.kept if axis in in_first]
    queries = [axis for axis in others if axis not in values.at.axes and in_first[axis] not in factors[1].at.axes][-1:]
    heads = [axis for axis in others if axis not in queries]

    def with_four_axes(u: UOp, rows: Sequence[Axis], cols: Sequence[Axis]) -> Tensor:
        return Tensor(u.reshape(count(heads[:-1]), count(heads[-1:]), count(rows), count(cols)))

    q, k = (
        with_four_axes(
            first.factor(factor, [*map(in_first.__getitem__, heads + rows), *first.summed]), rows, first.summed
        )
        for factor, rows in zip(factors, (queries, [keys]), strict=True)
    )
    v = with_four_axes(second.factor(values, [*heads, keys, *channels]), [keys], channels)
    mask = None
    if logits.bias is not None:
        mask = _compact(with_four_axes(_arranged(logits.bias, second, [*heads, *queries, keys]), queries, [keys]).uop)
    _require(q.dtype == k.dtype == v.dtype and suits(q, k, v, mask, grouped=False))
    if (scoring := scoring_for(q, k, v, precision, logits.scale)) is None:
        raise _NoMatch
    order = [*heads, *queries, *channels]
    plain = with_four_axes(_arranged(Element(result, position(second.kept)), second, order), queries, channels)
    found = attend(q, k, v, mask, scoring, plain.cast(q.dtype)).uop.reshape([axis.size for axis in order])
    return found.permute([order.index(axis) for axis in second.kept]).reshape(result.shape).cast(result.dtype)


def _dimensions(element: Element, terms: Terms) -> dict[Axis, int]:
    """Which of the tensor's dimensions each of the terms' axes runs along. Each must run along one, whole."""
    shape, axes = shape_of(element.tensor), {axis.value: axis for axis in terms.axes}
    found = {axes.get(at): i for i, at in enumerate(unravel(element.at, shape)) if shape[i] > 1}
    _require(None not in found and count(filter(None, found)) == math.prod(shape))
    return {axis: i for axis, i in found.items() if axis is not None}


def _arranged(element: Element, terms: Terms, order: Sequence[Axis]) -> UOp:
    dimensions = _dimensions(element, terms)
    _require(dimensions.keys() == set(order))
    ones = [i for i in range(element.tensor.ndim) if i not in dimensions.values()]
    return element.tensor.permute(*ones, *map(dimensions.__getitem__, order))


def _compact(mask: UOp) -> Tensor:
    """Without the axes along which it is broadcast."""
    axes = axes_of(mask)
    varies = followed(Element(mask, position(axes))).at.axes
    small = mask.shrink_to(tuple(axis.size if axis in varies else 1 for axis in axes))
    return Tensor(small.cast(small.dtype if small.dtype in FLOATS else dtypes.float32))
