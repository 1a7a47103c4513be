"""Lets a kernel along rows overwrite a large product that nothing else reads, as a loss's gradient does the logits."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tinygrad import UOp
from tinygrad.uop.ops import Ops

from .pieces import Piece
from .plans import Product, Reduction
from .templates.recipe import depths
from .views import Element, bytes_of, size_of

_LEAST_BYTES = 2**26


def overwrites(pieces: Sequence[Piece], readers: Mapping[UOp, set[UOp]]) -> dict[UOp, UOp]:
    """Each such product, with the root that takes its place in memory."""
    products = {
        u for piece in pieces if isinstance(piece.anchor, Product) for u in piece.members if u.op is not Ops.AFTER
    }
    found: dict[UOp, UOp] = {}
    for piece in pieces:
        if (result := _stored_last(piece, readers)) is None:
            continue
        if result.op is Ops.AFTER and (result.src[0].op is not Ops.PARAM or readers[result.src[0]] != {result}):
            continue
        at = piece.expressions.results[result][0]
        for product in (load.tensor for load in piece.loads if load.tensor in products):
            is_alike = (product.dtype, size_of(product)) == (result.dtype, size_of(result))
            is_read_once = [load for load in piece.loads if load.tensor is product] == [Element(product, at)]
            if is_alike and is_read_once and readers[product] <= set(piece.members):
                found[product] = result
                break
    return found


def _stored_last(piece: Piece, readers: Mapping[UOp, set[UOp]]) -> UOp | None:
    """A large result, after whose stage the kernel reads no row again."""
    if not isinstance(piece.anchor, Reduction) or not piece.space.along_rows:
        return None
    steps, results = piece.expressions.steps, piece.expressions.results
    stages = depths(steps)
    stored = [u for u in piece.stored(readers) if piece.space.summed in results[u][0].axes]
    last = max(stored, key=lambda u: stages[results[u][1]], default=None)
    if last is None or bytes_of(last) < _LEAST_BYTES:
        return None
    return last if max(stages) <= stages[results[last][1]] + 1 else None
