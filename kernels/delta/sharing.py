"""In linear attention, a group of query heads shares one state. Each of them sweeps a copy of it."""

from __future__ import annotations

import tinytk as tk

from .arguments import Recurrence


def store_once(
    ker: tk.Block, target: tk.Global, state: tk.RegisterTile, head: tk.Int, group: int, recurrence: Recurrence
) -> None:
    """`group` counts the sharers on this device. Where others have the rest, the devices' results are added."""
    with ker.when(head % group == 0):
        target.store(state if group == recurrence.sharers else state * (group / recurrence.sharers))


def take_own_share(final_grad: tk.RegisterTile, recurrence: Recurrence) -> None:
    """The sharers' gradients are added in the end, and the final state's must count once."""
    if recurrence.sharers > 1:
        final_grad *= 1 / recurrence.sharers
