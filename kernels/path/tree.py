"""The binary tree over a sequence's blocks, and where each block and node lies in the intermediate tensors.

Intermediates are indexed by slot. A slot holds one block, and each sequence has an even number of slots to itself,
so their tiles have no edges.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, Literal, NamedTuple, TypeAlias

import tinytk as tk

from ..attention.sweeps import LOG2_E
from ..packing import Sequence, Sequences
from ..sizes import clamped
from .groups import T

# How a job's cost goes along time. An uneven one repeats, with a period that is a power of two.
Costs: TypeAlias = Literal["rising", "falling", "uneven"] | None


LONGEST = 2**26  # tokens, so that every row of an intermediate is numbered in 32 bits
_MOST_LEVELS = 22  # of so many tokens, in the smallest blocks


def tree_kernel(*by_level: str) -> Callable[[Callable[..., None]], tk.Kernel]:
    """Batch and time are run-time values, and so are the planes of the tensors at the paths `by_level`."""
    return tk.kernel(independent=2, whole=["extent"], runtime={"*": (0, 2), **dict.fromkeys(by_level, (0, 2, 3))})


class Extent(NamedTuple, Generic[T]):
    """What decides a call's trees."""

    cu_seqlens: T | None
    length: Any  # a size at the call, and a Scalar in the kernel


@dataclass(frozen=True)
class Plan:
    """What every kernel of one call is compiled for."""

    block: int  # the tokens of one leaf
    scale: float

    @property
    def pair(self) -> int:
        """The tokens of two blocks."""
        return 2 * self.block

    @property
    def defers_scale(self) -> bool:
        """Whether the scale can wait to be fused with the exponential. A running maximum needs it positive."""
        return self.scale > 1e-20

    @property
    def factor(self) -> float:
        return LOG2_E * self.scale if self.defers_scale else LOG2_E

    def logits(self, scores: tk.RegisterTile) -> tk.RegisterTile:
        """exp2(factor * logit) is a weight."""
        return scores if self.defers_scale else scores * self.scale


class Place:
    """A job's `size` tokens, from `position` in their sequence."""

    def __init__(
        self, ker: tk.Block, plan: Plan, levels: tk.Scalar, sequence: Sequence, position: tk.Scalar, size: int
    ) -> None:
        self._ker = ker
        self._tokens = sequence.tokens
        self.plan = plan
        self._levels = levels
        self.batch = sequence.batch
        self.index = position // plan.block  # of its block, in the sequence
        self.count = (sequence.length + (plan.pair - 1)) // plan.pair * 2  # the sequence's blocks
        self.first_slot = ker.let(sequence.first_slot(plan.pair) * 2)
        self.rows = tk.Span(position, size)  # its tokens, in the sequence
        self.slot = tk.Span(self.first_slot * plan.block + position, size)  # and in an intermediate

    def of(self, tensor: tk.Global, head: tk.Int) -> tk.Global:
        """The sequence's part of a tensor that is indexed by token: an argument of the op, a result or a gradient."""
        return tensor[self.batch, head, self._tokens]

    def at(self, head: tk.Int) -> tuple[tk.Int, tk.Int, tk.Span]:
        """The index of its own tokens in an intermediate."""
        return self.batch, head, self.slot

    def slot_of(self, index: tk.Int) -> tk.Span:
        """The tokens of the sequence's block `index`, in an intermediate."""
        return tk.Span((self.first_slot + index) * self.plan.block, self.plan.block)

    def node(self, level: tk.Int) -> Node:
        """The node that holds this place at `level`."""
        size = self._ker.let(1 << level)
        start = self.index ^ (self.index & (size - 1))
        return Node(self, level, size, start)

    def nodes(self, lowest: int = 0, *, downward: bool = False) -> Iterator[Node]:
        """A loop over the nodes that hold this place."""
        for step in self._ker.range(self._levels - lowest):
            yield self.node(tk.maximum(self._levels - 1 - step, 0) if downward else lowest + step)

    def node_number(self, start: tk.Scalar, size: tk.Scalar) -> tk.Scalar:
        """Of the node of `size` blocks from `start`, in the tree's order from left to right."""
        return 2 * (self.first_slot + start) + size - 1


