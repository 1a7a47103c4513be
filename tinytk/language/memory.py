"""What tiles in global and shared memory have in common."""
from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tinygrad.dtype import DType
from tinygrad.uop.ops import UOp

from ..errors import KernelError
from .layout import Layout
from .scalar import Int, Scalar, integer, known
from .spans import Span
from .tile import Reader, Tile

if TYPE_CHECKING:
    from .scope import Scope


class MemoryTile(Tile):
    """A window on memory. Making one moves no data."""
    _stored: DType

    @property
    def dtype(self) -> DType:
        return self._stored

    @property
    def T(self) -> MemoryTile:
        raise NotImplementedError

    def __getitem__(self, key: Any) -> Any:
        raise NotImplementedError

    def __setitem__(self, key: Any, value: Any) -> None:
        self[key].store(value)

    def __iter__(self) -> Any:
        raise KernelError("a tile is not iterable. Index it inside ker.range()")

    def _pointer(self, row: Int, col: Int) -> UOp:
        raise NotImplementedError

    def _contains(self, row: Int, col: Int) -> Scalar:
        raise NotImplementedError

    @property
    def _run(self) -> int:
        """How many elements of a row one access may take: they are adjacent, aligned, and all inside or all outside."""
        raise NotImplementedError

    def _reader(self, scope: Scope, layout: Layout) -> Reader:
        from .transfer import load
        return load(self, scope, layout)._get


def slice_bounds(key: slice, size: int) -> tuple[Scalar, Scalar]:
    if key.step is not None:
        raise KernelError("a slice of a tile takes no step")
    start, stop = integer(0 if key.start is None else key.start), integer(size if key.stop is None else key.stop)
    if any((known(bound) or 0) < 0 for bound in (start, stop)):
        raise KernelError("negative slice bounds do not count from the end here. Use a Span to start before the edge")
    return start, stop


def static_span(key: Any, size: int) -> Span:
    if isinstance(key, Span):
        return key
    if isinstance(key, slice):
        start, stop = slice_bounds(key, size)
        if (length := known(stop - start)) is not None:
            return Span(start, length)
    raise KernelError(f"a shared tile is indexed by spans, or slices of a static length, not {key!r}")
