"""One window of a stream's step on its way to LDS: through registers, or on gfx950 directly.

No load is under a branch, or the compiler would have to wait for later loads than it needs.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from tinygrad import UOp, dtypes

from ...ir import uops
from ...ir.arithmetic import where
from ...ir.layout import Axis, Digit, Layout
from ...ir.scalar import Scalar, expression, known, scalar, uop
from ...ir.shared import SharedView
from ...ir.tensors import GlobalWindow
from ...ir.variables import variable, variable_like
from ...lowering import transfer
from ...lowering.emitter import Emitter
from . import instructions
from .reach import Column, Reach, kept
from .transposes import halves

_WORD, _DIRECT_BYTES = 4, 16
_HALF_OF_THE_BANKS = 32  # in 16-bit elements


class Loader(NamedTuple):
    """How each of a stream's windows loads, by its number. Those in neither collection are copied when taken."""

    in_registers: dict[int, ThroughRegisters]
    direct: set[int]
    needs_two_barriers: bool


class Place(NamedTuple):
    row: Scalar
    col: Scalar
    exists: Scalar  # the last step may leave some threads without a patch


class Patches:
    """A window cut into patches, which are dealt out to threads over some steps. A load takes one row of a patch.

    A patch has several rows if it is to be transposed, so that its columns make whole words.
    """

    def __init__(self, code: Emitter, source: GlobalWindow, transposes: bool):
        self._code, self._shape = code, source.shape
        share = math.prod(source.shape) // code.computing_threads
        self.cols = (
            source.run if transposes or source.casts or share > 1 else _WORD // min(source.stored.itemsize, _WORD)
        )
        loads = share // self.cols
        self.rows = math.gcd(source.shape[0], 4 if loads >= 4 else 2) if transposes else 1
        self.words = self.cols * source.stored.itemsize // _WORD  # of one load
        self._count = math.prod(source.shape) // (self.rows * self.cols)
        self.steps = -(-self._count // code.computing_threads)

    def at(self, step: Scalar) -> Place:
        """Where patches are transposed, neighbouring lanes go mostly down, so that their stores span the banks."""
        down, across = self._shape[0] // self.rows, self._shape[1] // self.cols
        abreast = math.gcd(across, 2) if self.rows > 1 else across
        stacked = math.gcd(down, _HALF_OF_THE_BANKS // self.rows) if self.rows > 1 else 1
        sizes, threads = (abreast, stacked, across // abreast), self._code.computing_threads
        thread = self._code.thread if math.prod(sizes).bit_count() == 1 else _wide_thread(self._code)
        digits = []
        for place, size in enumerate((*sizes, self._count)):
            weight = math.prod(sizes[:place])
            if threads % (weight * size) == 0:
                digits.append(thread // weight % size)
            elif threads % weight == 0:
                digits.append((step * (threads // weight) + thread // weight) % size)
            else:
                digits.append((step * threads + thread) // weight % size)
        row, col = digits[3] * stacked + digits[1], digits[2] * abreast + digits[0]
        return Place(row * self.rows, col * self.cols, step * threads + self._code.thread < self._count)


def suits_registers(target: SharedView, source: GlobalWindow) -> bool:
    """Whether it moves in whole words, both into the registers and out of them."""
    if not source.is_near:
        return False
    if is_transposed := source.is_by_columns:
        source = source.T
    if source.casts and not (source.stored in (*uops.HALVES, dtypes.float32) and source.run > 1):
        return False
    if is_transposed and (target.dtype not in uops.HALVES or source.shape[0] % 2 or source.run % 2):
        return False
    return source.run * min(source.stored.itemsize, target.dtype.itemsize) >= _WORD and target.run > 1


class ThroughRegisters:
    """It holds `steps` of the window's patches at a time, or all of them."""

    def __init__(self, code: Emitter, source: GlobalWindow, steps: int | None = None):
        self._code, self._transposes = code, source.is_by_columns
        self._casts = bool(source.casts)
        self.patches = patches = patches_of(code, source)
        self._steps = patches.steps if steps is None else math.gcd(steps, patches.steps)
        self.batches = patches.steps // self._steps
        loads = self._steps * patches.rows
        self._words = code.registers("ahead", loads * patches.words, dtypes.uint32)
        self._heights = code.registers("height", self._steps, dtypes.uint32)  # of each patch's Column
        self._top = scalar(0)
        rows, _ = (source.T if self._transposes else source).matrix
        if not known(rows.start >= rows.low):
            code.define(top := variable("top"), 0)
            self._top = top

    def load(self, source: GlobalWindow, wanted: Scalar, batch: Scalar) -> None:
        """In place of what lies outside the window it reads something else, which `store` replaces with zeros."""
        code = self._code
        reach = Reach(code, source.T if self._transposes else source, wanted)
        if known(self._top) is None:
            code.assign(self._top, reach.top)
        for step, place in self._places(batch):
            code.add(uops.store(uops.pointer(self._heights, uop(step)), [expression(reach.column(place.col).height)]))
            for i in range(self.patches.rows):
                pointer = reach.pointer(place.row + i, place.col, self._column(step).contains(place.row + i))
                words = uops.load(pointer, dtypes.uint32, self.patches.words)
                code.add(uops.together([uops.store(self._cell(step, i, j), [x]) for j, x in enumerate(words)]))

    def store(self, target: SharedView, source: GlobalWindow, batch: Scalar) -> None:
        for step, place in self._places(batch):
            rows = [self._words_of(step, place, i) for i in range(self.patches.rows)]
            rows = [self._converted(words, target, source) for words in rows]
            if not known(place.exists):  # or on the path that skips them, the compiler would wait for them later
                self._code.add(instructions.USE(rows[-1][0]))
            with self._code.only_if(place.exists):
                if self._transposes:
                    self._store_columns(target, place, rows)
                else:
                    self._store_run(target, place.row, place.col, rows[0])

    def _places(self, batch: Scalar) -> Iterator[tuple[Scalar, Place]]:
        for step in (self._code.in_turn if self._casts else self._code.at_once)(self._steps):  # a cast needs a tile
            yield step, self.patches.at(batch * self._steps + step)

    def _column(self, step: Scalar) -> Column:
        return Column(self._top, Scalar(uops.load(uops.pointer(self._heights, uop(step)), dtypes.uint32)[0]))

    def _words_of(self, step: Scalar, place: Place, row: int) -> list[UOp]:
        inside = expression(self._column(step).contains(place.row + row))
        loaded = (uops.load(self._cell(step, row, j), dtypes.uint32)[0] for j in range(self.patches.words))
        return [uops.select(inside, word, uops.unsigned(0)) for word in loaded]

    def _converted(self, words: list[UOp], target: SharedView, source: GlobalWindow) -> list[UOp]:
        if not source.casts:
            return words
        layout = Layout(Axis(), Axis.of(Digit(self.patches.cols)))
        tile = self._code.new_tile(layout, source.stored, self._code.record.warps)
        for j, word in enumerate(words):
            self._code.add(uops.store(tile.cell(0, j * (1 + tile.packed)), [uops.bitcast(word, tile.buffer.dtype)]))
        return list(transfer.converted(tile, source, target).words_as(target.stored, 0, 0, self.patches.cols))

    def _store_columns(self, target: SharedView, place: Place, rows: list[list[UOp]]) -> None:
        for col in range(self.patches.cols):
            pairs = zip(rows[::2], rows[1::2], strict=True)
            words = [halves(even[col // 2], odd[col // 2], half=col % 2) for even, odd in pairs]
            self._store_run(target, place.col + col, place.row, words)

    def _store_run(self, target: SharedView, row: Scalar, col: Scalar, words: list[UOp]) -> None:
        size, word_size = target.dtype.itemsize, words[0].dtype.itemsize
        at_once = math.gcd(len(words), target.run * size // word_size)
        for i in range(0, len(words), at_once):
            pointer = self._code.pointer(target, row, col + i * word_size // size)
            self._code.add(uops.store(pointer, words[i : i + at_once]))

    def _cell(self, step: Scalar, row: int, word: int) -> UOp:
        return uops.pointer(self._words, uop((step * self.patches.rows + row) * self.patches.words + word))


def patches_of(code: Emitter, source: GlobalWindow) -> Patches:
    return Patches(code, source.T if source.is_by_columns else source, source.is_by_columns)


def suits_direct_loads(target: SharedView, source: GlobalWindow) -> bool:
    is_whole = target.size == (target.arrangement.rows, target.arrangement.cols)
    is_plain = not source.casts and target.arrangement.row_bytes % _DIRECT_BYTES == 0
    return source.is_near and is_whole and is_plain and source.run * source.stored.itemsize == _DIRECT_BYTES


def load_directly(code: Emitter, target: SharedView, source: GlobalWindow) -> None:
    """A wave fills consecutive bytes, so the lanes that fall on a row's padding load zeros."""
    per_row, width = target.arrangement.row_bytes // _DIRECT_BYTES, source.run
    count, lanes = per_row * source.shape[0], code.target.lanes
    corner, reach = uops.pointer(source.memory, expression(source.offset(0, 0))), Reach(code, source, scalar(True))
    thread = _wide_thread(code)
    for step in code.in_turn(-(-count // code.computing_threads)):
        first = step * code.computing_threads + code.warp * lanes
        chunk = step * code.computing_threads + thread
        row, col = chunk // per_row, chunk % per_row * width
        inside = reach.column(col).contains(row)
        distance = code.let(kept(where(inside, source.distance(row, col), -_DIRECT_BYTES)), "distance")
        start = uops.pointer(target.memory, uop(target.offset(0, 0) + first * _DIRECT_BYTES))
        with code.only_if(step * code.computing_threads + code.thread < count):
            code.add(instructions.LOAD_TO_LDS(start, corner, uop(distance)))


def _wide_thread(code: Emitter) -> Scalar:
    """Knowing how small it is, the compiler would divide it in 16 bits, which tinygrad's emulator gets wrong."""
    thread = variable_like("thread", code.thread)
    with code.at_start():
        code.define(thread, kept(code.thread) & 0xFFFFF)
    return thread
