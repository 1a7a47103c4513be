"""A chunk's numbers per token. They wait in shared memory, from where they broadcast along rows or columns alike."""

from __future__ import annotations

from typing import Any

import tinytk as tk

from ..attention.sweeps import LOG2_E

ERASING = (
    -104.0
)  # exp of this is 0 in float32. Lower gates are raised to it, so that sums of gates are finite and can be subtracted


class Decay:
    """What the gates do within a chunk. Each attribute is a row, valid from the `sync` after `update`."""

    def __init__(self, ker: tk.Block, chunk: int) -> None:
        self._sums = ker.shared(1, chunk)
        self.from_start, self.to_end = ker.shared(1, chunk), ker.shared(1, chunk)
        self.whole = self.from_start[:, chunk - 1 :]

    def update(self, gates: tk.RegisterTile) -> tk.RegisterTile:
        """Takes a row of log gates, and returns log2 of the whole chunk's decay."""
        (sums,), (total,) = tk.scan(
            lambda a, b: (a[0] + b[0],), [tk.where(gates < ERASING, ERASING, gates) * LOG2_E], [0], 1
        )
        self._sums.store(sums)
        self.from_start.store(tk.exp2(sums))
        self.to_end.store(tk.exp2(total - sums))
        return total

    def between(self, pairs: tk.RegisterTile, *, later_is_row: bool = True) -> Any:
        """Decays each pair of tokens by the gates between them. Pairs in the wrong order are for the caller to mask."""
        later, earlier = (self._sums.T, self._sums) if later_is_row else (self._sums, self._sums.T)
        return tk.apply(lambda x, a, b: x * tk.exp2(tk.minimum(a - b, 0.0)), pairs, later, earlier)


class Prefetched:
    """A vector over time, loaded a chunk ahead into registers. It is too small, and often too strided, for a stream."""

    def __init__(self, ker: tk.Block, source: tk.Global, first: tk.Span, step: int, *, as_row: bool = False) -> None:
        self._ker, self._source, self._step, self._as_row = ker, source, step, as_row
        self.values = self._load(first)

    def advance(self, current: tk.Span) -> None:
        self.values.assign(self._load(tk.Span(current.start + self._step, current.size)))

    def _load(self, tokens: tk.Span) -> tk.RegisterTile:
        return self._ker.load(self._source[None, tokens] if self._as_row else self._source[tokens], wide=True)
