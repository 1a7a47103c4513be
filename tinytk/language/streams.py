"""Tiles that are loaded ahead of their use."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..errors import KernelError
from ..ir.scalar import Scalar, assume, bounds
from ..ir.statements import Open, Release, Take
from ..ir.tensors import GlobalWindow
from ..ir.tiles import Queue, SharedBuffer
from ..ir.variables import index_below, variable
from .global_memory import Global
from .recorder import current
from .shared_memory import SharedTile, shared_buffer
from .traced import Traced


class Stream(Traced):
    """Global tiles that arrive in shared memory in order. Every warp takes each one, and releases it when done."""

    def __init__(self, count: Scalar, source: Callable[[Scalar], object], stages: int):
        loaded = assume(variable("loaded"), 0, max(bounds(count)[1], 1))
        found = source(index_below(loaded, count))
        self._is_single = not isinstance(found, tuple)
        sources = tuple(map(_parts, found if isinstance(found, tuple) and found else (found,)))
        slots = tuple(map(_slot_for, sources))
        self._value: Queue = Queue(count, stages, loaded, sources, slots)
        recorder = current()
        recorder.check_visible((count, sources), recorder.names_in(loaded))
        recorder.add(Open(self._value), [self._value, *slots])

    def take(self) -> Any:
        """Waits for the next tile, and returns it as a SharedTile; a tuple of them if the source gives a tuple."""
        queue = self._value
        stage = index_below(variable("stage"), queue.stages)
        current().add(Take(queue, stage), [stage])
        tiles = tuple(SharedTile(slot.whole(stage), None, writable=False) for slot in queue.slots)
        return tiles[0] if self._is_single else tiles

    def release(self) -> None:
        """Hands back the oldest tile taken, once the products that read it are done, so that a later one can load."""
        current().add(Release(self._value))


def _parts(source: object) -> tuple[GlobalWindow, ...]:
    """A list of windows, such as a cache's pages, arrives as one tile, each below the last."""
    windows: list[Any] = source if isinstance(source, list) else [source]
    if not windows or not all(isinstance(window, Global) for window in windows):
        raise KernelError("a stream loads windows of global memory")
    parts = tuple(window._operand for window in windows)
    if any(part.tensor.written for part in parts):
        raise KernelError("a stream reads inputs only, since it runs ahead of the kernel's stores")
    if len({(part.shape, part.dtype) for part in parts}) > 1:
        listed = " and ".join(f"{part.dtype.name}{list(part.shape)}" for part in parts)
        raise KernelError(f"the windows that a stream joins into one tile must have one shape and dtype, got {listed}")
    return parts


def _slot_for(parts: tuple[GlobalWindow, ...]) -> SharedBuffer:
    rows, cols = parts[0].shape
    return shared_buffer((rows * len(parts), cols), parts[0].dtype, None)
