"""The decay gates. With G the running sum of a chunk's log gates, and G_end its last entry, they give four factors:

    from_start[i] = exp(G[i])              between the chunk's start and token i
    to_end[j]     = exp(G_end - G[j])      between token j and the chunk's end
    between[i, j] = exp(G[i] - G[j])       between token j and a later token i
    whole         = exp(G_end)             across the chunk

Each is at most 1, so nothing overflows.
"""

from __future__ import annotations

import math

import tinytk as tk

LOG2_E = math.log2(math.e)
# exp of this is 0 in float32. Lower gates are raised to it, so that sums of gates are finite and can be subtracted.
ERASING = -104.0


class Decay:
    """One chunk's factors. They are rows in shared memory, from where they broadcast along either axis."""

    def __init__(self, ker: tk.Block, chunk: int) -> None:
        self.sums = ker.shared(1, chunk)
        self.from_start = ker.shared(1, chunk)
        self.to_end = ker.shared(1, chunk)
        self.whole = self.from_start[:, chunk - 1 :]

    def share(self, gates: tk.RegisterTile) -> tk.RegisterTile:
        """Takes a row of log gates, and returns log2 of `whole`. The factors are valid from the next `sync`."""
        log2_gates = in_base_two(gates)
        (sums,), (total,) = tk.scan(lambda a, b: (a[0] + b[0],), [log2_gates], identity=[0], axis=1)
        self.sums.store(sums)
        self.from_start.store(tk.exp2(sums))
        self.to_end.store(tk.exp2(total - sums))
        return total

    def between(self, pairs: tk.RegisterTile, *, later_is_row: bool = True) -> tk.RegisterTile:
        """Decays each pair of tokens. Pairs in the wrong order are for the caller to mask."""
        return decayed_pairs(pairs, self.sums, later_is_row=later_is_row)


def in_base_two(gates: tk.RegisterTile) -> tk.RegisterTile:
    """Log gates as finite exponents of 2."""
    log2_gates: tk.RegisterTile = tk.where(gates < ERASING, ERASING, gates) * LOG2_E
    return log2_gates


def decayed_pairs(pairs: tk.RegisterTile, sums: tk.Tile, *, later_is_row: bool = True) -> tk.RegisterTile:
    """`sums` is the row G, in base 2."""
    later, earlier = (sums.T, sums) if later_is_row else (sums, sums.T)
    return tk.apply(lambda x, a, b: x * tk.exp2(tk.minimum(a - b, 0.0)), pairs, later, earlier)
