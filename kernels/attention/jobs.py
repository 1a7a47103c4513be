"""Divides attention into jobs, and finds each one's sequence, its positions and the keys that it may see."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import tinytk as tk

from ..packing import Sequences
from .scores import Scores, Scoring

FARTHEST = 2**29  # positions and windows are held within this, so that their sums fit in 32 bits


class Jobs:
    def __init__(
        self,
        ker: tk.Block,
        scoring: Scoring,
        q: tk.Global,
        k: tk.Global,
        mask: tk.Global | None,
        q_offset: tk.Global | None,
        cu_seqlens: tk.Global | None,
        seeds: tk.Global | None,
    ):
        self._ker, self._scoring, self._q, self._k, self._mask, self._q_offset, self._seeds = (
            ker,
            scoring,
            q,
            k,
            mask,
            q_offset,
            seeds,
        )
        self.packed, self.group = cu_seqlens is not None, max(q.shape[1] // max(k.shape[1], 1), 1)
        # cu_seqlens divides the positions. The padding counts as one more sequence, in which nothing is seen.
        self.of_queries = Sequences(
            ker, cu_seqlens, q.shape[0], q.shape[2], shift=self._offset(0) if self.packed else 0, with_padding=True
        )
        self._of_keys = Sequences(ker, cu_seqlens, k.shape[0], k.shape[2], with_padding=True)
        self._triangular = scoring.right is not None and scoring.left is None and not self.packed

    def by_queries(self, size: int, *more: int, persistent: bool = True) -> Iterator[tuple[Any, ...]]:
        """Each job's sequence number, head and block of queries, then its index along each of `more`."""
        return self._blocks(self.of_queries, self._q.shape[1], size, more, "rising" if persistent else None, persistent)

    def by_keys(self, size: int) -> Iterator[tuple[Any, ...]]:
        return self._blocks(self._of_keys, self._k.shape[1], size, (), "falling", True)

    def scores(self, number: Any, head: Any) -> Scores:
        ker, scoring, queries, keys = self._ker, self._scoring, self.of_queries[number], self._of_keys[number]
        batch = queries.batch
        shift = ker.let(queries.tokens.start + self._offset(batch) - keys.tokens.start)
        query_count = ker.let(tk.maximum(tk.minimum(queries.length, self._q.length(2) - queries.tokens.start), 0))
        stop = tk.where(
            self.packed and number == self._of_keys.count - 1,
            0,
            tk.minimum(keys.length, self._k.length(2) - keys.tokens.start),
        )
        if scoring.right is not None:
            stop = tk.minimum(stop, shift + (1 if scoring.shared_position else query_count) + scoring.right)
        stop = ker.let(tk.maximum(stop, 0))
        start = 0 if scoring.left is None else ker.let(tk.minimum(tk.maximum(shift - scoring.left, 0), stop))
        return Scores(
            ker,
            scoring,
            batch,
            head,
            head // self.group,
            queries.tokens,
            keys.tokens,
            query_count,
            slice(start, stop),
            shift,
            self._mask,
            self._seed(batch, head),
        )

    def for_head(self, scores: Scores, head: Any) -> Scores:
        """The same, for another head of the same group."""
        return replace(scores, head=head, seed=self._seed(scores.batch, head))

    def _seed(self, batch: Any, head: Any) -> Any:
        return None if self._seeds is None else self._seeds[batch, head].item()

    def _blocks(
        self, sequences: Sequences, heads: int, size: int, more: tuple[int, ...], costs: Any, persistent: bool
    ) -> Iterator[Any]:
        rows, slots = sequences.slots(size)
        for row, head, *others, slot in self._ker.work(
            rows, heads, *more, slots, costs=costs if self._triangular else None, persistent=persistent
        ):
            sequence, block = sequences.block_at(row, slot, size)
            with self._ker.when(block.start < sequence.length):
                yield sequence.number, head, block, *others

    def _offset(self, batch: Any) -> Any:
        if self._q_offset is None:
            return 0
        offset = self._q_offset[batch if self._q_offset.shape[0] != 1 else 0, 0].item()
        return self._ker.let(tk.minimum(tk.maximum(offset, -FARTHEST), FARTHEST))
