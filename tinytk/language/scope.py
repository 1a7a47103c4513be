"""Scopes: the warps that hold a register tile and work on it together."""

from __future__ import annotations

from typing import Any

from tinygrad import dtypes
from tinygrad.dtype import DType

from ..errors import KernelError
from ..ir.record import group_index
from ..ir.scalar import Scalar
from ..ir.statements import Allocate, Load, Print, Share, Sync
from ..ir.tiles import Shape
from ..ir.variables import index_below, variable
from . import boards
from .global_memory import Global
from .memory import MemoryTile
from .recorder import ScopeSize, current
from .shared_memory import SharedTile, shared_buffer
from .spans import Span, static_size
from .tile import RegisterTile, Tile, check_same_scope, declare, in_registers, product

_WIDE_RUN = 8


class Scope:
    """The whole block (`ker`), each group of four warps (`ker.warpgroup`) or each warp (`ker.warp`).

    On the CPU a block is one thread, so every scope has a `count` of 1. Divide work with `part`, to run on both.
    """

    def __init__(self, warps: ScopeSize = None):
        self._scope = warps

    @property
    def count(self) -> int:
        """How many such scopes the block has."""
        return current().warps_of(None) // current().warps_of(self._scope)

    @property
    def index(self) -> Scalar:
        """Which of them this is."""
        return group_index(current().warps_of(self._scope), current().warps_of(None))

    def part(self, whole: Any) -> Any:
        """This scope's equal share of a Span, or of the rows of a global or shared tile."""
        return equal_share(whole, self.index, self.count, "scopes")

    def full(
        self, rows: int, cols: int, value: Any, dtype: DType = dtypes.float32, *, wide: bool | int = False
    ) -> RegisterTile:
        """A register tile filled with `value`. See `load` for `wide`."""
        return declare(_static_shape(rows, cols), dtype, self._scope, wide=_run(wide)).assign(value)

    def zeros(self, rows: int, cols: int, dtype: DType = dtypes.float32, *, wide: bool | int = False) -> RegisterTile:
        return self.full(rows, cols, 0, dtype, wide=wide)

    def load(self, source: Tile, *, wide: bool | int = False) -> RegisterTile:
        """Brings a tile into registers, laid out for `mma`.

        With `wide` it is laid out for memory instead: a thread holds consecutive rows of 8 adjacent columns, or of
        `wide` if that is a number.
        """
        if not isinstance(source, Tile):
            raise KernelError(f"load() takes a tile, not {type(source).__name__}")
        if not isinstance(source, MemoryTile):
            held = in_registers(source, self._scope)
            return declare(held.shape, held.dtype, self._scope, wide=_run(wide)).assign(held)
        window: Any = source._operand
        tile = declare(window.shape, window.dtype, self._scope, wide=_run(wide))
        current().add(Load(tile._value, window))
        return tile

    def shared(self, rows: int, cols: int, dtype: DType = dtypes.float32) -> SharedTile:
        """Uninitialised shared memory, one tile for each scope. It stays allocated for the whole kernel."""
        buffer = shared_buffer(_static_shape(rows, cols), dtype, self._scope)
        current().add(Allocate(buffer), [buffer], lasting=True)
        return SharedTile(buffer.whole(), self._scope, writable=True)

    def share(self, tile: RegisterTile) -> SharedTile:
        """Puts a register tile in shared memory, with the barriers that needs. It holds until this line runs again."""
        if not isinstance(tile, RegisterTile):
            raise KernelError(
                f"share() takes a register tile, not {type(tile).__name__}. For global memory use ker.fetch()"
            )
        check_same_scope(tile, self._scope)
        window = shared_buffer(tile.shape, tile.dtype, self._scope).whole(index_below(variable("copy"), 2))
        current().add(Share(window, tile._value), [window], lasting=True)
        return SharedTile(window, self._scope, writable=False)

    def table(self, tile: Tile) -> Global:
        """A copy in shared memory, which scalars and tiles of indices can index as they do an input.

        It includes the barriers that needs, and holds until this line runs again.
        """
        if not isinstance(tile, Tile):
            raise KernelError(f"table() takes a tile, not {type(tile).__name__}")
        return Global(boards.publish(self.load(tile, wide=True)._value))

    def sync(self) -> None:
        """Waits for the scope's other warps. What any of them wrote before, all may read after."""
        current().add(Sync(current().warps_of(self._scope)))

    def mma(self, a: Tile, b: Tile, *, into: RegisterTile | None = None, fast_sums: bool = False) -> RegisterTile:
        """a @ b, or `into += a @ b`, of register or shared tiles. The sums are float32, or int32 for int8 operands.

        Where the hardware allows, it runs in the background until its result or an operand's memory is next needed.
        With `fast_sums`, Hopper adds fp8 products into `into` directly, to about 14 bits.
        """
        return product(a, b, into, self._scope, fast_sums=fast_sums)

    def print(self, value: Tile | Scalar | float, label: str = "") -> None:
        """In the simulator, prints a tile or a number each time a block gets here. Elsewhere it does nothing."""
        if current().target.simulated:
            tile = in_registers(value, self._scope, None if isinstance(value, Tile) else (1, 1))
            current().add(Print(tile._value, str(label)))


def equal_share(whole: Any, index: Scalar, count: int, takers: str) -> Any:
    if not isinstance(whole, Span | MemoryTile):
        raise KernelError(f"part() divides a Span, or a global or shared tile, not {type(whole).__name__}")
    start, size = (whole.start, whole.size) if isinstance(whole, Span) else (0, whole.shape[0])
    if static_size(size, "the number of rows to divide") % count:
        raise KernelError(f"{size} rows do not divide among {count} {takers}")
    mine = Span(index * (size // count) + start, size // count, low=whole.low if isinstance(whole, Span) else None)
    return mine if isinstance(whole, Span) else whole[mine]


def _run(wide: bool | int) -> int:
    return 0 if not wide else _WIDE_RUN if wide is True else static_size(wide, "wide")


def _static_shape(rows: int, cols: int) -> Shape:
    return static_size(rows, "a tile's number of rows"), static_size(cols, "a tile's number of columns")
