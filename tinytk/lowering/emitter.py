"""The state of one lowering, and the few primitives that each family of targets supplies."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from tinygrad import UOp, dtypes
from tinygrad.dtype import DType

from ..ir import floats, uops
from ..ir.arithmetic import where
from ..ir.layout import Format, Layout
from ..ir.program import Program, Step
from ..ir.record import Record
from ..ir.scalar import Int, Scalar, assume, expression, scalar, uop
from ..ir.shared import SharedView
from ..ir.statements import Atomic, Statement
from ..ir.tensors import GlobalWindow, Parameter
from ..ir.tiles import Registers, SharedBuffer, SharedWindow, Window
from ..ir.variables import ANY_WARP, MOST_THREADS, register_of, warp_index
from .builder import Builder

Rule: TypeAlias = Callable[[Any, Any], None]  # takes an Emitter and a statement, and adds the statement's steps
Rules: TypeAlias = Mapping[type[Statement], Rule]
Memory: TypeAlias = GlobalWindow | SharedView

ANY_THREAD = Scalar(UOp.special(MOST_THREADS, "lidx0", dtypes.int32), 0, MOST_THREADS - 1)  # loading warps included


class Emitter(Builder):
    def __init__(self, record: Record, rules: Rules):
        super().__init__()
        self.record, self.target, self._rules = record, record.target, rules
        self.computing_threads = record.warps * self.target.lanes
        self.threads = self.computing_threads  # of the block
        self.thread = assume(ANY_THREAD, 0, self.computing_threads - 1)
        self.lane = ANY_THREAD % self.target.lanes
        self.warp, self.any_warp = warp_index(record.warps), ANY_WARP
        self.read_by_host: set[UOp] = set()  # numbers that the launch needs, even if no step does
        self.tiles: dict[Registers, Held] = {}

    def lower(self, statements: Sequence[Statement]) -> None:
        for statement in statements:
            self.where = statement.where
            self._rules[type(statement)](self, statement)

    def program(self) -> Program:
        record = self.record
        self.lower(record.body)
        self.finish()
        steps = self.prologue + self.steps
        used = _named_in(steps, {}) | self.read_by_host
        shared_dtypes = [owner.dtype for owner in record.allocations if isinstance(owner, SharedBuffer | Parameter)]
        return Program(
            record.name,
            params=tuple(each.memory for each in record.parameters),
            numbers=tuple(number for number in record.numbers if number in used),
            written=frozenset(each.memory for each in record.parameters if each.written),
            steps=self._warp_index_steps() + steps if register_of(ANY_WARP) in used else steps,
            shared={allocation.memory: offset for allocation, offset in record.offsets.items()},
            shared_bytes=record.shared_bytes,
            grid=record.grid,
            threads=self.threads,
            computing_threads=self.computing_threads,
            occupancy=record.occupancy,
            shared_itemsize=min((dtype.itemsize for dtype in shared_dtypes), default=4),
            is_early=record.is_early,
        )

    def memory(self, window: Window) -> Memory:
        return self.record.view(window) if isinstance(window, SharedWindow) else window

    def new_tile(self, layout: Layout, dtype: DType, warps: int) -> Held:
        """For a rule's own use. The record's tiles are in `tiles`."""
        packed = dtype in uops.HALVES and layout.cols.held % 2 == 0 and self.target.is_gpu
        return Held(self, Format(layout, packed), dtype, warps)

    def shuffle(self, value: UOp, lane_bits: int) -> UOp:
        """`value` from the lane whose index differs in `lane_bits`."""
        if value.dtype.itemsize == 4:
            return self.shuffle_word(value, lane_bits)
        whole = Scalar(value).cast(dtypes.uint64)
        words = [whole, whole >> 32] if value.dtype.itemsize == 8 else [whole]
        moved = [Scalar(self.shuffle_word(uop(word, dtypes.uint32), lane_bits)).cast(dtypes.uint64) for word in words]
        return uop(moved[0] | moved[-1] << 32, value.dtype)

    def _warp_index_steps(self) -> list[Step]:
        first = Builder()
        first.where = self.where
        first.define(ANY_WARP, Scalar(self.uniform(uop(ANY_THREAD // self.target.lanes))))
        return first.steps

    # ---- what a family supplies ----

    def shuffle_word(self, value: UOp, lane_bits: int) -> UOp:
        """`shuffle`, for 32 bits."""
        raise NotImplementedError

    def barrier(self, warps: int) -> None:
        """Among each group of so many computing warps."""
        raise NotImplementedError

    def atomic_add(self, target: UOp, values: Sequence[UOp]) -> None:
        """Of consecutive floats."""
        raise NotImplementedError

    def integer_atomic(self, kind: Atomic, target: UOp, value: UOp) -> None:
        raise NotImplementedError

    # ---- what a family may do better ----

    def uniform(self, value: UOp) -> UOp:
        """Tells the compiler that all lanes of a warp agree on `value`."""
        return value

    def pack(self, low: Scalar, high: Scalar, dtype: DType) -> UOp:
        """Two floats, rounded to the nearest even 16-bit float, in one uint32."""
        return floats.rounded_bits(expression(low), dtype) | floats.rounded_bits(
            expression(high), dtype
        ) << uops.unsigned(16)

    def pointer(self, memory: Memory, row: Int, col: Int) -> UOp:
        return uops.pointer(memory.memory, expression(memory.offset(row, col)))

    def load_fragments(self, tile: Held, source: Memory) -> bool:
        """Loads with a special instruction, if there is one for this layout, and says whether it did."""
        return False

    def store_fragments(self, target: Memory, tile: Held) -> bool:
        return False

    def finish(self) -> None:
        """Called when every statement has been lowered."""


def _named_in(steps: list[Step], known: dict[UOp, frozenset[UOp]]) -> set[UOp]:
    found: set[UOp] = set()
    for step in steps:
        found.update(*(uops.named_in(source, known) for source in step.uop.src), _named_in(step.body, known))
    return found


class Held:
    """One thread's share of a register tile: a small matrix, whose rows and columns are counted by `r` and `c`."""

    def __init__(self, code: Emitter, form: Format, dtype: DType, warps: int):
        self._code, self.format, self.dtype, self.warps = code, form, dtype, warps
        self.layout, self.packed = form.layout, form.packed
        self.threads = warps * code.target.lanes
        self.thread = code.thread % self.threads
        self.buffer = code.registers("tile", form.words, dtypes.uint32 if form.packed else floats.held_as(dtype))

    def each(self, step: int = 1) -> Iterator[tuple[Scalar, Scalar]]:
        for r in self._code.at_once(self.layout.rows.held):
            for c in self._code.at_once(self.layout.cols.held // step):
                yield r, c * step

    def each_word(self) -> Iterator[tuple[Scalar, Scalar]]:
        return self.each(2 if self.packed else 1)

    def position(self, r: Int, c: Int) -> tuple[Scalar, Scalar]:
        """In the whole tile."""
        return self.layout.rows.position(self.thread, r), self.layout.cols.position(self.thread, c)

    def cell(self, r: Int, c: Int) -> UOp:
        return uops.pointer(self.buffer, uop(r * self.format.row_words + (c // 2 if self.packed else c)))

    def word(self, r: Int, c: Int) -> UOp:
        return uops.load(self.cell(r, c), self.buffer.dtype)[0]

    def get(self, r: Int, c: Int) -> Scalar:
        word = self.word(r, c)
        return _unpacked(word, scalar(c) % 2, self.dtype) if self.packed else Scalar(word)

    def storing(self, r: Int, c: Int, value: Scalar | float) -> UOp:
        """The step that sets an element of a tile that is not packed."""
        return uops.store(self.cell(r, c), [uop(value, self.buffer.dtype)])

    def fill(self, element: Callable[[Scalar, Scalar], Scalar], *, exact: bool = False) -> Held:
        """`exact` says that the elements need no rounding to this tile's dtype."""
        code = self._code
        for r, c in self.each_word():
            value = element(r, c)
            if self.packed:
                value = Scalar(code.pack(value, element(r, c + 1), self.dtype))
            elif self.dtype in uops.HALVES and not exact:
                value = Scalar(floats.widened(code.pack(value, scalar(0.0), self.dtype), self.dtype))
            elif self.dtype in uops.FP8 and not exact:
                value = value.cast(self.dtype)
            code.add(self.storing(r, c, value))
        return self

    def fill_words(self, word: Callable[[Scalar, Scalar], UOp]) -> Held:
        """With registers as they are, so that a packed pair is not unpacked and rounded again."""
        for r, c in self.each_word():
            self._code.add(uops.store(self.cell(r, c), [word(r, c)]))
        return self

    def fill_from(self, source: Held, top: int, left: int) -> Held:
        """With the thread's elements of `source` from (top, left) on."""
        if not (self.packed and source.packed and self.dtype == source.dtype and left % 2 == 0):
            return self.fill(lambda r, c: source.get(top + r, left + c))
        return self.fill_words(lambda r, c: source.word(top + r, left + c))

    def cast(self, dtype: DType) -> Held:
        return self._code.new_tile(self.layout, dtype, self.warps).fill(self.get)

    def words_as(self, dtype: DType, r: Int, c: Int, width: int) -> Sequence[UOp]:
        """`width` elements of a row, as memory of `dtype` holds them."""
        pack = self._code.pack
        if dtype not in uops.HALVES:
            return [floats.to_stored(expression(self.get(r, c + i)), dtype) for i in range(width)]
        if width == 1:
            return [uops.cast(pack(self.get(r, c), scalar(0.0), dtype), dtypes.uint16)]
        if self.packed and self.dtype == dtype:
            return [self.word(r, c + i) for i in range(0, width, 2)]
        return [pack(self.get(r, c + i), self.get(r, c + i + 1), dtype) for i in range(0, width, 2)]


def _unpacked(word: UOp, half: Scalar, dtype: DType) -> Scalar:
    """The low or the high float of a uint32."""
    if dtype == dtypes.bfloat16:
        high = uops.bitcast(word & uops.unsigned(0xFFFF0000), dtypes.float32)
        return where(half == 0, Scalar(floats.widened(word, dtype)), Scalar(high))
    return Scalar(floats.widened(word >> uop(half * 16, dtypes.uint32), dtype))
