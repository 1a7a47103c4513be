"""Turns pieces into launches of the templates."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tinygrad import UOp
from tinygrad.uop.ops import Ops

from ..bridge.numbers import Argument
from ..bridge.options import frozen
from ..bridge.specialisation import Specialisation
from .fusion import Precedence
from .graph import target_of
from .indices import Axis
from .pieces import Piece
from .plans import Product, Scatter
from .templates.product import fused_product
from .templates.recipe import Access, Recipe, Write
from .templates.sweep import sweep, with_lanes
from .terms import count
from .views import Element, size_of

_MOST_COPIES = 12  # of one update in a launch
_MOST_TENSORS = 60  # tinygrad passes a CPU program at most 63


@dataclass(frozen=True, eq=False)
class Launch:
    """`tensors` has a value for each of the kernel's arguments: one that it reads, or a root that it stores."""

    pieces: tuple[Piece, ...]
    kernel: Specialisation
    tensors: tuple[UOp, ...]
    operations: int
    bytes_moved: int
    overwrites: Mapping[UOp, UOp] = field(default_factory=dict)  # each root that it reads and then replaces

    @property
    def members(self) -> list[UOp]:
        return [member for piece in self.pieces for member in piece.members]

    @property
    def stored(self) -> list[UOp]:
        return [u for u, argument in zip(self.tensors, self.kernel.tensors, strict=True) if argument.written]


def launch_of(piece: Piece, stored: Sequence[UOp], overwrites: Mapping[UOp, UOp]) -> Launch:
    if isinstance(piece.anchor, Product):
        return _product(piece, piece.anchor, stored)
    return _sweep(piece, stored, {old: new for old, new in overwrites.items() if new in stored})


def batched(launches: Sequence[Launch], precedence: Precedence) -> list[Launch]:
    """An optimizer does the same to many tensors. Equal updates that do not wait on each other share a launch."""
    found, groups = [], collections.defaultdict(list)
    for launch in launches:
        is_update = any(argument.written and argument.initialised for argument in launch.kernel.tensors)
        if is_update and launch.pieces[0].anchor is None:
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
    arguments = tuple(replace(x, name=f"t{slot}") for slot, x in enumerate(first.kernel.tensors * copies))
    kernel = replace(first.kernel, arguments=arguments, options=frozen({**first.kernel.keywords, "copies": copies}))
    pieces = tuple(launch.pieces[0] for launch in batch)
    tensors = tuple(u for launch in batch for u in launch.tensors)
    return Launch(pieces, kernel, tensors, first.operations * copies, first.bytes_moved * copies)


def _sweep(piece: Piece, stored: Sequence[UOp], overwrites: dict[UOp, UOp]) -> Launch:
    """Each tensor is one argument. One that is updated in place goes by the root that overwrites it."""
    updates = {u.src[0]: u for u in stored if u.op is Ops.AFTER} | overwrites
    read = [updates.get(load.tensor, load.tensor) for load in piece.loads]
    tensors = list(dict.fromkeys([*read, *stored]))
    loads = [Access(tensors.index(u), load.at) for u, load in zip(read, piece.loads, strict=True)]
    recipe = _recipe(piece, loads, {u: tensors.index(u) for u in stored})
    is_scatter = isinstance(piece.anchor, Scatter)
    space = piece.space if is_scatter else with_lanes(piece.space, recipe, list(map(size_of, tensors)))

    def argument(slot: int, u: UOp) -> Argument:
        lanes = space.lanes if size_of(u) % space.lanes == 0 else 1
        shape, strides = (size_of(u) // lanes, lanes), (lanes, 1)
        return Argument(f"t{slot}", u.dtype, shape, strides, written=u in stored, initialised=is_scatter or u in read)

    options = frozen({"recipe": recipe, "space": space, "copies": 1})
    arguments = tuple(argument(slot, u) for slot, u in enumerate(tensors))
    kernel = Specialisation(sweep, arguments, options, target_of(piece.members[0]))
    positions = space.kept.size * space.summed.size
    taken_in = collections.Counter[UOp]()
    for u, at in piece.loads:
        taken_in[u] = min(taken_in[u] + min(count(at.axes), positions), size_of(u))
    moved = sum(n * u.dtype.itemsize for u, n in taken_in.items()) + _bytes(stored)
    operations = recipe.operations((space.kept, space.summed), space.summed)
    return Launch((piece,), kernel, tuple(tensors), operations, moved, overwrites)


def _product(piece: Piece, product: Product, stored: Sequence[UOp]) -> Launch:
    """Each access is an argument, since the strides are the argument's."""
    *batches, rows, cols = product.axes
    elements = [product.a, product.b, *piece.loads, *(Element(u, product.at) for u in stored)]
    axes = [(*batches, rows, product.depth), (*batches, product.depth, cols), *[product.axes] * (len(elements) - 2)]

    def argument(slot: int, element: Element, axes: Sequence[Axis]) -> Argument:
        u, at = element
        strides, is_written = at.strides(axes), slot >= len(elements) - len(stored)
        assert strides is not None
        shape = tuple(axis.size for axis in axes)
        return Argument(
            f"t{slot}", u.dtype, shape, strides, at.constant, written=is_written, initialised=not is_written
        )

    loads = [Access(slot, load.at) for slot, load in enumerate(piece.loads)]
    recipe = _recipe(piece, loads, {u: len(loads) + i for i, u in enumerate(stored)})
    options = frozen({"recipe": recipe, "axes": product.axes, "dtype": product.dtype, "tile": product.tile})
    arguments = tuple(map(argument, range(len(elements)), elements, axes))
    kernel = Specialisation(fused_product, arguments, options, target_of(piece.members[0]))
    operations = 2 * count(product.axes) * product.depth.size + recipe.operations(product.axes)
    moved = sum(count(at.axes) * u.dtype.itemsize for u, at in elements)
    return Launch((piece,), kernel, tuple(u for u, _ in elements), operations, moved)


def _recipe(piece: Piece, loads: Sequence[Access], slots: dict[UOp, int]) -> Recipe:
    accesses = iter(loads)
    steps = (
        step._replace(argument=next(accesses)) if step.op is Ops.LOAD else step for step in piece.expressions.steps
    )
    results = ((slot, *piece.expressions.results[u]) for u, slot in slots.items())
    writes = (Write(Access(slot, at), piece.expressions.unrounded(step), piece.key) for slot, at, step in results)
    return Recipe(tuple(steps), tuple(writes))


def _bytes(tensors: Sequence[UOp]) -> int:
    return sum(size_of(u) * u.dtype.itemsize for u in tensors)
