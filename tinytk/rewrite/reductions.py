"""Decides whether a reduction runs along rows or down columns, and whether it is first taken in parts."""

from __future__ import annotations

from collections.abc import Callable

from tinygrad import UOp, dtypes
from tinygrad.helpers import ceildiv
from tinygrad.uop.ops import Ops

from .expressions import Unsupported
from .indices import Axis
from .plans import Reduction, Split
from .templates.elements import ELEMENTWISE
from .templates.sweep import Sweep
from .terms import Terms, count, merged, operands, position
from .views import Element, followed, is_static, size_of

_MOST_REUSE = 4  # of each element. Beyond that tinygrad's loops, which keep elements in registers, may be faster
_SHORTEST_ROW = 17
_ENOUGH_ROWS, _LONG_ROW, _PART_OF_ROW = 256, 16384, (256, 8192)
_ENOUGH_COLUMNS, _LONG_COLUMN, _LEAST_PART_OF_COLUMN = 2**18, 128, 32
_FEW_COLUMNS, _SMALL = 4096, 2**19
_DEEPEST_LOOK = 4  # element-wise ops, for the tensor that decides the direction


def plan_reduction(reduce: UOp, terms: Terms, reach: Callable[[UOp], int], may_split: bool) -> Reduction | Split:
    """`reach` is the size of the largest tensor in memory from which a value is computed."""
    if terms.op not in (Ops.ADD, Ops.MAX) or reduce.dtype == dtypes.bool:
        raise Unsupported(f"no kernel reduces {reduce.dtype} by {terms.op.name}")
    kept, summed = Axis("kept", count(terms.kept)), Axis("summed", count(terms.summed))
    read = reach(terms.source)
    reads_vectors = read <= max(kept.size, summed.size) and terms.top.tensor.op is Ops.MUL  # as a loss's gradient does
    if kept.size * summed.size > _MOST_REUSE * read and not reads_vectors:
        raise Unsupported("it reads each element many times over")
    along_rows = summed.size >= _SHORTEST_ROW and (_is_small(terms) or _runs_along_rows(terms, reach))
    parts = _parts_of_rows(terms) if along_rows else _parts_of_columns(terms)
    if may_split and parts > 1 and (terms.op is Ops.ADD or summed.size % parts == 0):
        return Split(parts)
    term = _rearranged(Element(terms.source, position(terms.axes)))
    return Reduction(
        Sweep(kept, summed, along_rows), term.substituted(merged(terms.kept, kept) | merged(terms.summed, summed))
    )


def _rearranged(element: Element) -> Element:
    """Beneath the views that keep every element, where its position is the one that its neighbours share."""
    beneath = followed(element, (Ops.RESHAPE, Ops.PERMUTE))
    assert size_of(beneath.tensor) == size_of(element.tensor)
    return beneath


def _is_small(terms: Terms) -> bool:
    """A few long columns that fit in L2 wait on its latency, unless a warp shares each. Then they are not split."""
    return count(terms.kept) <= _FEW_COLUMNS and _LEAST_PART_OF_COLUMN < count(terms.summed) <= _SMALL // count(
        terms.kept
    )


def _runs_along_rows(terms: Terms, reach: Callable[[UOp], int]) -> bool:
    """Whether adjacent terms of one result are adjacent in the largest tensor that they come from."""
    element = terms.top
    for _ in range(_DEEPEST_LOOK):
        if element.tensor.op not in ELEMENTWISE or not is_static(element.tensor):
            break
        largest = max(operands(element, element.tensor.op), key=lambda x: reach(x.tensor))
        if _MOST_REUSE * reach(largest.tensor) < count(terms.axes):
            break
        element = largest
    if not terms.kept or not element.at.terms:
        return True
    fastest = min(element.at.terms, key=lambda term: abs(term[1]))[0].of
    return fastest in terms.summed if isinstance(fastest, Axis) else not fastest.axes.isdisjoint(terms.summed)


def _parts_of_rows(terms: Terms) -> int:
    """A part is a whole number of the last axes if it can be, since other reductions of the same terms are."""
    rows, length = count(terms.kept), count(terms.summed)
    lengths = [count(terms.summed[start:]) for start in reversed(range(1, len(terms.summed)))]
    if rows >= _ENOUGH_ROWS or length <= _LONG_ROW:
        return 1
    shortest, longest = _PART_OF_ROW
    natural = (n for n in lengths if n >= shortest and (n <= _LONG_ROW or rows * length // n >= _ENOUGH_ROWS))
    divisors = (n for n in range(longest, shortest, -1) if length % n == 0)
    return ceildiv(length, next(natural, None) or next(divisors, longest))


def _parts_of_columns(terms: Terms) -> int:
    length = count(terms.summed)
    wanted = min(length // _LEAST_PART_OF_COLUMN, ceildiv(_ENOUGH_COLUMNS, count(terms.kept)))
    if length <= _LONG_COLUMN or wanted < 4:
        return 1
    return next((parts for parts in range(wanted, wanted // 2, -1) if length % parts == 0), wanted)
