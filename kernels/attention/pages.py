"""Reading a paged cache: key j of a sequence is row j % page of page block_table[j // page]."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tinygrad.dtype import DType

import tinytk as tk

from ..sizes import clamped
from .scores import Scores
from .tiles import padded


@dataclass(frozen=True, eq=False)
class PagedTokens:
    """One head's keys or values, as a stream's source.

    A block arrives as runs of rows that each lie within one page. Unlike a gather by rows, those suit Hopper's TMA.
    """

    scores: Scores
    cache: tk.Global  # [1, key heads, pages, page, dim]
    dtype: DType  # of the product

    def __call__(self, keys: tk.Span) -> list[tk.Global]:
        """`keys` starts at a multiple of its size."""
        size = math.gcd(keys.size, self.cache.shape[3])
        first = tk.maximum(keys.start // size, 0)  # it is already, but knowing so makes divisions cheap
        return [self._run(first + number, size) for number in range(keys.size // size)]

    def _run(self, number: tk.Scalar, size: int) -> tk.Global:
        """Unseen keys load as zeros without touching their page, and so does a page that the cache does not have."""
        scores, table = self.scores, self.scores.block_table
        assert table is not None
        pages, page_size = self.cache.shape[2:4]
        runs_in_page = page_size // size
        entry = table[scores.batch, 0, number // runs_in_page].item()
        page = self.cache[0, scores.key_head, clamped(entry, -1, pages)]
        rows = padded(page, self.dtype)[tk.Span(number % runs_in_page * size, size)]
        first = 0 if scores.scoring.left is None else clamped(scores.seen.start - number * size, 0, size)
        stop = clamped(scores.seen.stop - number * size, 0, size)
        return rows[first:stop][tk.Span(-first, size)]
