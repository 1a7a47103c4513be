"""Tiles that are loaded ahead of their use."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..errors import KernelError
from ..ir.scalar import Scalar, assume, bounds
from ..ir.statements import Open, Release, Take
from ..ir.tiles import Queue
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
        windows = found if isinstance(found, tuple) else (found,)
        if not windows or not all(isinstance(window, Global) for window in windows):
            raise KernelError("a stream loads windows of global memory")
        sources = tuple(window._operand for window in windows)
        if any(source.tensor.written for source in sources):
            raise KernelError("a stream reads inputs only, since it runs ahead of the kernel's stores")
        slots = tuple(shared_buffer(source.shape, source.dtype, None) for source in sources)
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
