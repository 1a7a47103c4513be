"""What tiles in global and shared memory have in common."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tinygrad import dtypes

from ..errors import KernelError
from ..ir.floats import held_as
from ..ir.operators import InPlaceOperators
from ..ir.scalar import Scalar, check_fits, integer, known, scalar
from ..ir.statements import Sync
from ..ir.tiles import Registers, storage_of
from .recorder import ScopeSize, current
from .tile import Formula, RegisterTile, Tile, broadcast_shape, check_same_kind, in_registers, scope_of


class MemoryTile(Tile, InPlaceOperators):
    """A window on memory. Making one moves no data."""

    _origin: tuple[MemoryTile, object] | None = None  # the window and the key that this was indexed from

    def __getitem__(self, key: Any) -> MemoryTile:
        raise NotImplementedError

    def store(self, value: Any) -> None:
        raise NotImplementedError

    def __setitem__(self, key: Any, value: Any) -> None:
        # `x[key] += y` ends by assigning `x[key]`, which it has already updated, to itself.
        origin = value._origin if isinstance(value, MemoryTile) else None
        if origin is None or origin[0] is not self or origin[1] is not key or not self._writable:
            self[key].store(value)

    @property
    def _writable(self) -> bool:
        """Whether the memory is the author's to change: an output, or a tile from `shared`."""
        raise NotImplementedError

    def _update(self, function: Callable[..., RegisterTile], *others: object) -> Any:
        """As with Python's own immutable values, a window that cannot be written gives a new tile."""
        result = function(self, *others)
        if not self._writable:
            return result
        check_same_kind(result.dtype, self.dtype)
        _wait_for_reads(result._value)
        self.store(result)
        return self

    def _to_store(self, value: object, scope: ScopeSize = None) -> Registers:
        """`value` in registers, at this window's shape."""
        shape = self._shape2d
        if isinstance(value, Tile) and broadcast_shape(value, self) != shape:
            raise KernelError(f"a {value.shape} tile does not fit in {self!r}")
        if isinstance(value, Formula) or not isinstance(value, Tile):
            element = value._value if isinstance(value, Formula) else scalar(value)
            check_fits(self.dtype, element)
            # An index may have 64 bits, and would otherwise pass through an int32 tile.
            value = Formula(shape, element.cast(held_as(self.dtype)) if element.dtype == dtypes.int64 else element)
        held = in_registers(value, scope or scope_of(value, self), shape)._value
        if isinstance(value, MemoryTile) and storage_of(value._operand) is storage_of(self._operand):
            _wait_for_reads(held)
        return held


def _wait_for_reads(tile: Registers) -> None:
    """Before `tile` overwrites memory that it came from, where other warps may still be reading."""
    current().add(Sync(tile.warps))


def slice_bounds(key: slice, size: int) -> tuple[Scalar, Scalar]:
    if key.step is not None:
        raise KernelError("a slice of memory takes no step. Load it, and slice the register tile")
    start = integer(0 if key.start is None else key.start)
    stop = integer(size if key.stop is None else key.stop)
    if any((known(bound) or 0) < 0 for bound in (start, stop)):
        raise KernelError("negative slice bounds do not count from the end here. Use a Span to start before the edge")
    return start, stop
