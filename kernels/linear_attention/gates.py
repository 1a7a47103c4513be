"""The decay gates. With G the running sum of a chunk's log gates, and G_end its last entry, they give four factors:

    from_start[i] = exp(G[i])              between the chunk's start and token i
    to_end[j]     = exp(G_end - G[j])      between token j and the chunk's end
    between[i, j] = exp(G[i] - G[j])       between token j and a later token i
    whole         = exp(G_end)             across the chunk

Each is at most 1, so nothing overflows. A sweep forward in time puts from_start on its reads of the state and to_end on
its writes; a sweep in reverse swaps the two.
"""

from __future__ import annotations

import math
from typing import TypeAlias

import tinytk as tk

from .factors import add_in_place
from .sweep import Job, Prefetched

LOG2_E = math.log2(math.e)
# exp of this is 0 in float32. Lower gates are raised to it, so that sums of gates are finite and can be subtracted.
ERASING = -104.0


class Decay:
    """One chunk's factors. They are rows in shared memory, from where they broadcast along either axis."""

    def __init__(self, ker: tk.Block, chunk: int) -> None:
        self._sums = ker.shared(1, chunk)
        self.from_start = ker.shared(1, chunk)
        self.to_end = ker.shared(1, chunk)
        self.whole = self.from_start[:, chunk - 1 :]

    def share(self, gates: tk.RegisterTile) -> tk.RegisterTile:
        """Takes a row of log gates, and returns log2 of `whole`. The factors are valid from the next `sync`."""
        log2_gates = tk.where(gates < ERASING, ERASING, gates) * LOG2_E
        (sums,), (total,) = tk.scan(lambda a, b: (a[0] + b[0],), [log2_gates], identity=[0], axis=1)
        self._sums.store(sums)
        self.from_start.store(tk.exp2(sums))
        self.to_end.store(tk.exp2(total - sums))
        return total

    def between(self, pairs: tk.RegisterTile, *, later_is_row: bool = True) -> tk.RegisterTile:
        """Decays each pair of tokens. Pairs in the wrong order are for the caller to mask."""
        later, earlier = (self._sums.T, self._sums) if later_is_row else (self._sums, self._sums.T)
        return tk.apply(lambda x, a, b: x * tk.exp2(tk.minimum(a - b, 0.0)), pairs, later, earlier)


class ScalarGates:
    """A gate for each token, as a sweep meets them. In reverse the state enters a chunk at its end."""

    def __init__(self, job: Job, g: tk.Global) -> None:
        self._reverse = job.recurrence.reverse
        self.log2_so_far = job.ker.zeros(1, 1)  # of the decay across all chunks so far
        self._decay = decay = Decay(job.ker, job.tile.chunk)
        self._gates = Prefetched(job, g, as_row=True)
        since_entry, until_exit = decay.from_start, decay.to_end
        if self._reverse:
            since_entry, until_exit = until_exit, since_entry
        self.on_reads = since_entry.T  # a column: what is left of the entering state when each token reads it
        self.on_writes = until_exit  # a row: what is left of each token's write when the state leaves
        self.on_state = decay.whole

    def share(self, chunk: tk.Span) -> None:
        """The factors are this chunk's from the next `sync`."""
        add_in_place(self.log2_so_far, self._decay.share(self._gates.values))
        self._gates.advance(chunk)

    def between(self, scores: tk.RegisterTile) -> tk.RegisterTile:
        """Rows belong to the tokens that read, and columns to those that write."""
        return self._decay.between(scores, later_is_row=not self._reverse)


class NoGates:
    log2_so_far = 0.0
    on_reads = on_writes = on_state = None

    def share(self, chunk: tk.Span) -> None:
        pass

    def between(self, scores: tk.RegisterTile) -> tk.RegisterTile:
        return scores


Gates: TypeAlias = ScalarGates | NoGates


def gates_of(job: Job, g: tk.Global | None) -> Gates:
    return NoGates() if g is None else ScalarGates(job, g)
