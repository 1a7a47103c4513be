"""Says what was taken over, and what was left to tinygrad and why."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tinygrad import UOp, dtypes
from tinygrad.helpers import size_to_str
from tinygrad.uop.ops import Ops

from ..adapter.deferred import Swapped
from ..adapter.graphs import has_shape
from ..kernels.attention.late import Backward, Forward
from ..kernels.attention.work import BACKWARD, FORWARD
from .arguments import views_in
from .expressions import INLINED
from .launches import Launch
from .pieces import Piece
from .plans import Matvec, PackedProduct, Product, Reduction, Scatter
from .products import is_product
from .roots import COPY, FOLLOWS, Roots
from .stores import stored_value
from .traversal import inputs_first, sources
from .views import bytes_of, size_of

TAKEN = "taken over"
_OPERATIONS_PER_BYTE = 200  # that a GPU does in the same time


class Work(NamedTuple):
    """What one kernel does. The counts are estimates for what was left."""

    kind: str
    what: str
    outcome: str
    operations: int
    bytes_moved: int

    @property
    def cost(self) -> float:
        return self.bytes_moved + self.operations / _OPERATIONS_PER_BYTE


def table(works: Iterable[Work]) -> str:
    counts = collections.Counter(works)
    if not counts:
        return "Nothing has been scheduled since accelerate() was called."
    rows = [("work", "what", "times", "operations", "memory", "outcome")]
    for work, times in sorted(counts.items(), key=lambda entry: -entry[0].cost * entry[1]):
        totals = f"{work.operations * times:.3g}", size_to_str(work.bytes_moved * times)
        rows.append((work.kind, work.what, str(times), *totals, work.outcome))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def taken(launch: Launch) -> Work:
    piece = launch.pieces[0]
    if isinstance(piece.anchor, Matvec):
        what = " and ".join(describe(each) for each in launch.pieces if isinstance(each.anchor, Matvec))
    else:
        what = describe(piece) + (f", on {len(launch.pieces)} sets of tensors" if len(launch.pieces) > 1 else "")
    return Work(piece.kind, what, TAKEN, launch.operations, launch.bytes_moved)


def of_attention(swaps: Iterable[Swapped]) -> list[Work]:
    """One backward pass gives all of a call's gradients."""
    return list({swapped.arguments: attention(swapped) for swapped in swaps}.values())


def attention(swapped: Swapped) -> Work:
    is_backward = isinstance(swapped.swap, Backward)
    forward = swapped.swap.forward if isinstance(swapped.swap, Backward) else swapped.swap
    assert isinstance(forward, Forward)
    arguments = swapped.arguments[is_backward:]
    q, k, v = arguments[:3]
    what = f"{'the gradients of ' * is_backward}q {_shape(q)} and k {_shape(k)}, {_name(q)}"
    operations = (BACKWARD if is_backward else FORWARD)(forward.inputs(arguments), scoring=forward.scoring)
    moved = bytes_of(q, k, v, q, *(q, k, v) * is_backward)
    outcome = "left: its kernel does not fit on this GPU" if swapped.value is None else TAKEN
    return Work("attention", what, outcome, operations, moved)


def describe(piece: Piece) -> str:
    anchor, last = piece.anchor, piece.members[-1]
    if isinstance(anchor, Product):
        *batches, rows, cols = (axis.size for axis in anchor.axes)
        is_packed = isinstance(anchor, Matvec | PackedProduct) and any(
            view.tensor.dtype in dtypes.ints for view in views_in(anchor.weights.form)
        )
        packed = " by packed weights" * is_packed
        prefix = f"{math.prod(batches)} of " if batches else ""
        return f"{prefix}{rows}x{anchor.depth.size} @ {anchor.depth.size}x{cols}, {_name(anchor.a.tensor)}{packed}"
    if isinstance(anchor, Reduction):
        lines = "rows" if anchor.space.along_rows else "columns"
        return f"{anchor.space.kept.size} {lines} of {anchor.space.summed.size}, {_name(anchor.term.tensor)}"
    shape = _shape(last if (value := stored_value(last)) is None else value)
    return f"{'scatter into ' * isinstance(anchor, Scatter)}{shape}, {_name(last)}"


def left(roots: Roots) -> Iterator[Work]:
    """One entry for each reduction and each store that tinygrad computes, and for each value that it hands to us."""
    handed = {x for reads in roots.reads.values() for x in reads}
    for u in roots.live:
        if u in roots.reads or (u.device is None and u not in handed):
            continue
        if u.op is Ops.REDUCE and u in roots.left:
            yield _left(u, "products" if is_product(u) else "reductions", u.src[0], roots.left[u], roots)
        elif u.op is Ops.STORE or u.op is Ops.CONTIGUOUS or (u in handed and u in roots.left and u.op in INLINED):
            value = u.src[1] if u.op is Ops.STORE else u
            if (reason := _reason(u, roots)) not in (COPY, FOLLOWS):
                yield _left(value, "elementwise", value, reason, roots)


def left_whole(graph: UOp, reason: str) -> Work:
    size = bytes_of(*(u for u in graph.toposort(enter_calls=False) if u.op is Ops.PARAM))
    return Work("all", "a whole graph", f"left: {reason}", 0, size)


def _reason(u: UOp, roots: Roots) -> str:
    if u.op is not Ops.STORE:
        return roots.left.get(u, COPY)
    if u.src[1].base.op in (Ops.COPY, Ops.CONST) or u.src[1].device not in (None, u.src[0].device):
        return COPY
    return roots.left.get(u.src[0].base.after(u), "it stores into a part of a buffer")


def _left(u: UOp, kind: str, terms: UOp, reason: str, roots: Roots) -> Work:
    def inputs(x: UOp) -> tuple[UOp, ...]:
        return sources(x) if x is u or (x.op in INLINED and x not in roots.reads) else ()

    tensors = [x for x in inputs_first([u], inputs) if x is u or (not inputs(x) and has_shape(x))]
    moved = sum(min(size_of(x), size_of(terms)) * x.dtype.itemsize for x in tensors if not x.is_virtual)
    what = f"{_shape(terms)} to {_shape(u)}" if terms is not u else _shape(u)
    return Work(kind, f"{what}, {_name(u)}", f"left: {reason}", size_of(terms), moved)


def _shape(u: UOp) -> str:
    return "x".join(str(size) for size in u.max_shape if size != 1) or "1"


def _name(u: UOp) -> str:
    return repr(u.dtype).removeprefix("dtypes.")
