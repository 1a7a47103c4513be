"""The binary tree over a sequence's blocks, and where each block and node lies in the intermediate tensors.

Intermediates are indexed by slot. A slot holds one block, and each sequence has an even number of slots to itself, so their tiles have no edges.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import tinytk as tk

from ..attention.sweeps import LOG2_E
from ..packing import Sequence, Sequences


@dataclass(frozen=True)
class Plan:
    """What every kernel of one call must agree on."""

    block: int
    length: int
    sequences: int | None  # None unless packed
    scale: float

    @property
    def slots(self) -> int:
        return self._most_blocks if self.sequences is None else 2 * (self.length // (2 * self.block) + self.sequences)

    @property
    def tokens(self) -> int:
        return self.slots * self.block

    @property
    def levels(self) -> int:
        return (self._most_blocks - 1).bit_length()

    @property
    def key_tokens(self) -> int:
        """The most keys at one level. A left child is whole however short its sibling is, so this can exceed half."""
        sizes = (2**level for level in range(self.levels))
        return (
            self.tokens
            if self.sequences
            else max((self.slots + size - 1) // (2 * size) * size for size in sizes) * self.block
        )

    @property
    def defers_scale(self) -> bool:
        """Whether the scale can wait to be fused with the exponential. A running maximum needs it positive."""
        return self.scale > 1e-20

    @property
    def factor(self) -> float:
        return LOG2_E * self.scale if self.defers_scale else LOG2_E

    def logits(self, products: tk.RegisterTile) -> tk.RegisterTile:
        """exp2(factor * logit) is a weight."""
        return products if self.defers_scale else products * self.scale

    @property
    def _most_blocks(self) -> int:
        return 2 * max(-(-self.length // (2 * self.block)), 1)


def power_of_two(exponent: Any, limit: int) -> Any:
    """For an exponent below `limit`, which may be a run-time value."""
    power: Any = 1
    for candidate in range(1, limit):
        power = tk.where(exponent == candidate, 2**candidate, power)
    return power


class Place:
    """A job's `size` tokens, from `position` in their sequence."""

    def __init__(self, ker: tk.Block, plan: Plan, sequence: Sequence, position: Any, size: int) -> None:
        self._ker, self.plan, pair = ker, plan, 2 * plan.block
        self.batch, self.tokens = sequence.batch, sequence.tokens
        self.index = position // plan.block
        self.count = (sequence.length + (pair - 1)) // pair * 2  # the sequence's blocks
        self.first = (
            0 if plan.sequences is None else ker.let((sequence.tokens.start // pair + sequence.number) * 2)
        )  # and its first slot
        self.rows, self.slot = tk.Span(position, size), tk.Span(self.first * plan.block + position, size)

    def of(self, tensor: tk.Global, head: Any) -> tk.Global:
        """The sequence's part of a tensor that is indexed by token."""
        return tensor[self.batch, head, self.tokens]

    def slot_of(self, index: Any) -> tk.Span:
        return tk.Span((self.first + index) * self.plan.block, self.plan.block)

    def node(self, level: Any) -> Node:
        return Node(self, level, self._ker.let(power_of_two(level, self.plan.levels)))

    def nodes(self, lowest: int = 0, *, downward: bool = False) -> Iterator[Node]:
        """A loop over the nodes that hold this place."""
        for step in self._ker.range(self.plan.levels - lowest):
            yield self.node(self.plan.levels - 1 - step if downward else lowest + step)


class Node:
    """The `size` blocks from `start` that hold a place at one level. A right child's queries meet the keys of its sibling."""

    def __init__(self, place: Place, level: Any, size: Any, start: Any = None) -> None:
        self._place, self.level, self.size = place, level, size
        self.start = place.index ^ (place.index & (size - 1)) if start is None else start
        self.is_right = (self.start & size) > 0

    @property
    def sibling(self) -> Node:
        return Node(self._place, self.level, self.size, self.start ^ self.size)

    @property
    def parent(self) -> Node:
        return Node(self._place, self.level + 1, 2 * self.size, self.start ^ (self.start & self.size))

    @property
    def keys_meet(self) -> Any:
        return ~self.is_right & (self.start + self.size < self._place.count)

    @property
    def is_crossed(self) -> Any:
        """Only a node with tokens on both sides has anything carried across it."""
        return (self.start > 0) & (self.start + self.size < self._place.count)

    @property
    def number(self) -> Any:
        """In the tree's order from left to right."""
        return 2 * (self._place.first + self.start) + self.size - 1

    @property
    def first_token(self) -> Any:
        return self.start * self._place.plan.block

    @property
    def first_slot_token(self) -> Any:
        return self._place.slot_of(self.start).start

    def spans(self, size: int) -> tk.Blocks:
        """Its tokens, counted from its own start. A right child may be cut short by the sequence's end."""
        return tk.blocks(tk.minimum(self.size, self._place.count - self.start) * self._place.plan.block, size)

    def first_row(self, *, keys: bool) -> Any:
        """A level holds only its left children's keys and its right children's queries, with the gaps closed."""
        return (
            (self._place.first if keys else self._place.first // 2) + self.parent.start // 2
        ) * self._place.plan.block

    def rows(self, *, keys: bool) -> tk.Span:
        """The place's own rows at this level."""
        place, block = self._place, self._place.plan.block
        return tk.Span(
            self.first_row(keys=keys) + (place.index & (self.size - 1)) * block + place.rows.start % block,
            place.rows.size,
        )


def places(
    ker: tk.Block,
    plan: Plan,
    cu_seqlens: tk.Global | None,
    like: tk.Global,
    size: int | None = None,
    *,
    costs: Literal["rising", "falling", "uneven"] | None = None,
    persistent: bool = True,
) -> Iterator[tuple[Place, Any]]:
    """The kernel's jobs: each place with each of `like`'s heads. `size` is a block unless given, and divides two blocks."""
    batches, heads = like.shape[:2]
    sequences, size, pair = Sequences(ker, cu_seqlens, batches, plan.length), size or plan.block, 2 * plan.block
    if (
        costs == "uneven"
    ):  # the cost repeats along time with a period of a power of two, which must not fall on the same few blocks
        jobs = (
            (row, head, step)
            for step, row, head in ker.work(plan.tokens // size, batches, heads, persistent=persistent)
        )
    else:
        jobs = (job for job in ker.work(batches, heads, plan.tokens // size, costs=costs, persistent=persistent))
    for row, head, step in jobs:
        sequence, span = sequences.block_at(row, step // (pair // size), pair)
        place = Place(ker, plan, sequence, span.start + step % (pair // size) * size, size)
        with ker.when(place.index < place.count):
            yield place, head


def whole_sequences(
    ker: tk.Block, plan: Plan, cu_seqlens: tk.Global | None, like: tk.Global
) -> Iterator[tuple[Place, Any]]:
    """The kernel's jobs: each sequence's first block with each of `like`'s heads."""
    sequences = Sequences(ker, cu_seqlens, like.shape[0], plan.length)
    for number, head in ker.work(sequences.count, like.shape[1]):
        yield Place(ker, plan, sequences[number], ker.let(0), plan.block), head
