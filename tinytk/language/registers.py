"""Tiles in registers."""
from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from tinygrad import dtypes
from tinygrad.dtype import DType
from tinygrad.uop.ops import UOp

from .. import ir
from ..errors import KernelError
from ..trace import backend, emit
from .flow import at_once, only_if
from .inspection import picture
from .layout import Layout
from .scalar import Int, Scalar, is_float, scalar, uop
from .tile import Reader, Shape, Tile, broadcast_shape, broadcasting

if TYPE_CHECKING:
    from .scope import Scope

TILE_DTYPES = (dtypes.float32, *ir.HALVES, dtypes.int32, dtypes.bool)


def check_dtype(dtype: Any) -> DType:
    if dtype not in TILE_DTYPES:
        raise KernelError(f"a tile is float32, float16, bfloat16, int32 or bool, not {dtype}")
    return dtype


class RegisterTile(Tile):
    """A tile spread over the registers of a scope's threads. Arithmetic on floats is float32, whatever the tile's dtype."""

    def __init__(self, scope: Scope, layout: Layout, dtype: DType, *, packed: bool = True):
        self._scope, self._layout, self._dtype = scope, layout, check_dtype(dtype)
        target = backend().target
        # Two 16-bit floats share a register where they can; otherwise each is held as the float32 of the same value.
        self._packed = packed and dtype in ir.HALVES and layout.cols.held % 2 == 0 and target.is_gpu
        self._row_words = layout.cols.held // (2 if self._packed else 1)
        self._words = layout.rows.held * self._row_words
        if self._words > target.registers:
            raise KernelError(f"a {layout.shape} tile needs {self._words} registers of each of {scope._threads} threads, "
                              f"and {target.name} has {target.registers}. Use a smaller tile or more warps. Sizes that are "
                              "multiples of 16 or powers of two divide best, and a Span may overhang its tensor")
        held = dtypes.uint32 if self._packed else dtypes.float32 if dtype in ir.HALVES else dtype
        self._buffer = backend().trace.registers("tile", self._words, held)

    @property
    def shape(self) -> Shape:
        return self._layout.shape

    @property
    def dtype(self) -> DType:
        return self._dtype

    @property
    def T(self) -> RegisterTile:
        """A transposed copy. No element changes thread until an operation needs it elsewhere."""
        result = RegisterTile(self._scope, self._layout.T, self.dtype, packed=False)
        read = self._reader(self._scope, self._layout)
        return result._fill(lambda r, c: read(c, r), exact=True)

    def cast(self, dtype: DType) -> RegisterTile:
        """A copy, rounded to `dtype`."""
        return RegisterTile(self._scope, self._layout, dtype).assign(self)

    def like(self, value: Any) -> RegisterTile:
        """A new float32 tile of this shape and layout, holding a number or a tile. The two then combine without moving."""
        return RegisterTile(self._scope, self._layout, dtypes.float32).assign(value)

    def assign(self, value: Any) -> RegisterTile:
        """Overwrites this tile with a number or a tile. This and the in-place operators carry values through loops and branches."""
        if isinstance(value, RegisterTile) and value._matches(self) and (value.dtype, value._packed) == (self.dtype, self._packed):
            backend().finish_products(value._buffer)
            backend().finish_products(self._buffer, overwrite=True)
            for r, c in self._each(2 if self._packed else 1):
                emit(ir.store(self._cell(r, c), [value._word(r, c)]))
            return self
        return self._update(lambda x: x, value)

    def __iadd__(self, other: Any) -> RegisterTile: return self._update(operator.add, self, other)
    def __isub__(self, other: Any) -> RegisterTile: return self._update(operator.sub, self, other)
    def __imul__(self, other: Any) -> RegisterTile: return self._update(operator.mul, self, other)
    def __itruediv__(self, other: Any) -> RegisterTile: return self._update(operator.truediv, self, other)
    def __iand__(self, other: Any) -> RegisterTile: return self._update(operator.and_, self, other)
    def __ior__(self, other: Any) -> RegisterTile: return self._update(operator.or_, self, other)

    def rescale(self, factors: Tile) -> RegisterTile:
        """`self *= factors`, for a column of factors that are usually 1. A thread whose own are all 1 skips the work."""
        own = RegisterTile(self._scope, self._layout.narrowed_to((self.shape[0], 1)), dtypes.float32).assign(factors)
        backend().finish_products(self._buffer, overwrite=True)
        with only_if(functools.reduce(operator.or_, (own._get(r, 0) != 1 for r in range(own._layout.rows.held)))):
            return self.__imul__(own)

    def shift(self, offsets: Tile) -> RegisterTile:
        """`self -= offsets`, for a column of offsets that are usually 0. A thread whose own are all 0 skips the work."""
        own = RegisterTile(self._scope, self._layout.narrowed_to((self.shape[0], 1)), dtypes.float32).assign(offsets)
        backend().finish_products(self._buffer, overwrite=True)
        with only_if(functools.reduce(operator.or_, (own._get(r, 0) != 0 for r in range(own._layout.rows.held)))):
            return self.__isub__(own)

    def cumsum(self, axis: int, *, reverse: bool = False) -> RegisterTile:
        """Each element plus all before it along `axis`; with `reverse`, all after it."""
        from .scans import scan
        return scan(lambda a, b: (a[0] + b[0],), [self], [0], axis, reverse=reverse)[0][0]

    def picture(self) -> str:
        """Which thread holds each element, as a grid of text. Print it while the kernel is traced."""
        return picture(self._layout, self._scope._threads, backend().target.lanes)

    def __repr__(self) -> str:
        return f"RegisterTile({self.shape}, {self.dtype})"

    def _matches(self, other: RegisterTile) -> bool:
        return self._scope is other._scope and self._layout == other._layout

    def _each(self, step: int = 1) -> Iterator[tuple[Scalar, Scalar]]:
        """Visits the thread's own rows and columns."""
        for r in at_once(self._layout.rows.held):
            for c in at_once(self._layout.cols.held // step):
                yield r, c * step

    def _position(self, r: Int, c: Int) -> tuple[Scalar, Scalar]:
        return self._layout.rows.position(self._scope._thread, r), self._layout.cols.position(self._scope._thread, c)

    def _cell(self, r: Int, c: Int) -> UOp:
        return ir.pointer(self._buffer, uop(r * self._row_words + (c // 2 if self._packed else c)))

    def _word(self, r: Int, c: Int) -> UOp:
        return ir.load(self._cell(r, c), self._buffer.dtype)[0]

    def _get(self, r: Int, c: Int) -> Scalar:
        return backend().unpack(self._word(r, c), scalar(c) % 2, self.dtype) if self._packed else Scalar(self._word(r, c))

    def _fill(self, element: Reader, *, exact: bool = False) -> RegisterTile:
        """`exact` says that the elements need no rounding to this tile's dtype."""
        back = backend()
        back.finish_products(self._buffer, overwrite=True)
        for r, c in self._each(2 if self._packed else 1):
            value = element(r, c)
            if self._packed:
                word = back.pack(value, element(r, c + 1), self.dtype)
            elif self.dtype in ir.HALVES and not exact:
                word = back.unpack(back.pack(value, scalar(0.0), self.dtype), scalar(0), self.dtype)._uop
            else:
                word = uop(value, self._buffer.dtype)
            emit(ir.store(self._cell(r, c), [word]))
        return self

    def _update(self, function: Callable[..., Any], *operands: Any) -> RegisterTile:
        if (shape := broadcast_shape(self, *operands)) != self.shape:
            raise KernelError(f"a {shape} result does not fit in a {self.shape} tile")
        return self._fill(_combined(function, operands, self._scope, self._layout))

    def _reader(self, scope: Scope, layout: Layout) -> Reader:
        return self._moved_to(scope, layout)._get

    def _moved_to(self, scope: Scope, layout: Layout) -> RegisterTile:
        from .transfer import load
        scope._check_owns(self)
        backend().finish_products(self._buffer)
        if layout == self._layout:
            return self
        if self.dtype == dtypes.bool:
            return self.cast(dtypes.int32)._moved_to(scope, layout).cast(dtypes.bool)
        return load(scope.share(self), scope, layout)


def _combined(function: Callable[..., Any], operands: Sequence[Any], scope: Scope, layout: Layout) -> Reader:
    readers = [broadcasting(x, lambda tile: tile._reader(scope, layout.narrowed_to(tile._shape2d))) for x in operands]
    return lambda r, c: scalar(function(*(read(r, c) for read in readers)))


def map_to_registers(function: Callable[..., Any], operands: Sequence[Any], scope: Scope | None = None) -> RegisterTile:
    """The first register tile of the result's shape gives the layout; the other operands come to it."""
    shape, held = broadcast_shape(*operands), [x for x in operands if isinstance(x, RegisterTile)]
    scope = scope or (held[0]._scope if held else backend().block)
    layout = next((x._layout for x in held if x.shape == shape), None) or scope._layout(shape)
    element = _combined(function, operands, scope, layout)
    sample = element(scalar(0), scalar(0))
    dtype = dtypes.float32 if is_float(sample) else dtypes.bool if sample.dtype == dtypes.bool else dtypes.int32
    return RegisterTile(scope, layout, dtype)._fill(element)


def in_registers(value: Any, scope: Scope | None = None) -> RegisterTile:
    if isinstance(value, RegisterTile):
        backend().finish_products(value._buffer)
        return value
    return map_to_registers(lambda x: x, [value], scope)
