"""AMD's emitters: CDNA's MFMA on 64 lanes, and RDNA's WMMA on 32.

Both give each lane a column of the result but take a row of the left operand. Computing the transposed product,
b.T @ a.T, makes those agree, so that one product's result feeds the next without moving.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar, NamedTuple

from tinygrad import UOp, dtypes
from tinygrad.dtype import DType
from tinygrad.uop.ops import Ops

from ...ir import floats, uops
from ...ir.layout import FRAGMENT, Axis, Digit, Layout
from ...ir.record import Record
from ...ir.scalar import Int, Scalar, expression, scalar, uop
from ...ir.shared import SharedView
from ...ir.statements import Atomic, Sync
from ...ir.tiles import Queue
from ...ir.uops import FP8, Instruction
from ...lowering.emitter import Held, Memory, Rules
from ...lowering.fragments import Fragment, FragmentEmitter, Kinds
from . import instructions, transposes
from .loads import Loader


class _Builtin(NamedTuple):
    call: str
    operand: str  # its type


class AMDEmitter(FragmentEmitter):
    model: ClassVar[str]  # of the matrix instruction, in the simulator
    # By the operands' dtype and the registers that each takes. e4m3 stands for both formats of fp8.
    builtins: ClassVar[dict[tuple[DType, int], _Builtin]]
    # Without it the compiler sinks the product past barriers, keeping all its operands in registers.
    pin: ClassVar[str] = 'asm volatile("" : "+v"(c));'
    working_registers: ClassVar[int] = 80  # for operands and addresses, beside the tiles
    loads_directly: ClassVar[bool] = False  # into LDS, 16 bytes a lane

    def __init__(self, record: Record, rules: Rules):
        super().__init__(record, rules)
        self.loaders: dict[Queue, Loader] = {}

    def uniform(self, value: UOp) -> UOp:
        return instructions.FIRST_LANE(value, dtype=value.dtype)

    def shuffle_word(self, value: UOp, lane_bits: int) -> UOp:
        word = uops.bitcast(value, dtypes.int32)
        if lane_bits < 4:
            moved = instructions.within_quad(lane_bits)(word, dtype=dtypes.int32)
        elif lane_bits == FRAGMENT and self.target.lanes == 2 * FRAGMENT:
            moved = uops.cast(instructions.OTHER_ROW(word, dtype=dtypes.uint32), dtypes.int32)
        else:
            moved = instructions.PERMUTE(uop((self.lane ^ lane_bits) * 4), word, dtype=dtypes.int32)
        return uops.bitcast(moved, value.dtype)

    def barrier(self, warps: int) -> None:
        self.add(instructions.SYNC_WAVE() if warps == 1 else instructions.LDS_BARRIER())

    def sync(self, statement: Sync) -> None:
        if statement.orders_global and statement.warps > 1:
            self.add(UOp(Ops.BARRIER))
        else:
            self.barrier(statement.warps)

    def atomic_add(self, target: UOp, values: Sequence[UOp]) -> None:
        self.add(*(instructions.ATOMIC_ADD(uops.advanced(target, 4 * i), value) for i, value in enumerate(values)))

    def integer_atomic(self, kind: Atomic, target: UOp, value: UOp) -> None:
        self.add(instructions.integer_atomic(kind, value.dtype)(target, value))

    def pack(self, low: Scalar, high: Scalar, dtype: DType) -> UOp:
        if dtype != dtypes.bfloat16:
            return super().pack(low, high, dtype)
        first, second = (floats.with_bfloat16_on_top(uop(x, dtypes.float32)) for x in (low, high))
        return instructions.JOIN_HIGH_HALVES(first, second, dtype=dtypes.uint32)

    def pointer(self, memory: Memory, row: Int, col: Int) -> UOp:
        if not isinstance(memory, SharedView):
            return super().pointer(memory, row, col)
        common, constant = memory.split_offset(row, col)  # the constant becomes part of the instruction
        return uops.pointer(memory.memory, UOp(Ops.ADD, src=(uop(common), uop(constant))))

    def load_fragments(self, tile: Held, source: Memory) -> bool:
        return transposes.load_by_neighbours(self, tile, source)

    def load_interleaved(self, tile: Held, source: SharedView) -> bool:
        return transposes.load_interleaved(self, tile, source)

    def multiply(self, result: Fragment, a: Fragment, b: Fragment, kinds: Kinds) -> None:
        held, kind = b.tile.layout.cols.held // 2, dtypes.fp8e4m3 if kinds[0] in FP8 else kinds[0]
        words = max(size for dtype, size in self.builtins if dtype == kind and size <= held)
        instruction = self._matrix_instruction(self.builtins[kind, words], (kinds[1], kinds[0]), words, result.step)
        for first in range(0, held, words):
            operands = [fragment.word(0, 2 * (first + i)) for fragment in (b, a) for i in range(words)]
            if kind == dtypes.float32:  # so that it rounds as on every other GPU
                operands = [word & uops.unsigned(uops.TF32_BITS) for word in operands]
            self.add(instruction(result.cell(0, 0), *operands))

    def _matrix_instruction(self, builtin: _Builtin, kinds: Kinds, words: int, step: int) -> Instruction:
        sums = [f"$0[{i * step}]" for i in range(self.fragment.cols.held)]

        def operand(first: int) -> str:
            listed = ", ".join(f"${first + i}" for i in range(words))
            return f"__builtin_bit_cast({builtin.operand}, vec<u32, {words}>{{{listed}}})"

        element = "int" if kinds[0] == dtypes.int8 else "float"
        gather = f"vec<{element}, {len(sums)}> c = {{{', '.join(sums)}}};"
        formats = "_".join("fp8" if kind == dtypes.fp8e4m3 else "bf8" for kind in kinds)
        call = f"c = __builtin_amdgcn_{builtin.call.format(a=operand(1), b=operand(1 + words), formats=formats)};"
        scatter = " ".join(f"{each} = c[{i}];" for i, each in enumerate(sums))
        return Instruction(self.model, f"{{ {gather} {call} {self.pin} {scatter} }}", (kinds, step))


class CDNA3(AMDEmitter):
    fragment = right_fragment = Layout(Axis.of(Digit(FRAGMENT, 1)), Axis.of(Digit(4), Digit(4, FRAGMENT)))
    model = "mfma"
    builtins = {
        (dtypes.float16, 2): _Builtin("mfma_f32_16x16x16f16({a}, {b}, c, 0, 0, 0)", "vec<_Float16, 4>"),
        (dtypes.bfloat16, 2): _Builtin("mfma_f32_16x16x16bf16_1k({a}, {b}, c, 0, 0, 0)", "vec<short, 4>"),
        (dtypes.float32, 2): _Builtin("mfma_f32_16x16x8_xf32({a}, {b}, c, 0, 0, 0)", "vec<float, 2>"),
        (dtypes.fp8e4m3, 2): _Builtin("mfma_f32_16x16x32_{formats}({a}, {b}, c, 0, 0, 0)", "i64"),
        (dtypes.int8, 2): _Builtin("mfma_i32_16x16x32_i8({a}, {b}, c, 0, 0, 0)", "i64"),
    }
    pin = ""
    working_registers = 48


class CDNA4(CDNA3):
    """A sum may take its terms in any order, so the double-depth MFMA takes two fragments' registers as they are."""

    deepest = 2
    loads_directly = True
    builtins = CDNA3.builtins | {
        (dtypes.float16, 4): _Builtin("mfma_f32_16x16x32_f16({a}, {b}, c, 0, 0, 0)", "vec<_Float16, 8>"),
        (dtypes.bfloat16, 4): _Builtin("mfma_f32_16x16x32_bf16({a}, {b}, c, 0, 0, 0)", "vec<__bf16, 8>"),
    }

    def pack(self, low: Scalar, high: Scalar, dtype: DType) -> UOp:
        if dtype != dtypes.bfloat16:
            return super().pack(low, high, dtype)
        return instructions.PACK_BFLOAT16(uop(low, dtypes.float32), uop(high, dtypes.float32), dtype=dtypes.uint32)

    def load_fragments(self, tile: Held, source: Memory) -> bool:
        if not (tile.packed and tile.layout.cols.run == 4 and isinstance(source, SharedView) and source.run >= 4):
            return super().load_fragments(tile, source)
        for r, c in tile.each(4):
            self.add(instructions.READ_ALONE(tile.cell(r, c), self.pointer(source, *tile.position(r, c))))
        return True


