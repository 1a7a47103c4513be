"""A step of the recurrence is an affine map of the state, and so is any run of steps. That makes it a parallel scan."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import tinytk as tk

Value = TypeVar("Value", tk.Scalar, tk.RegisterTile)


class Map(NamedTuple):
    """state -> decay * state + added, for each element."""

    decay: tk.RegisterTile
    added: tk.RegisterTile

    def apply(self, state: tk.RegisterTile) -> tk.RegisterTile:
        return self.decay * state + self.added

    def then(self, later: Map) -> Map:
        return Map(*_compose(self, later))

    def assign(self, other: Map) -> None:
        self.decay.assign(other.decay)
        self.added.assign(other.added)

    def scan(self, *, reverse: bool = False, exclusive: bool = False) -> tuple[Map, Map]:
        """With a step in each row: the map of all steps up to each row, and that of all the rows."""
        so_far, whole = tk.scan(_compose, self, identity=(1, 0), axis=0, reverse=reverse, exclusive=exclusive)
        return Map(*so_far), Map(*whole)


def _compose(earlier: Sequence[Value], later: Sequence[Value]) -> tuple[Value, Value]:
    earlier_decay, earlier_added = earlier
    later_decay, later_added = later
    return earlier_decay * later_decay, earlier_added * later_decay + later_added
