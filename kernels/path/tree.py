"""The binary tree over a sequence's blocks, and where each block and node lies in the intermediate tensors.

Intermediates are indexed by slot. A slot holds one block, and each sequence has an even number of slots to itself,
so their tiles have no edges.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, TypeAlias

from tinygrad.helpers import ceildiv

import tinytk as tk

from ..attention.sweeps import LOG2_E
from ..packing import Sequence, Sequences

# How a job's cost goes along time. An uneven one repeats, with a period that is a power of two.
Costs: TypeAlias = Literal["rising", "falling", "uneven"] | None


@dataclass(frozen=True)
class Plan:
    """What every kernel of one call must agree on."""

    block: int  # the tokens of one leaf
    length: int
    sequences: int | None  # None unless packed
    scale: float

    @property
    def pair(self) -> int:
        """The tokens of two blocks."""
        return 2 * self.block

    @property
    def packed(self) -> bool:
        return self.sequences is not None

    @property
    def slots(self) -> int:
        if self.sequences is None:
            return self._most_blocks
        return 2 * (self.length // self.pair + self.sequences)

    @property
    def tokens(self) -> int:
        """Of all the slots."""
        return self.slots * self.block

    @property
    def levels(self) -> int:
        return (self._most_blocks - 1).bit_length()

    @property
    def query_tokens(self) -> int:
        """The most queries at one level."""
        return self.tokens // 2

    @property
    def key_tokens(self) -> int:
        """The most keys at one level. A left child is whole however short its sibling is, so this can exceed half."""
        if self.packed:
            return self.tokens
        sizes = [2**level for level in range(self.levels)]
        return self.block * max(ceildiv(self.slots, size) // 2 * size for size in sizes)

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

    @property
    def _most_blocks(self) -> int:
        return 2 * max(ceildiv(self.length, self.pair), 1)


def power_of_two(exponent: tk.Int, limit: int) -> tk.Int:
    """For an exponent below `limit`, which may be a run-time value."""
    power: tk.Int = 1
    for candidate in range(1, limit):
        power = tk.where(exponent == candidate, 2**candidate, power)
    return power


class Place:
    """A job's `size` tokens, from `position` in their sequence."""

    def __init__(self, ker: tk.Block, plan: Plan, sequence: Sequence, position: tk.Scalar, size: int) -> None:
        self._ker = ker
        self._tokens = sequence.tokens
        self.plan = plan
        self.batch = sequence.batch
        self.index = position // plan.block  # of its block, in the sequence
        self.count = (sequence.length + (plan.pair - 1)) // plan.pair * 2  # the sequence's blocks
        self.first_slot = ker.let((sequence.tokens.start // plan.pair + sequence.number) * 2) if plan.packed else 0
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
        size = self._ker.let(power_of_two(level, self.plan.levels))
        start = self.index ^ (self.index & (size - 1))
        return Node(self, level, size, start)

    def nodes(self, lowest: int = 0, *, downward: bool = False) -> Iterator[Node]:
        """A loop over the nodes that hold this place."""
        for step in self._ker.range(self.plan.levels - lowest):
            yield self.node(self.plan.levels - 1 - step if downward else lowest + step)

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
    cu_seqlens: tk.Global | None,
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
    sequences = Sequences(ker, cu_seqlens, batches, plan.length)
    for row, head, step in _jobs(ker, batches, heads, plan.tokens // size, costs, persistent):
        sequence, pair = sequences.block_at(row, step // per_pair, plan.pair)
        place = Place(ker, plan, sequence, pair.start + step % per_pair * size, size)
        with ker.when(place.index < place.count):
            yield place, head


def _jobs(
    ker: tk.Block, batches: int, heads: int, steps: int, costs: Costs, persistent: bool
) -> Iterator[tuple[tk.Scalar, tk.Scalar, tk.Scalar]]:
    if costs == "uneven":  # with time as the slowest axis, the dear steps do not all fall to the same few blocks
        for step, row, head in ker.work(steps, batches, heads, persistent=persistent):
            yield row, head, step
    else:
        yield from ker.work(batches, heads, steps, costs=costs, persistent=persistent)


def whole_sequences(
    ker: tk.Block, plan: Plan, cu_seqlens: tk.Global | None, like: tk.Global
) -> Iterator[tuple[Place, tk.Scalar]]:
    """The kernel's jobs: each sequence's first block with each of `like`'s heads."""
    sequences = Sequences(ker, cu_seqlens, like.shape[0], plan.length)
    for number, head in ker.work(sequences.count, like.shape[1]):
        yield Place(ker, plan, sequences[number], ker.let(0), plan.block), head


def group_size(of_queries: tk.Global, of_keys: tk.Global) -> int:
    """How many query heads share a key head."""
    return of_queries.shape[1] // of_keys.shape[1]


def query_heads(ker: tk.Block, key_head: tk.Scalar, group: int) -> Iterator[tk.Scalar]:
    """A loop over the query heads that share `key_head`."""
    for member in ker.range(group):
        yield key_head * group + member
