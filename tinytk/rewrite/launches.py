"""What a launch of a template is, and those of `sweep`."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tinygrad import UOp
from tinygrad.uop.ops import Ops

from ..bridge.specialisation import Specialisation
from .arguments import Call, View, in_runs
from .extents import Extent, Extents
from .fusion import Precedence
from .graph import target_of
from .pieces import Piece
from .plans import Scatter
from .stores import stored_part
from .templates.recipe import Access, Recipe, Write
from .templates.sweep import sweep, with_lanes
from .terms import count
from .views import size_of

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


def launch_of_sweep(piece: Piece, stored: Sequence[UOp], reused: Mapping[UOp, UOp], extents: Extents) -> Launch:
    """Each tensor is one argument. One that is updated in place goes by the root that overwrites it."""
    overwrites, limit = {old: new for old, new in reused.items() if new in stored}, extents.limits.get(piece)
    updates = {u.src[0]: u for u in stored if u.op is Ops.AFTER} | overwrites
    read = [updates.get(load.tensor, load.tensor) for load in piece.loads]
    tensors = list(dict.fromkeys([*read, *stored]))
    loads = [Access(tensors.index(u), load.at) for u, load in zip(read, piece.loads, strict=True)]
    recipe = recipe_of(piece, loads, {u: tensors.index(u) for u in stored})
    is_scatter = isinstance(piece.anchor, Scatter)
    unit = limit.digit.step if limit and limit.is_exact else 0  # a run must not straddle the limit
    space = piece.space if is_scatter else with_lanes(piece.space, recipe, list(map(size_of, tensors)), unit)

    def view(u: UOp) -> View:
        runs = in_runs(u, space.lanes if size_of(u) % space.lanes == 0 else 1)
        return replace(runs, is_read=is_scatter or u in read or stored_part(u) is not None, is_written=u in stored)

    sets = (tuple(map(view, tensors)),)
    offsets, options = tuple(piece.offsets.items()), {"recipe": recipe, "space": space}
    call = Call(sweep, (sets, offsets, limit), target_of(piece.members[0]), options)
    positions = space.kept.size * space.summed.size
    taken_in = collections.Counter[UOp]()
    for u, at in piece.loads:
        taken_in[u] = min(taken_in[u] + min(count(at.axes), positions), size_of(u))
    moved = sum(n * u.dtype.itemsize for u, n in taken_in.items())
    moved += sum((positions if stored_part(u) else size_of(u)) * u.dtype.itemsize for u in stored)
    operations = recipe.operations((space.kept, space.summed), space.summed)
    return Launch((piece,), call, operations, moved, overwrites, extents.read)


def recipe_of(piece: Piece, loads: Sequence[Access], slots: dict[UOp, int]) -> Recipe:
    accesses = iter(loads)
    steps = (
        step._replace(argument=next(accesses)) if step.op is Ops.LOAD else step for step in piece.expressions.steps
    )
    writes = []
    for u, slot in slots.items():
        (at, step), part = piece.expressions.results[u], stored_part(u)
        writes.append(Write(Access(slot, part.at if part else at), piece.expressions.unrounded(step), piece.key))
    return Recipe(tuple(steps), tuple(writes))
