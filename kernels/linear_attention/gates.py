"""The factors of decay.py, as a sweep meets them.

A sweep forward in time puts from_start on its reads of the state and to_end on its writes; a sweep in reverse swaps the
two.
"""

from __future__ import annotations

from typing import TypeAlias

import tinytk as tk

from ..decay import Decay
from ..factors import add_in_place
from .sweep import Job, Prefetched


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