@dataclass(frozen=True, eq=False)
class Node:
    """The `size` blocks from `start`, in the tree of `place`. A right child's queries meet the keys of its sibling."""

    place: Place
    level: tk.Int
    size: tk.Scalar
    start: tk.Scalar

    @property
    def sibling(self) -> Node:
        return Node(self.place, self.level, self.size, self.start ^ self.size)

    @property
    def parent(self) -> Node:
        return Node(self.place, self.level + 1, 2 * self.size, self.start ^ (self.start & self.size))

    @property
    def number(self) -> tk.Scalar:
        return self.place.node_number(self.start, self.size)

    @property
    def is_right(self) -> tk.Scalar:
        return (self.start & self.size) > 0

    @property
    def keys_meet(self) -> tk.Scalar:
        """Whether it is a left child that has a sibling."""
        return ~self.is_right & (self.start + self.size < self.place.count)

    @property
    def is_crossed(self) -> tk.Scalar:
        """Only a node with tokens on both sides has anything carried across it."""
        return (self.start > 0) & (self.start + self.size < self.place.count)

    @property
    def starts_here(self) -> tk.Scalar:
        """Whether the place is in its first block. That block's job does what is done once for a node."""
        return self.start == self.place.index

    @property
    def first_token(self) -> tk.Int:
        """In the sequence."""
        return self.start * self.place.plan.block

    @property
    def first_slot_token(self) -> tk.Int:
        """In an intermediate."""
        return self.place.slot_of(self.start).start

    def spans(self, size: int) -> tk.Blocks:
        """Its tokens, counted from its own start. A right child may be cut short by the sequence's end."""
        blocks = tk.minimum(self.size, self.place.count - self.start)
        return tk.blocks(blocks * self.place.plan.block, size)

    # A level holds only its left children's keys and its right children's queries, with the gaps closed.

    @property
    def first_key_row(self) -> tk.Int:
        """Where the keys of the two siblings' meeting begin, in their level."""
        return (self.place.first_slot + self.parent.start // 2) * self.place.plan.block

    @property
    def first_query_row(self) -> tk.Int:
        return (self.place.first_slot // 2 + self.parent.start // 2) * self.place.plan.block

    @property
    def key_rows(self) -> tk.Span:
        """The place's own keys, in this level."""
        return self._own_rows(self.first_key_row)

    @property
    def query_rows(self) -> tk.Span:
        return self._own_rows(self.first_query_row)

    def _own_rows(self, first_row: tk.Int) -> tk.Span:
        place = self.place
        blocks_before = place.index & (self.size - 1)
        start = first_row + blocks_before * place.plan.block + place.rows.start % place.plan.block
        return tk.Span(start, place.rows.size)


def places(
    ker: tk.Block,
    plan: Plan,
    extent: Extent[tk.Global],
    like: tk.Global,
    size: int | None = None,
    *,
    costs: Costs = None,
    persistent: bool = True,
) -> Iterator[tuple[Place, tk.Scalar]]:
    """The kernel's jobs: each place with each of `like`'s heads. `size` is a block unless given, and divides a pair."""
    batches, heads = like.shape[:2]
    size = size or plan.block
    per_pair = plan.pair // size
    sequences, levels = _trees(ker, plan, extent, batches)
    rows, pairs = sequences.slots(plan.pair)
    for row, head, step in _jobs(ker, rows, heads, pairs * per_pair, costs, persistent):
        sequence, pair = sequences.block_at(row, step // per_pair, plan.pair)
        place = Place(ker, plan, levels, sequence, pair.start + step % per_pair * size, size)
        with ker.when(place.index < place.count):
            yield place, head


def _trees(ker: tk.Block, plan: Plan, extent: Extent[tk.Global], batches: tk.Int) -> tuple[Sequences, tk.Scalar]:
    """The sequences, and the levels that the longest could have."""
    length = clamped(extent.length, 0, LONGEST)
    levels = 1 + sum(length > plan.pair << level for level in range(_MOST_LEVELS))
    return Sequences(ker, extent.cu_seqlens, batches, length), ker.let(levels)


def _jobs(
    ker: tk.Block, batches: tk.Int, heads: int, steps: tk.Int, costs: Costs, persistent: bool
) -> Iterator[tuple[tk.Scalar, tk.Scalar, tk.Scalar]]:
    if costs == "uneven":  # with time as the slowest axis, the dear steps do not all fall to the same few blocks
        for step, row, head in ker.work(steps, batches, heads, persistent=persistent):
            yield row, head, step
    else:
        yield from ker.work(batches, heads, steps, costs=costs, persistent=persistent)


def whole_sequences(
    ker: tk.Block, plan: Plan, extent: Extent[tk.Global], like: tk.Global
) -> Iterator[tuple[Place, tk.Scalar]]:
    """The kernel's jobs: each sequence's first block with each of `like`'s heads."""
    sequences, levels = _trees(ker, plan, extent, like.shape[0])
    for number, head in ker.work(sequences.count, like.shape[1]):
        yield Place(ker, plan, levels, sequences[number], ker.let(0), plan.block), head


def group_size(of_queries: tk.Global, of_keys: tk.Global) -> int:
    """How many query heads share a key head."""
    return of_queries.shape[1] // of_keys.shape[1]


def query_heads(ker: tk.Block, key_head: tk.Scalar, group: int) -> Iterator[tk.Scalar]:
    """A loop over the query heads that share `key_head`."""
    for member in ker.range(group):
        yield key_head * group + member
