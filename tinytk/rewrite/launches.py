"""Turns pieces into launches of the templates."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tinygrad import UOp
from tinygrad.uop.ops import Ops

from ..bridge.specialisation import Specialisation
from .arguments import Call, View, in_rows, in_runs, strided
from .extents import Extent, Extents
from .fusion import Precedence
from .graph import target_of
from .indices import Index
from .merging import Merged, placed
from .pieces import Piece
from .plans import Matvec, PackedProduct, Product, Scatter, TiledProduct
from .stores import stored_part
from .templates.epilogue import Epilogue
from .templates.limit import Limit
from .templates.matvec import Part, matvec
from .templates.packed_product import grouped_product, packed_product
from .templates.product import fused_product
from .templates.prologue import Prologue, vectors_fit
from .templates.recipe import Access, Recipe, Step, Write
from .templates.sweep import sweep, with_lanes
from .templates.unpacking import Rows, Unpacking
from .terms import count
from .views import Element, size_of

_MOST_COPIES = 12  # of one update in a launch
_MOST_TENSORS = 60  # tinygrad passes a CPU program at most 63


@dataclass(frozen=True, eq=False)
class Launch:
    """`call` has a View of each value that it reads, and of each root that it stores."""

    pieces: tuple[Piece, ...]
    call: Call
    operations: int
    bytes_moved: int
    overwrites: Mapping[UOp, UOp] = field(default_factory=dict)  # each root that it reads and then replaces
    extents: Mapping[UOp, Extent | None] = field(default_factory=dict)  # outside which a root holds nothing of use

    @property
    def kernel(self) -> Specialisation:
        return self.call.kernel

    @property
    def members(self) -> list[UOp]:
        return [member for piece in self.pieces for member in piece.members]

    @property
    def tensors(self) -> list[UOp]:
        return [view.tensor for view in self.call.views]

    @property
    def stored(self) -> list[UOp]:
        return [view.tensor for view in self.call.views if view.is_written]


def launch_of(piece: Piece, stored: Sequence[UOp], overwrites: Mapping[UOp, UOp], extents: Extents) -> Launch:
    limit = extents.limits.get(piece)
    if isinstance(piece.anchor, Product):
        launch = _product(piece, piece.anchor, stored, limit)
    else:
        launch = _sweep(piece, stored, {old: new for old, new in overwrites.items() if new in stored}, limit)
    return replace(launch, extents=extents.read)


def launch_of_merged(merged: Merged, readers: Mapping[UOp, set[UOp]], extents: Extents) -> Launch:
    pieces, parts, operations, moved = merged.products, [], 0, 0
    for piece in pieces:
        plan = piece.anchor
        assert isinstance(plan, Matvec)
        parts.append(Part(plan.weights, _epilogue(piece, plan, piece.stored(readers))))
        operations += _operations(plan, parts[-1].epilogue)
        moved += _bytes_moved(piece, plan, piece.stored(readers))
    assert isinstance(plan, Matvec)
    target = target_of(pieces[0].members[0])
    vectors: View | Prologue[View] = _left_operand(plan)
    if merged.prologue is not None:
        vectors = _prologue(merged.prologue, plan)
    elif isinstance(plan.weights.form, Unpacking) and vectors_fit(target, plan.axes[-2].size, plan.depth.size):
        load = Access(0, plan.a.at)  # they are faster to multiply by once a block has prepared them
        vectors = Prologue(
            Recipe((Step(Ops.LOAD, plan.a.tensor.dtype, (), load),), (Write(load, 0),)), (in_runs(plan.a.tensor),)
        )
    limit = extents.limits.get(pieces[0]) if len(pieces) == 1 else None
    call = Call(matvec, (vectors, tuple(parts), limit), target, {"depth": plan.depth})
    return Launch((*pieces, *filter(None, [merged.prologue])), call, operations, moved, extents=extents.read)


def batched(launches: Sequence[Launch], precedence: Precedence) -> list[Launch]:
    """An optimizer does the same to many tensors. Equal updates that do not wait on each other share a launch."""
    found, groups = [], collections.defaultdict(list)
    for launch in launches:
        is_update = any(view.is_written and view.is_read for view in launch.call.views)
        if is_update and launch.pieces[0].anchor is None and not launch.call.numbers:
            groups[launch.kernel, launch.members[0].device].append(launch)
        else:
            found.append(launch)
    for group in groups.values():
        most = max(min(_MOST_COPIES, _MOST_TENSORS // len(group[0].tensors)), 1)
        size = next((n for n in range(most, 3, -1) if len(group) % n == 0), most)  # so that one kernel serves all
        for batch in _independent(group, size, precedence):
            found.append(_together(batch))
    return found


def _independent(launches: list[Launch], size: int, precedence: Precedence) -> Iterator[list[Launch]]:
    batch: list[Launch] = []
    for launch in launches:
        members = [member for each in batch for member in each.members]
        if len(batch) == size or not precedence.are_independent(members, launch.members):
            yield batch
            batch, members = [], []
        batch.append(launch)
        precedence.join(members + launch.members)
    yield batch


def _together(batch: Sequence[Launch]) -> Launch:
    first, copies = batch[0], len(batch)
    call = replace(first.call, positional=(tuple(launch.call.positional[0][0] for launch in batch), (), None))
    pieces = tuple(launch.pieces[0] for launch in batch)
    return Launch(pieces, call, first.operations * copies, first.bytes_moved * copies)


def _sweep(piece: Piece, stored: Sequence[UOp], overwrites: dict[UOp, UOp], limit: Limit[UOp] | None) -> Launch:
    """Each tensor is one argument. One that is updated in place goes by the root that overwrites it."""
    updates = {u.src[0]: u for u in stored if u.op is Ops.AFTER} | overwrites
    read = [updates.get(load.tensor, load.tensor) for load in piece.loads]
    tensors = list(dict.fromkeys([*read, *stored]))
    loads = [Access(tensors.index(u), load.at) for u, load in zip(read, piece.loads, strict=True)]
    recipe = _recipe(piece, loads, {u: tensors.index(u) for u in stored})
    is_scatter = isinstance(piece.anchor, Scatter)
    unit = limit.digit.step if limit and limit.is_exact else 0  # a run must not straddle the limit
    space = piece.space if is_scatter else with_lanes(piece.space, recipe, list(map(size_of, tensors)), unit)

    def view(u: UOp) -> View:
        runs = in_runs(u, space.lanes if size_of(u) % space.lanes == 0 else 1)
        return replace(runs, is_read=is_scatter or u in read or stored_part(u) is not None, is_written=u in stored)

    sets = (tuple(map(view, tensors)),)
    call = Call(
        sweep,
        (sets, tuple(piece.offsets.items()), limit),
        target_of(piece.members[0]),
        {"recipe": recipe, "space": space},
    )
    positions = space.kept.size * space.summed.size
    taken_in = collections.Counter[UOp]()
    for u, at in piece.loads:
        taken_in[u] = min(taken_in[u] + min(count(at.axes), positions), size_of(u))
    moved = sum(n * u.dtype.itemsize for u, n in taken_in.items())
    moved += sum((positions if stored_part(u) else size_of(u)) * u.dtype.itemsize for u in stored)
    operations = recipe.operations((space.kept, space.summed), space.summed)
    return Launch((piece,), call, operations, moved, overwrites)


def _product(piece: Piece, plan: Product, stored: Sequence[UOp], limit: Limit[UOp] | None) -> Launch:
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
    call = Call(function, (*operands, epilogue, limit), target_of(piece.members[0]), options)
    return Launch((piece,), call, _operations(plan, epilogue), _bytes_moved(piece, plan, stored))


def _left_operand(plan: Product) -> View:
    return strided(plan.a, (*plan.axes[:-1], plan.depth))


def _epilogue(piece: Piece, plan: Product, stored: Sequence[UOp]) -> Epilogue[View]:
    """Each access is an argument, since the strides are the argument's."""
    loads = [Access(slot, load.at) for slot, load in enumerate(piece.loads)]
    recipe = _recipe(piece, loads, {u: len(loads) + i for i, u in enumerate(stored)})
    results = (strided(Element(u, plan.at), plan.axes, is_written=True) for u in stored)
    return Epilogue(recipe, plan.axes, (*(strided(load, plan.axes) for load in piece.loads), *results))


