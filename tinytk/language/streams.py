"""Tiles that are loaded ahead of their use."""
from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..errors import KernelError
from ..trace import Role, backend
from .flow import Counter, let
from .global_memory import Global
from .scalar import Int, Scalar, scalar
from .shared_memory import SharedTile


class Stream:
    """A sequence of global tiles that arrive in shared memory in order. Every warp takes each one, and releases it when done."""

    def __init__(self, count: Int, sources: Callable[[Scalar], Any], stages: int):
        back = backend()
        self._count, self._stages, self._source = count, stages, sources
        self._single = not isinstance(sources(scalar(0)), tuple)
        self._slots = [SharedTile.allocate_for(back.block, source, stages, reusable=not back.has_loader) for source in self._sources(scalar(0))]
        # Positions count to twice the stages, so that they also tell one lap around the slots from the next.
        self._taken = Counter("taken", 2 * stages)
        self._carrier = back.carrier(self)

    def take(self) -> Any:
        """Waits for the next tile, and returns it as a SharedTile; a tuple of them if the source gives a tuple."""
        self._carrier.arrive()
        with backend().trace.running_on(Role.BOTH):
            tiles = self._tiles(let(self._taken.value % self._stages, "stage", Role.COMPUTE))
            self._taken.advance()
        return tiles[0] if self._single else tuple(tiles)

    def release(self) -> None:
        """Hands back the oldest tile taken, once the products that read it are done, so that a later one can be loaded there."""
        for slot in self._slots:
            backend().finish_products(slot._memory, overwrite=True)
        self._carrier.release()

    def _sources(self, step: Scalar) -> list[Global]:
        found = self._source(step)
        sources = list(found) if isinstance(found, tuple) else [found]
        if not all(isinstance(source, Global) for source in sources):
            raise KernelError("a stream loads windows of global memory")
        if any(source._memory in backend().outputs for source in sources):
            raise KernelError("a stream reads inputs only, since it runs ahead of the kernel's stores")
        return sources

    def _tiles(self, stage: Scalar) -> list[SharedTile]:
        return [slot._copy_number(stage) for slot in self._slots]

    def _copies(self, step: Scalar, stage: Scalar) -> list[tuple[SharedTile, Global]]:
        """Where each source of a step goes, both turned the way they are stored."""
        pairs = zip(self._tiles(stage), self._sources(step), strict=True)
        return [(tile.T, source.T) if tile._transposed else (tile, source) for tile, source in pairs]
