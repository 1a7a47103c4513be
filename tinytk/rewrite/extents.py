"""Finds the pieces of whose results only a symbolic part is ever read, so that their kernels can skip the rest."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tinygrad import UOp
from tinygrad.helpers import all_int
from tinygrad.uop.ops import GroupOp, Ops

from ..adapter.graphs import has_shape
from .indices import Axis, Digit, Index
from .pieces import Piece
from .plans import Product, Scatter
from .roots import Roots
from .stores import stored_part
from .templates.elements import ELEMENTWISE
from .templates.limit import Limit
from .traversal import inputs_first
from .views import Element, is_static, moved, operand, shape_of, size_of


class Extent(NamedTuple):
    """The elements of a dense tensor whose position // stride % size is below `length`."""

    stride: int
    size: int
    length: UOp

    def digit_of(self, at: Index) -> Index:
        return divmod(divmod(at, self.stride)[0], self.size)[1]

    def masked(self, u: UOp) -> UOp:
        """With zeros elsewhere."""
        axes = u.reshape(-1, self.size, self.stride)
        return axes.shrink_to(None, self.length, None).pad_to(axes.shape)


class Extents:
    """Works back from the graph's results. In `read`, None stands for all of a value."""

    def __init__(self, roots: Roots, pieces: Sequence[Piece]):
        self.read: dict[UOp, Extent | None] = {}
        self.limits: dict[Piece, Limit[UOp]] = {}
        if not any(_cut_by(u) or stored_part(u) for u in roots.live):
            return
        piece_of = {member: piece for piece in pieces for member in piece.members}

        def inputs(node: UOp | Piece) -> Sequence[UOp | Piece]:
            if isinstance(node, Piece):
                return [x for u in node.members for x in roots.inputs(u) if piece_of.get(x) is not node]
            return [piece_of[node]] if node in piece_of else roots.inputs(node)

        starts: list[UOp | Piece] = [roots.graph.sink]
        for node in reversed(inputs_first(starts, inputs)):
            wanted = dict(self._by_piece(node) if isinstance(node, Piece) else self._by_tinygrad(node))
            for x in (x for x in inputs(node) if isinstance(x, UOp)):
                self.read[x] = wanted.get(x) if self.read.get(x, wanted.get(x)) == wanted.get(x) else None

    def _by_tinygrad(self, u: UOp) -> Iterator[tuple[UOp, Extent | None]]:
        if (cut := _cut_by(u)) is not None:
            yield u.src[0], cut
        elif (extent := self.read.get(u)) is not None and is_static(u) and u.op is not Ops.PAD:
            at = Axis("element", size_of(u)).value
            taken = [moved(u, at)] if u.op in GroupOp.Movement else []
            taken += [operand(u, x, at) for x in u.src if u.op in ELEMENTWISE]
            yield from _extents_of(taken, extent.digit_of(at), extent).items()

    def _by_piece(self, piece: Piece) -> Mapping[UOp, Extent | None]:
        if (part := stored_part(piece.members[0])) is not None and (limit := part.limit) is not None:
            self.limits[piece] = limit
            position = Index(((limit.digit, 1),))
            return _extents_of(piece.loads, position, Extent(limit.digit.step, limit.digit.size, limit.length))
        stored = [u for u in piece.members if u in self.read]
        extents = [extent for u in stored if (extent := self.read[u]) is not None]
        updates = isinstance(piece.anchor, Scatter) or any(u.op is Ops.AFTER for u in piece.members)
        if updates or len(extents) < len(stored) or len({extent.length for extent in extents}) != 1:
            return {}
        places = (piece.expressions.results[u][0] for u in stored)
        position, *others = map(Extent.digit_of, extents, places)
        axes = piece.anchor.axes if isinstance(piece.anchor, Product) else [piece.space.kept]
        digit = _only_digit(position)
        if digit is None or digit.of not in axes or any(other != position for other in others):
            return {}
        self.limits[piece] = Limit(digit, extents[0].length)
        if not isinstance(plan := piece.anchor, Product):
            return _extents_of(piece.loads, position, extents[0])
        read_whole = dict.fromkeys(view.tensor for view in plan.views)
        return _extents_of([*piece.loads, *plan.factors], position, extents[0]) | read_whole


def _cut_by(u: UOp) -> Extent | None:
    """What a SHRINK shows at most, if it is the start of one symbolic axis."""
    if u.op is not Ops.SHRINK or not has_shape(u) or not all_int(shape := shape_of(u.src[0])):
        return None
    for axis, (start, length) in enumerate(u.marg):
        if isinstance(length, UOp) and isinstance(start, int) and start == 0 and shape[axis] > 1:
            return Extent(math.prod(shape[axis + 1 :]), shape[axis], length)
    return None


def _only_digit(position: Index) -> Digit | None:
    return (
        position.terms[0][0] if len(position.terms) == 1 and position == Index(((position.terms[0][0], 1),)) else None
    )


def _extents_of(elements: Sequence[Element], position: Index, extent: Extent) -> dict[UOp, Extent | None]:
    """What is read of each tensor, when these are read wherever `position` is below the extent's length."""
    if (digit := _only_digit(position)) is None:
        return {}
    found: dict[UOp, Extent | None] = {}
    for u, at in elements:
        strides = (factor * digit.step // own.step for own, factor in at.terms if own.of == digit.of)
        candidates = (extent._replace(stride=stride) for stride in strides if stride > 0)
        same = next(
            (x for x in candidates if x.digit_of(at) == position and size_of(u) % (x.stride * x.size) == 0), None
        )
        found[u] = same if found.get(u, same) == same else None
    return found