class CDNA4WithTransposingReads(CDNA4):
    def load_fragments(self, tile: Held, source: Memory) -> bool:
        return transposes.load_by_instruction(self, tile, source) or super().load_fragments(tile, source)

    def load_interleaved(self, tile: Held, source: SharedView) -> bool:
        return False


class RDNA4(AMDEmitter):
    fragment = right_fragment = Layout(Axis.of(Digit(FRAGMENT, 1)), Axis.of(Digit(8), Digit(2, FRAGMENT)))
    model = "wmma_rdna4"
    builtins = {
        (dtypes.float16, 4): _Builtin("wmma_f32_16x16x16_f16_w32_gfx12({a}, {b}, c)", "vec<_Float16, 8>"),
        (dtypes.bfloat16, 4): _Builtin("wmma_f32_16x16x16_bf16_w32_gfx12({a}, {b}, c)", "vec<short, 8>"),
        (dtypes.fp8e4m3, 2): _Builtin("wmma_f32_16x16x16_{formats}_w32_gfx12({a}, {b}, c)", "vec<int, 2>"),
        (dtypes.int8, 2): _Builtin("wmma_i32_16x16x16_iu8_w32_gfx12(true, {a}, true, {b}, c, false)", "vec<int, 2>"),
    }


class RDNA3(AMDEmitter):
    """Both halves of a wave hold all of an operand's row, and they receive the result's even and odd columns.

    Loading the right operand's rows in the order 0, 8, 1, 9, ... turns those into the first and the last eight.
    """

    fragment = RDNA4.fragment
    right_fragment = Layout(Axis.of(Digit(8, 2), Digit(2, 1)), Axis.of(Digit(FRAGMENT)))
    model = "wmma_rdna3"
    builtins = {
        (dtypes.float16, 8): _Builtin("wmma_f32_16x16x16_f16_w32({a}, {b}, c)", "vec<_Float16, 16>"),
        (dtypes.bfloat16, 8): _Builtin("wmma_f32_16x16x16_bf16_w32({a}, {b}, c)", "vec<short, 16>"),
        (dtypes.int8, 4): _Builtin("wmma_i32_16x16x16_iu8_w32(true, {a}, true, {b}, c, false)", "vec<int, 4>"),
    }

    def left_from_registers(self, a: Held, k: Scalar) -> tuple[Held, Scalar]:
        whole = self.new_tile(Layout(a.layout.rows, self.right_fragment.cols), a.dtype, a.warps)
        is_upper = expression(self.lane // FRAGMENT == 1)
        for r, c in whole.each(4):
            mine = a.word(r, k * 8 + c // 2)
            other = self.shuffle(mine, FRAGMENT)
            lower = uops.store(whole.cell(r, c // 2), [uops.select(is_upper, other, mine)])
            upper = uops.store(whole.cell(r, c // 2 + 8), [uops.select(is_upper, mine, other)])
            self.add(uops.together([lower, upper]))
        return whole, scalar(0)
