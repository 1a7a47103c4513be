"""Joins the products that multiply the same few vectors into one launch, which also computes those vectors.

A token's layer is a chain of kernels that each take a few microseconds, so a launch costs about as much as its work.
"""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tinygrad import UOp
from tinygrad.uop.ops import Ops

from .fusion import Precedence
from .graph import target_of
from .indices import Axis, Index
from .pieces import Piece
from .plans import Matvec, Reduction
from .templates.prologue import vectors_fit

_MOST_PRODUCTS = 4
_MOST_STEPS, _MOST_LOADS = 48, 4  # of a prologue, which every block repeats


class Merged(NamedTuple):
    products: list[Piece]
    prologue: Piece | None = None


def merged(pieces: Sequence[Piece], readers: Mapping[UOp, set[UOp]], precedence: Precedence) -> Iterator[Merged]:
    """Every one of the pieces that is a Matvec's is in one of the results."""
    producers = {member: piece for piece in pieces for member in piece.members}
    groups = collections.defaultdict(list)
    for piece in pieces:
        if isinstance(plan := piece.anchor, Matvec):
            groups[plan.a, plan.axes[:-1], type(plan.weights.form)].append(piece)
    for group in groups.values():
        for products in _independent(group, precedence):
            plan = matvec_of(products[0])
            producer = producers.get(plan.a.tensor)
            if (
                producer is not None
                and _is_prologue(producer, products, readers)
                and _may_join([producer, *products], precedence)
            ):
                precedence.join(_members([producer, *products]))
                yield Merged(products, producer)
            else:
                yield Merged(products)


def matvec_of(piece: Piece) -> Matvec:
    assert isinstance(piece.anchor, Matvec)
    return piece.anchor


def placed(prologue: Piece, plan: Matvec) -> Mapping[Axis, Index]:
    """The prologue's axes, in terms of the product's."""
    if prologue.anchor is None:
        return {prologue.space.kept: plan.a.at}
    return {prologue.space.kept: divmod(plan.a.at, plan.depth.size)[0], prologue.space.summed: plan.depth.value}


def _independent(group: Sequence[Piece], precedence: Precedence) -> Iterator[list[Piece]]:
    products = [group[0]]
    for piece in group[1:]:
        is_apart = precedence.are_independent(_members(products), piece.members)
        if is_apart and len(products) < _MOST_PRODUCTS and _may_join([*products, piece], precedence):
            products.append(piece)
            precedence.join(_members(products))
        else:
            yield products
            products = [piece]
    yield products


def _is_prologue(piece: Piece, products: Sequence[Piece], readers: Mapping[UOp, set[UOp]]) -> bool:
    plan = matvec_of(products[0])
    vectors, anchor = plan.a.tensor, piece.anchor
    if anchor is not None and not (isinstance(anchor, Reduction) and anchor.space.summed.size == plan.depth.size):
        return False
    is_read_otherwise = any(load.tensor is vectors for product in products for load in product.loads)
    is_read_otherwise |= any(vectors in matvec_of(each).operands[1:] for each in products)
    if (
        piece.stored(readers) != [vectors]
        or vectors.op is Ops.AFTER
        or is_read_otherwise
        or not readers[vectors] <= set(_members(products))
    ):
        return False
    is_small = len(piece.expressions.steps) <= _MOST_STEPS and len(piece.loads) <= _MOST_LOADS
    is_in_place = piece.expressions.results[vectors][0].substituted(placed(piece, plan)) == plan.a.at
    return (
        is_small
        and is_in_place
        and not piece.offsets
        and vectors_fit(target_of(vectors), plan.axes[-2].size, plan.depth.size)
    )


def _may_join(pieces: Sequence[Piece], precedence: Precedence) -> bool:
    """Blocks run in any order, so none may overwrite what another reads or writes."""
    updated = [member.buf_uop for member in _members(pieces) if member.op is Ops.AFTER]
    read = {u.buf_uop for piece in pieces for u in piece.read if u.op in (Ops.AFTER, Ops.PARAM, Ops.BUFFER)}
    return len(set(updated)) == len(updated) and read.isdisjoint(updated) and precedence.allows(_members(pieces))


def _members(pieces: Sequence[Piece]) -> list[UOp]:
    return [member for piece in pieces for member in piece.members]
