"""Scopes: the warps that hold a register tile and work on it together."""
from __future__ import annotations

from typing import Any

from tinygrad import dtypes
from tinygrad.dtype import DType
from tinygrad.uop.ops import AxisType, Ops

from .. import ir
from ..errors import KernelError
from ..trace import backend
from .flow import Counter, let
from .inspection import print_tile
from .layout import FRAGMENT, Layout, matrix_layout, wide_layout
from .memory import MemoryTile
from .registers import RegisterTile, in_registers
from .scalar import Scalar, scalar
from .shared_memory import SharedTile
from .spans import Span, static_size
from .tile import Formula, Shape, Tile
from .transfer import load, store


class Scope:
    """The whole block (`ker`), each group of four warps (`ker.warpgroup`) or each warp (`ker.warp`).

    On the CPU a block is one thread, so every scope has a `count` of 1. Divide work with `part`, and a kernel runs on both.
    """

    def __init__(self, warps: int | None = None):
        self._own_warps = warps

    @property
    def count(self) -> int:
        """How many such scopes the block has."""
        return backend().warps // self._warps

    @property
    def index(self) -> Scalar:
        """Which of them this is."""
        return backend().warp // self._warps if self.count > 1 else scalar(0)

    def part(self, whole: Any) -> Any:
        """This scope's equal share of a Span, or of the rows of a global or shared tile."""
        if not isinstance(whole, Span | MemoryTile):
            raise KernelError(f"part() divides a Span, or a global or shared tile, not {type(whole).__name__}")
        start, size = (whole.start, whole.size) if isinstance(whole, Span) else (0, whole.shape[0])
        if size % self.count:
            raise KernelError(f"{size} rows do not divide among {self.count} scopes")
        mine = Span(self.index * (size // self.count) + start, size // self.count)
        return mine if isinstance(whole, Span) else whole[mine]

    def full(self, rows: int, cols: int, value: Any, dtype: DType = dtypes.float32, *, wide: bool | int = False) -> RegisterTile:
        """A register tile filled with `value`. See `load` for `wide`."""
        return RegisterTile(self, self._layout(_static_shape(rows, cols), wide), dtype).assign(value)

    def zeros(self, rows: int, cols: int, dtype: DType = dtypes.float32, *, wide: bool | int = False) -> RegisterTile:
        return self.full(rows, cols, 0, dtype, wide=wide)

    def load(self, source: Tile, *, wide: bool | int = False) -> RegisterTile:
        """Brings a tile into registers, laid out for `mma`.

        With `wide` it is laid out for memory instead: a thread holds consecutive rows of 8 adjacent columns, or of `wide` if that is a number.
        """
        if not isinstance(source, Tile):
            raise KernelError(f"load() takes a tile, not {type(source).__name__}")
        layout = self._layout(source._shape2d, wide)
        if isinstance(source, MemoryTile):
            return load(source, self, layout)
        tile = in_registers(source, self)
        return RegisterTile(self, layout, tile.dtype).assign(tile)

    def shared(self, rows: int, cols: int, dtype: DType = dtypes.float32) -> SharedTile:
        """Uninitialised shared memory, one tile for each scope. It stays allocated for the whole kernel."""
        return SharedTile.allocate(self, _static_shape(rows, cols), dtype)

    def share(self, tile: RegisterTile) -> SharedTile:
        """Puts a register tile in shared memory, with the synchronisation that needs. The result holds until this line runs again."""
        if not isinstance(tile, RegisterTile):
            raise KernelError(f"share() takes a register tile, not {type(tile).__name__}. For global memory use ker.fetch()")
        self._check_owns(tile)
        back = backend()
        repeats = any(s.uop.op is Ops.RANGE and s.uop.arg[-1] is AxisType.LOOP for s in back.trace.open)
        alternate = repeats and back.target.is_gpu and not back.plan.frugal  # with two copies, one barrier is enough
        transposed = tile._layout.rows.run > tile._layout.cols.run
        result = SharedTile.allocate(self, tile.shape, tile.dtype, copies=1 + alternate, transposed=transposed, reusable=self.count == 1)
        if alternate:
            turn = Counter("turn", 2)
            result = result._copy_number(let(turn.value, "copy"))
            turn.advance()
        elif repeats or back.plan.frugal:
            self.sync()
        store(*((result.T, tile.T) if transposed else (result, in_registers(tile))))
        back.publish_shared(result)
        back.barrier(self)
        return result

    def sync(self) -> None:
        """Waits for the scope's other warps. What any of them wrote before, all may read after."""
        backend().finish_products()
        backend().barrier(self)

    def mma(self, a: Tile, b: Tile, *, into: RegisterTile | None = None) -> RegisterTile:
        """a @ b in float32, or `into += a @ b`. Operands are register or shared tiles, transposed or not, of one 16-bit dtype.

        Where the hardware allows, the product runs in the background until its result or an operand's memory is next needed.
        """
        back = backend()
        if not (isinstance(a, RegisterTile | SharedTile) and isinstance(b, RegisterTile | SharedTile)):
            raise KernelError("mma takes register or shared tiles. Bring global memory in with load(), fetch() or pipeline()")
        if a.shape[1] != b.shape[0]:
            raise KernelError(f"cannot multiply a {a.shape} tile by a {b.shape} tile")
        if any(size % FRAGMENT for size in a.shape + b.shape):
            raise KernelError(f"mma needs sizes that are multiples of {FRAGMENT}, got {a.shape} and {b.shape}. A Span may overhang its tensor")
        if a.dtype != b.dtype or a.dtype not in (*ir.HALVES, back.target.operand_dtype(a.dtype)):
            raise KernelError(f"mma needs two float16 or two bfloat16 tiles, got {a.dtype} and {b.dtype}. Cast both to target.operand_dtype()")
        shape = a.shape[0], b.shape[1]
        layout = self._layout(shape)
        if into is None:
            return back.mma(RegisterTile(self, layout, dtypes.float32), a, b, accumulate=False)
        if not isinstance(into, RegisterTile) or (into.shape, into.dtype) != (shape, dtypes.float32):
            raise KernelError(f"into must be a float32 register tile of shape {shape}, got {into!r}")
        self._check_owns(into)
        if into._layout != layout or into is a or into is b:
            into += self.mma(a, b)
            return into
        return back.mma(into, a, b, accumulate=True)

    def print(self, value: Tile | Scalar | float, label: str = "") -> None:
        """In the simulator, prints a tile or a number each time a block gets here. On other targets it does nothing."""
        if not isinstance(value, Tile):
            number = scalar(value)
            value = Formula((1, 1), lambda *_: number)
        if backend().target.simulated:
            print_tile(in_registers(value, self), str(label))

    @property
    def _warps(self) -> int:
        return self._own_warps or backend().warps

    @property
    def _threads(self) -> int:
        return self._warps * backend().target.lanes

    @property
    def _thread(self) -> Scalar:
        return backend().thread % self._threads

    def _layout(self, shape: Shape, wide: bool | int = False) -> Layout:
        target = backend().target
        if wide or any(size > 1 and size % FRAGMENT for size in shape):
            return wide_layout(shape, self._threads, 8 if isinstance(wide, bool) else static_size(wide, "wide"))
        return matrix_layout(backend().fragment, shape, self._warps, target.lanes)

    def _check_owns(self, tile: RegisterTile) -> None:
        if tile._scope is not self:
            raise KernelError("register tiles of different scopes do not mix. Pass one through shared memory")


def _static_shape(rows: int, cols: int) -> Shape:
    return static_size(rows, "a tile's number of rows"), static_size(cols, "a tile's number of columns")
