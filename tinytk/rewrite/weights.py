"""Finds weights: tensors in memory, or expressions that unpack them from fewer bytes, as GGUF's formats are."""

from __future__ import annotations

from collections.abc import Mapping

from tinygrad import UOp, dtypes
from tinygrad.uop.ops import Ops

from ..adapter.graphs import arange_step
from .arguments import View, in_rows
from .chunks import in_chunks
from .expressions import INLINED, Expressions, Unsupported, is_stored
from .indices import Axis, Index
from .offsets import offsets_in
from .plans import Gather, Plan
from .templates.recipe import Recipe, Step
from .templates.unpacking import Rows, Unpacking
from .templates.weights import Dense
from .traversal import sources
from .views import FLOATS, Element, bytes_of, is_static, size_of

_MOST_OPS = 300  # views included
_MOST_ELEMENTS_PER_BYTE = 8  # more come from broadcasting, or from looking up an embedding


def packed_tensors(u: UOp, plans: Mapping[UOp, Plan]) -> tuple[UOp, ...]:
    """The tensors in memory from which `u` is unpacked. There are none unless they are integers, and smaller."""
    stored, tables, seen, due = [], set[UOp](), {u}, [u]
    while due and len(seen) <= _MOST_OPS:
        if is_stored(x := due.pop()):
            stored.append(x)
            continue
        inputs = sources(x)
        if isinstance(gather := plans.get(x), Gather):
            inputs = gather.key.tensor, gather.value.tensor
            tables.add(gather.value.tensor)
        elif not is_static(x) or (x.op not in (*INLINED, Ops.CONST) and arange_step(x) is None):
            return ()
        due += [source for source in dict.fromkeys(inputs) if source not in seen]
        seen.update(inputs)
    codes = [x for x in stored if x not in tables]
    if due or not codes or max(codes, key=bytes_of).dtype not in dtypes.ints:
        return ()
    return tuple(stored) if size_of(u) // _MOST_ELEMENTS_PER_BYTE <= sum(map(bytes_of, codes)) < bytes_of(u) else ()


def dense(weight: Element, depth: Axis) -> Dense[View] | None:
    """If it is a tensor in memory, or casts of one, with adjacent elements along `depth`."""
    beneath = weight.tensor.base
    while beneath.op is Ops.CAST:
        beneath = beneath.src[0].base
    if not is_stored(beneath) or (found := _inlined(weight, {})) is None:
        return None
    load, *casts = (found[0][number] for number in Recipe(found[0], ()).inputs(found[1]))
    if load.op is not Ops.LOAD or any(step.op is not Ops.CAST or step.dtype not in FLOATS for step in casts):
        return None
    start = load.argument.substituted({depth: Index()})
    if load.dtype not in FLOATS or load.argument.at != start.at + depth.value or offsets_in([start.at]):
        return None
    return Dense(Rows(*in_rows(start, depth.size)), tuple(step.dtype for step in casts))


def unpacking(weight: Element, depth: Axis, plans: Mapping[UOp, Plan]) -> Unpacking[View] | None:
    return None if (found := _inlined(weight, plans)) is None else in_chunks(*found, depth)


def _inlined(weight: Element, plans: Mapping[UOp, Plan]) -> tuple[tuple[Step, ...], int] | None:
    expressions = Expressions(is_stored, plans)
    try:
        value = expressions.value(weight)
    except Unsupported:
        return None
    return tuple(expressions.steps), expressions.unrounded(value)