def _prologue(piece: Piece, plan: Matvec) -> Prologue[View]:
    axes = placed(piece, plan)
    loads = [Access(slot, load.at.substituted(axes)) for slot, load in enumerate(piece.loads)]
    steps = (
        x._replace(argument=x.argument.substituted(axes)) if x.op is Ops.RANGE else x
        for x in _recipe(piece, loads, {}).steps
    )
    write = Write(Access(0, plan.a.at), piece.expressions.results[plan.a.tensor][1])
    return Prologue(Recipe(tuple(steps), (write,)), tuple(in_runs(load.tensor) for load in piece.loads))


def _operations(plan: Product, epilogue: Epilogue[View]) -> int:
    return 2 * count(plan.axes) * plan.depth.size + epilogue.recipe.operations(plan.axes)


def _bytes_moved(piece: Piece, plan: Product, stored: Sequence[UOp]) -> int:
    moved = sum(count(at.axes) * u.dtype.itemsize for u, at in (*plan.factors, *piece.loads)) + _bytes(stored)
    key = plan.weights.key if isinstance(plan, Matvec | PackedProduct) else None
    share = 1 if key is None else min(count(key.at.axes) / key.experts.size, 1)
    return moved + int(share * _bytes(list({view.tensor for view in plan.views})))


def _recipe(piece: Piece, loads: Sequence[Access], slots: dict[UOp, int]) -> Recipe:
    accesses = iter(loads)
    steps = (
        step._replace(argument=next(accesses)) if step.op is Ops.LOAD else step for step in piece.expressions.steps
    )
    writes = []
    for u, slot in slots.items():
        (at, step), part = piece.expressions.results[u], stored_part(u)
        writes.append(Write(Access(slot, part.at if part else at), piece.expressions.unrounded(step), piece.key))
    return Recipe(tuple(steps), tuple(writes))


def _bytes(tensors: Sequence[UOp]) -> int:
    return sum(size_of(u) * u.dtype.itemsize for u in tensors)
