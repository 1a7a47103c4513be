"""Loads, stores and copies, as wide as the memory's alignment and the tile's layout allow."""
from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from tinygrad import dtypes
from tinygrad.dtype import DType
from tinygrad.uop.ops import UOp

from .. import ir
from ..errors import KernelError
from ..trace import backend, emit
from .flow import at_once, loop, only_if
from .layout import Axis, Digit, Layout
from .memory import MemoryTile
from .registers import RegisterTile, check_dtype, in_registers, map_to_registers
from .scalar import Int, Scalar, known, scalar, uop
from .tile import Formula, broadcast_shape

if TYPE_CHECKING:
    from .scope import Scope

_LOADS_IN_FLIGHT = 4


def read_element(source: UOp, dtype: DType) -> UOp:
    """One element, as a register holds it when it is not packed."""
    if dtype in ir.HALVES:
        return backend().unpack(ir.cast(ir.load(source, dtypes.uint16)[0], dtypes.uint32), scalar(0), dtype)._uop
    return ir.cast(ir.load(source, dtypes.uint8 if dtype == dtypes.bool else dtype)[0], dtype)


def _access_width(memory: MemoryTile, layout: Layout) -> int:
    return math.gcd(layout.cols.run, memory._run) if backend().target.is_gpu else 1


def _read_run(tile: RegisterTile, r: Int, c: Int, width: int, memory: MemoryTile, row: Int, col: Int) -> None:
    source, inside = memory._pointer(row, col), memory._contains(row, col)
    cells = [tile._cell(r, c + i) for i in range(0, width, 2 if tile._packed else 1)]
    held = tile._buffer.dtype
    if not known(inside):
        emit(ir.together([ir.store(cell, [uop(0, held)]) for cell in cells]))
    words = [read_element(source, tile.dtype)] if width == 1 else ir.load(source, dtypes.uint8 if held == dtypes.bool else held, len(cells))
    with only_if(inside):
        emit(ir.together([ir.store(cell, [ir.cast(word, held)]) for cell, word in zip(cells, words, strict=True)]))


def _read_pairs(tile: RegisterTile, memory: MemoryTile) -> None:
    """For 16-bit elements that share a register but are not neighbours in memory."""
    for r, c in tile._each(2):
        emit(ir.store(tile._cell(r, c), [uop(0, dtypes.uint32)]))
        for half in (0, 1):
            row, col = tile._position(r, c + half)
            with only_if(memory._contains(row, col)):
                bits = ir.cast(ir.load(memory._pointer(row, col), dtypes.uint16)[0], dtypes.uint32)
                emit(ir.store(tile._cell(r, c), [tile._word(r, c) | bits << uop(16 * half, dtypes.uint32)]))


def words_of(tile: RegisterTile, r: Int, c: Int, width: int, dtype: DType) -> Sequence[UOp]:
    """`width` elements of a thread's row, as memory of `dtype` holds them."""
    if dtype not in ir.HALVES:
        values = [uop(tile._get(r, c + i), dtype) for i in range(width)]
        return [ir.cast(value, dtypes.uint8) for value in values] if dtype == dtypes.bool else values
    if width == 1:
        return [ir.cast(backend().pack(tile._get(r, c), scalar(0.0), dtype), dtypes.uint16)]
    if tile._packed and tile.dtype == dtype:
        return [tile._word(r, c + i) for i in range(0, width, 2)]
    return [backend().pack(tile._get(r, c + i), tile._get(r, c + i + 1), dtype) for i in range(0, width, 2)]


def load(source: MemoryTile, scope: Scope, layout: Layout) -> RegisterTile:
    if (tile := backend().load_fragments(source, scope, layout)) is not None:
        return tile
    width = _access_width(source, layout)
    tile = RegisterTile(scope, layout, source._stored)
    if tile._packed and width == 1:
        _read_pairs(tile, source)
    else:
        for r, c in tile._each(width):
            _read_run(tile, r, c, width, source, *tile._position(r, c))
    return tile if source.dtype == tile.dtype else tile.cast(source.dtype)


def store(target: MemoryTile, tile: RegisterTile, add: bool = False) -> None:
    back, scope, dtype = backend(), tile._scope, check_dtype(target._stored)
    if back.store_fragments(target, tile):
        return
    width = _access_width(target, tile._layout)
    with only_if(tile._layout.is_first_copy(scope._thread, scope._threads)):
        for r, c in tile._each(width):
            row, col = tile._position(r, c)
            with only_if(target._contains(row, col)):
                (back.atomic_add if add else _write)(target._pointer(row, col), words_of(tile, r, c, width, dtype))


def _write(target: UOp, words: Sequence[UOp]) -> None:
    emit(ir.store(target, words))


def to_store(value: Any, target: MemoryTile, scope: Scope | None = None) -> RegisterTile:
    """`value` in registers, at the target's shape."""
    shape = target._shape2d
    if broadcast_shape(value, target) != shape:
        raise KernelError(f"a {value.shape} tile does not fit in {target!r}")
    if isinstance(value, RegisterTile):
        if value.shape == shape:
            return in_registers(value)
        scope = value._scope
    return map_to_registers(lambda x, _: x, [value, Formula(shape, lambda row, _: row)], scope)


class Runs:
    """A tile's runs of `width` elements, dealt out to threads over `steps` steps."""

    def __init__(self, shape: tuple[int, int], width: int, thread: Scalar, threads: int):
        self._rows, self._per_row, self._width, self._thread, self._threads = shape[0], shape[1] // width, width, thread, threads
        self.steps = -(-self._rows * self._per_row // threads)

    @contextlib.contextmanager
    def at(self, step: Scalar) -> Iterator[tuple[Scalar, Scalar]]:
        """The row and column of this thread's run. The body is skipped if it has none."""
        thread, threads, per_row = self._thread, self._threads, self._per_row
        if threads % per_row == 0:  # the column is then the same in every step
            row, col = step * (threads // per_row) + thread // per_row, thread % per_row
        else:
            row, col = (step * threads + thread) // per_row, (step * threads + thread) % per_row
        with only_if(row < self._rows):
            yield row, col * self._width


def copy(target: MemoryTile, source: MemoryTile, thread: Scalar, threads: int) -> None:
    """From memory to memory, through a few registers at a time."""
    if target.T._run > target._run:
        target, source = target.T, source.T
    back, (rows, cols) = backend(), target._shape2d

    def held(count: int, width: int) -> RegisterTile:
        return RegisterTile(back.block, Layout(Axis.of(Digit(count)), Axis.of(Digit(width))), source._stored)

    def converted(tile: RegisterTile) -> RegisterTile:
        return tile if source.dtype in (source._stored, target._stored) else tile.cast(source.dtype)

    if not back.target.is_gpu:
        for row, col in ((row, col) for row in loop(rows) for col in loop(cols)):
            _read_run(element := held(1, 1), 0, 0, 1, source, row, col)
            _write(target._pointer(row, col), words_of(converted(element), 0, 0, 1, target._stored))
        return
    width = source._run
    runs, write_width = Runs((rows, cols), width, thread, threads), math.gcd(width, target._run)
    in_flight = math.gcd(runs.steps, _LOADS_IN_FLIGHT)
    for batch in loop(runs.steps // in_flight):
        tile = held(in_flight, width)
        for i in at_once(in_flight):
            with runs.at(batch * in_flight + i) as (row, col):
                _read_run(tile, i, 0, width, source, row, col)
        tile = converted(tile)
        for i, c in tile._each(write_width):
            with runs.at(batch * in_flight + i) as (row, col):
                _write(target._pointer(row, col + c), words_of(tile, i, c, write_width, target._stored))
