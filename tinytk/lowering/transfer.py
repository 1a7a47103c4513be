"""Loads, stores and copies, as wide as the memory's alignment and the tile's layout allow."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence

from tinygrad import UOp, dtypes

from ..ir import floats, uops
from ..ir.layout import Axis, Digit, Layout
from ..ir.scalar import Int, Scalar, known, uop
from ..ir.shared import SharedView
from ..ir.statements import Atomic
from ..ir.tensors import GlobalWindow
from ..ir.tiles import Shape
from .emitter import Emitter, Held, Memory

_LOADS_IN_FLIGHT = 4


def load(code: Emitter, tile: Held, source: Memory) -> Held:
    if code.load_fragments(tile, source):
        return tile
    width = _access_width(code, source, tile.layout)
    if tile.packed and width == 1:
        _read_pairs(code, tile, source)
    else:
        for r, c in tile.each(width):
            _read_run(code, tile, (r, c), width, source, tile.position(r, c))
    return tile


def store(code: Emitter, target: Memory, tile: Held, atomic: Atomic | None = None) -> None:
    if code.store_fragments(target, tile):
        return
    width = _access_width(code, target, tile.layout)
    with code.only_if(tile.layout.is_first_copy(tile.thread, tile.threads)):
        for r, c in tile.each(width):
            row, col = tile.position(r, c)
            with code.only_if(target.contains(row, col)):
                pointer, words = code.pointer(target, row, col), tile.words_as(target.stored, r, c, width)
                if atomic:
                    _combine(code, atomic, pointer, words)
                else:
                    code.add(uops.store(pointer, words))


def copy(code: Emitter, target: SharedView, source: GlobalWindow, thread: Scalar, threads: int) -> None:
    """Through a few registers at a time."""
    if target.T.run > target.run:
        target, source = target.T, source.T
    if not code.target.is_gpu:
        _copy_elements(code, target, source)
        return
    width, is_raw = source.run, target.stored in uops.FP8 and target.stored == source.stored and not source.casts
    read_as, written_as = (dtypes.uint8, dtypes.uint8) if is_raw else (source.stored, target.stored)
    write_width = math.gcd(width, target.run)
    runs = Runs(code, target.shape, width, thread, threads)
    in_flight = math.gcd(runs.steps, _LOADS_IN_FLIGHT)
    for batch in code.loop(runs.steps // in_flight):
        tile = code.new_tile(_own_matrix(in_flight, width), read_as, code.record.warps)
        for i in code.at_once(in_flight):
            with runs.at(batch * in_flight + i) as position:
                _read_run(code, tile, (i, 0), width, source, position)
        tile = converted(tile, source, target)
        for i, c in tile.each(write_width):
            with runs.at(batch * in_flight + i) as (row, col):
                words = tile.words_as(written_as, i, c, write_width)
                code.add(uops.store(code.pointer(target, row, col + c), words))


class Runs:
    """A tile's runs of `width` elements, dealt out to threads over `steps` steps."""

    def __init__(self, code: Emitter, shape: Shape, width: int, thread: Scalar, threads: int):
        self._code, self._width, self._thread, self._threads = code, width, thread, threads
        self._rows, self._per_row = shape[0], shape[1] // width
        if threads == code.target.lanes and self._per_row <= threads // 2:  # idle lanes cost less than divisions do
            self._threads -= threads % self._per_row
        self.steps = -(-self._rows * self._per_row // self._threads)

    @contextlib.contextmanager
    def at(self, step: Scalar) -> Iterator[tuple[Scalar, Scalar]]:
        """The row and column of this thread's run. The body is skipped if it has none."""
        thread, threads, per_row = self._thread, self._threads, self._per_row
        if threads % per_row == 0:  # the column is then the same in every step
            row, col = step * (threads // per_row) + thread // per_row, thread % per_row
        else:
            row, col = (step * threads + thread) // per_row, (step * threads + thread) % per_row
        with self._code.only_if((row < self._rows) & (thread < threads)):
            yield row, col * self._width


def _combine(code: Emitter, kind: Atomic, target: UOp, values: Sequence[UOp]) -> None:
    if kind == "add" and values[0].dtype == dtypes.float32:
        code.atomic_add(target, values)
        return
    for i, value in enumerate(values):
        pointer = uops.advanced(target, i * value.dtype.itemsize)
        if value.dtype != dtypes.float32:
            code.integer_atomic(kind, pointer, value)
            continue
        # Positive floats are ordered as their bits are, and negative ones the other way. NaN is neither.
        x, bits = Scalar(value), Scalar(value).bitcast(dtypes.int32)
        with code.only_if((x >= 0) & (bits >= 0)):
            code.integer_atomic(kind, pointer, uop(bits))
        with code.only_if((x <= 0) & (bits < 0)):
            code.integer_atomic("min" if kind == "max" else "max", pointer, uop(bits, dtypes.uint32))


def _access_width(code: Emitter, memory: Memory, layout: Layout) -> int:
    return math.gcd(layout.cols.run, memory.run) if code.target.is_gpu else 1


def _read_run(
    code: Emitter, tile: Held, at: tuple[Int, Int], width: int, source: Memory, position: tuple[Int, Int]
) -> None:
    (r, c), held = at, tile.buffer.dtype
    pointer, inside = code.pointer(source, *position), source.contains(*position)
    cells = [tile.cell(r, c + i) for i in range(0, width, 2 if tile.packed else 1)]
    if not known(inside):
        code.add(uops.together([uops.store(cell, [uop(0, held)]) for cell in cells]))
    words = uops.load(pointer, held if tile.packed else floats.stored_as(tile.dtype), len(cells))
    if not tile.packed:
        words = [floats.from_stored(word, tile.dtype) for word in words]
    with code.only_if(inside):
        code.add(uops.together([uops.store(cell, [word]) for cell, word in zip(cells, words, strict=True)]))


def _read_pairs(code: Emitter, tile: Held, source: Memory) -> None:
    """For 16-bit elements that share a register but are not neighbours in memory."""
    for r, c in tile.each(2):
        code.add(tile.storing(r, c, 0))
        for half in (0, 1):
            row, col = tile.position(r, c + half)
            with code.only_if(source.contains(row, col)):
                bits = uops.cast(uops.load(code.pointer(source, row, col), dtypes.uint16)[0], dtypes.uint32)
                code.add(uops.store(tile.cell(r, c), [tile.word(r, c) | bits << uops.unsigned(16 * half)]))


def _copy_elements(code: Emitter, target: SharedView, source: GlobalWindow) -> None:
    for row in code.loop(target.shape[0]):
        for col in code.loop(target.shape[1]):
            element = code.new_tile(_own_matrix(1, 1), source.stored, code.record.warps)
            _read_run(code, element, (0, 0), 1, source, (row, col))
            words = converted(element, source, target).words_as(target.stored, 0, 0, 1)
            code.add(uops.store(code.pointer(target, row, col), words))


def _own_matrix(rows: int, cols: int) -> Layout:
    return Layout(Axis.of(Digit(rows)), Axis.of(Digit(cols)))


def converted(tile: Held, source: GlobalWindow, target: SharedView) -> Held:
    """The store itself makes a last cast to the target's dtype."""
    for dtype in source.casts[:-1] if source.dtype == target.stored else source.casts:
        tile = tile.cast(dtype)
    return tile
