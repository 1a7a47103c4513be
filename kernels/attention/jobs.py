"""Divides attention into jobs, and finds each one's sequence, its positions and the keys that it may see."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

import tinytk as tk

from ..packing import Sequence, Sequences
from ..sizes import clamped, is_one
from .scores import Scores
from .scoring import FARTHEST, Scoring
from .tensors import Inputs


class Jobs:
    """A job is one block of tokens, of one head of one sequence.

    `cu_seqlens` divides the positions, or beside `key_bounds` the queries alone. The padding after it counts as one
    more sequence, in which nothing is seen.
    """

    def __init__(
        self,
        ker: tk.Block,
        scoring: Scoring,
        inputs: Inputs[tk.Global],
        cu_seqlens: tk.Global | None,
        block_table: tk.Global | None = None,
    ):
        self._ker = ker
        self._scoring = scoring
        self._inputs = inputs
        self._block_table = block_table
        self._packed = cu_seqlens is not None
        batch, self._heads, queries, _ = inputs.q.shape
        self._key_heads, keys = inputs.k.shape[1:3]
        if block_table is not None:
            page_size = inputs.k.shape[3]
            keys = tk.minimum(block_table.shape[2], FARTHEST // page_size) * page_size
        self._group = max(self._heads // max(self._key_heads, 1), 1)
        self._packed_apart = inputs.key_bounds is not None
        shift = self._q_offset(0) if self._packed and not self._packed_apart else 0
        self._of_queries = Sequences(ker, cu_seqlens, batch, queries, shift=shift, with_padding=True)
        self._of_keys = Sequences(
            ker, inputs.key_bounds if self._packed_apart else cu_seqlens, batch, keys, with_padding=True
        )

    @property
    def sequence_count(self) -> tk.Int:
        return self._of_queries.count

    def by_queries(self, size: int, *, persistent: bool = True) -> Iterator[tuple[Scores, tk.Span]]:
        for scores, rows, _ in self.by_queries_and_splits(size, 1, persistent=persistent):
            yield scores, rows

    def by_queries_and_splits(
        self, size: int, splits: tk.Int, *, persistent: bool = True
    ) -> Iterator[tuple[Scores, tk.Span, tk.Scalar]]:
        """Each block of queries makes `splits` jobs."""
        batches, slots = self._of_queries.slots(size)
        costs: Literal["rising"] | None = "rising" if persistent and self._is_triangular else None
        work = self._ker.work(batches, self._heads, splits, slots, costs=costs, persistent=persistent)
        for batch, head, split, slot in work:
            sequence, rows = self._of_queries.block_at(batch, slot, size)
            with self._ker.when(rows.start < sequence.length):
                yield self.scores(sequence.number, head), rows, split

    def by_keys(self, size: int, *, persistent: bool = True) -> Iterator[tuple[Scores, tk.Span]]:
        """The scores are those of the first head that reads these keys. `heads_of_group` goes on from there."""
        for scores, cols, _ in self.by_keys_and_splits(size, 1, persistent=persistent):
            yield scores, cols

    def by_keys_and_splits(
        self, size: int, splits: tk.Int, *, persistent: bool = True
    ) -> Iterator[tuple[Scores, tk.Span, tk.Scalar]]:
        batches, slots = self._of_keys.slots(size)
        costs: Literal["falling"] | None = "falling" if persistent and self._is_triangular else None
        work = self._ker.work(batches, self._key_heads, splits, slots, costs=costs, persistent=persistent)
        for batch, key_head, split, slot in work:
            sequence, cols = self._of_keys.block_at(batch, slot, size)
            with self._ker.when(cols.start < sequence.length):
                yield self.scores(sequence.number, key_head * self._group), cols, split

    def heads_of_group(self, first: Scores, split: tk.Int = 0, splits: tk.Int = 1) -> Iterator[Scores]:
        """A loop over the heads that share a key head, or over one of `splits` equal parts of them."""
        share = self._heads // self._key_heads // splits
        for member in self._ker.range(share):
            head = first.head + split * share + member
            yield replace(first, head=head, seed=self._seed(first.batch, head))

    def scores(self, number: tk.Int, head: tk.Int) -> Scores:
        ker = self._ker
        queries = self._of_queries[number]
        keys = self._of_keys[number]
        if self._packed_apart:
            first_position = self._q_offset(number)
        else:
            first_position = ker.let(queries.tokens.start + self._q_offset(queries.batch) - keys.tokens.start)
        return Scores(
            ker,
            self._scoring,
            self._inputs,
            head=head,
            key_head=head // self._group,
            queries=queries,
            keys=keys,
            seen=self._seen(keys, first_position, queries.length),
            first_position=first_position,
            seed=self._seed(queries.batch, head),
            block_table=self._block_table,
        )

    @property
    def _is_triangular(self) -> bool:
        """Listed blocks often are, and ordering the jobs so costs nothing if they are not."""
        return (self._scoring.is_triangular or self._inputs.visits is not None) and not self._packed

    def _seen(self, keys: Sequence, first_position: tk.Int, query_count: tk.Int) -> slice:
        left, right = self._scoring.left, self._scoring.right
        is_padding = self._packed and keys.number == self._of_keys.count - 1
        stop = tk.where(is_padding, 0, keys.length)
        if right is not None and not self._scoring.sees_last_key:
            positions = 1 if self._scoring.shared_position else query_count
            stop = tk.minimum(stop, first_position + positions + right)
        stop = self._ker.let(tk.maximum(stop, 0))
        start = 0 if left is None else self._ker.let(clamped(first_position - left, 0, stop))
        return slice(start, stop)

    def _seed(self, batch: tk.Int, head: tk.Int) -> tk.Scalar | None:
        seeds = self._inputs.seeds
        return None if seeds is None else seeds[batch, head].item()

    def _q_offset(self, batch: tk.Int) -> tk.Int:
        offsets = self._inputs.q_offset
        if offsets is None:
            return 0
        offset = offsets[0 if is_one(offsets.shape[0]) else batch, 0].item()
        return self._ker.let(clamped(offset, -FARTHEST, FARTHEST))
