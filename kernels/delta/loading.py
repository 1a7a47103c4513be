"""Pipelines whose sources come in groups, some of which an option leaves out."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import tinytk as tk


def grouped_pipeline(
    ker: tk.Block, steps: tk.Blocks, windows_of: Callable[[tk.Span], Any], stages: int
) -> Iterator[tuple[tk.Span, Any]]:
    """`windows_of` gives nested named tuples of windows and Nones. Each step gets its tiles in the same form."""
    form = windows_of(steps[0])
    for step, tiles in ker.pipeline(steps, lambda step: tuple(_leaves(windows_of(step))), stages=stages):
        yield step, _filled(form, iter(tiles))


def _leaves(group: Any) -> list[tk.Global]:
    if isinstance(group, tuple):
        return [leaf for member in group for leaf in _leaves(member)]
    return [] if group is None else [group]


def _filled(form: Any, tiles: Iterator[tk.SharedTile]) -> Any:
    if isinstance(form, tuple):
        return type(form)(*(_filled(member, tiles) for member in form))
    return None if form is None else next(tiles)
