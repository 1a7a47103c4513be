"""Turns the pieces that have a product into launches of its template."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from tinygrad import UOp
from tinygrad.uop.ops import Ops

import tinytk as tk

from .arguments import Call, View, in_rows, in_runs, strided
from .extents import Extents
from .graph import target_of
from .indices import Index
from .launches import Launch, recipe_of
from .merging import Merged, matvec_of, placed
from .pieces import Piece
from .plans import Matvec, PackedProduct, Product, TiledProduct
from .templates.epilogue import Epilogue
from .templates.matvec import Part, matvec
from .templates.packed_product import grouped_product, packed_product
from .templates.product import fused_product
from .templates.prologue import Prologue, vectors_fit
from .templates.recipe import Access, Recipe, Step, Write
from .templates.unpacking import Rows, Unpacking
from .terms import count
from .views import Element, bytes_of


def launch_of_product(piece: Piece, stored: Sequence[UOp], extents: Extents) -> Launch:
    plan = piece.anchor
    assert isinstance(plan, TiledProduct | PackedProduct)
    epilogue = _epilogue(piece, plan, stored)
    function: Callable[..., None]
    operands: tuple[object, ...]
    if isinstance(plan, TiledProduct):
        *batches, _, cols = plan.axes
        function, operands = fused_product, (_left_operand(plan), strided(plan.b, (*batches, plan.depth, cols)))
    elif plan.groups is None:
        function, operands = packed_product, (_left_operand(plan), *plan.weights)
    else:
        a = Rows(*in_rows(plan.a.substituted({plan.depth: Index()}), plan.depth.size))
        function, operands = grouped_product, (a, plan.groups, plan.weights.form)
    options = {"dtype": plan.dtype, "tile": plan.tile}
    call = Call(function, (*operands, epilogue, extents.limits.get(piece)), target_of(piece.members[0]), options)
    return Launch((piece,), call, _operations(plan, epilogue), _bytes_moved(piece, plan, stored), extents=extents.read)


def launch_of_merged(merged: Merged, readers: Mapping[UOp, set[UOp]], extents: Extents) -> Launch:
    pieces, parts, operations, moved = merged.products, [], 0, 0
    for piece in pieces:
        plan, stored = matvec_of(piece), piece.stored(readers)
        parts.append(Part(plan.weights, _epilogue(piece, plan, stored)))
        operations += _operations(plan, parts[-1].epilogue)
        moved += _bytes_moved(piece, plan, stored)
    target, limit = target_of(piece.members[0]), extents.limits.get(piece) if len(pieces) == 1 else None
    call = Call(matvec, (_vectors(plan, merged.prologue, target), tuple(parts), limit), target, {"depth": plan.depth})
    return Launch((*pieces, *filter(None, [merged.prologue])), call, operations, moved, extents=extents.read)


def _vectors(plan: Matvec, prologue: Piece | None, target: tk.Target) -> View | Prologue[View]:
    """Packed weights are faster to multiply by vectors that a block has prepared, so those get a prologue anyway."""
    if prologue is not None:
        return _prologue(prologue, plan)
    if not isinstance(plan.weights.form, Unpacking) or not vectors_fit(target, plan.axes[-2].size, plan.depth.size):
        return _left_operand(plan)
    load = Step(Ops.LOAD, plan.a.tensor.dtype, argument=Access(0, plan.a.at))
    return Prologue(Recipe((load,), (Write(load.argument, 0),)), (in_runs(plan.a.tensor),))


def _left_operand(plan: Product) -> View:
    return strided(plan.a, (*plan.axes[:-1], plan.depth))


def _epilogue(piece: Piece, plan: Product, stored: Sequence[UOp]) -> Epilogue[View]:
    """Each access is an argument, since the strides are the argument's."""
    loads = [Access(slot, load.at) for slot, load in enumerate(piece.loads)]
    recipe = recipe_of(piece, loads, {u: len(loads) + i for i, u in enumerate(stored)})
    results = (strided(Element(u, plan.at), plan.axes, is_written=True) for u in stored)
    return Epilogue(recipe, plan.axes, (*(strided(load, plan.axes) for load in piece.loads), *results))


def _prologue(piece: Piece, plan: Matvec) -> Prologue[View]:
    axes = placed(piece, plan)
    loads = [Access(slot, load.at.substituted(axes)) for slot, load in enumerate(piece.loads)]
    steps = (
        x._replace(argument=x.argument.substituted(axes)) if x.op is Ops.RANGE else x
        for x in recipe_of(piece, loads, {}).steps
    )
    write = Write(Access(0, plan.a.at), piece.expressions.results[plan.a.tensor][1])
    return Prologue(Recipe(tuple(steps), (write,)), tuple(in_runs(load.tensor) for load in piece.loads))


def _operations(plan: Product, epilogue: Epilogue[View]) -> int:
    return 2 * count(plan.axes) * plan.depth.size + epilogue.recipe.operations(plan.axes)


def _bytes_moved(piece: Piece, plan: Product, stored: Sequence[UOp]) -> int:
    moved = sum(count(at.axes) * u.dtype.itemsize for u, at in (*plan.factors, *piece.loads)) + bytes_of(*stored)
    key = plan.weights.key if isinstance(plan, Matvec | PackedProduct) else None
    share = 1 if key is None else min(count(key.at.axes) / key.experts.size, 1)
    return moved + int(share * bytes_of(*{view.tensor for view in plan.views}))
