"""AMD's instructions: CDNA's MFMA on 64 lanes, and RDNA's WMMA on 32.

Both give each lane a column of the result but take a row of the left operand. Computing the transposed product,
b.T @ a.T, makes those agree, so that one product's result feeds the next without moving.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar, NamedTuple

from tinygrad import UOp, dtypes
from tinygrad.dtype import DType
from tinygrad.uop.ops import Ops

from ...ir import uops
from ...ir.layout import FRAGMENT, Axis, Digit, Layout
from ...ir.scalar import Scalar, expression, scalar, uop
from ...ir.statements import Atomic
from ...ir.uops import FP8, Instruction
from ...lowering.emitter import Held
from ...lowering.fragments import Fragment, FragmentEmitter, Kinds

FIRST_LANE = Instruction("first_lane", "__builtin_amdgcn_readfirstlane($0)")
PERMUTE = Instruction("ds_bpermute", "__builtin_amdgcn_ds_bpermute($0, $1)")
ATOMIC_ADD = Instruction(
    "atomic_add", "__builtin_amdgcn_global_atomic_fadd_f32((__attribute__((address_space(1))) float*)$0, $1);"
)
SYNC_WAVE = Instruction(
    "sync_warp", '__builtin_amdgcn_fence(__ATOMIC_ACQ_REL, "wavefront"); __builtin_amdgcn_wave_barrier();'
)
_INTEGERS = {dtypes.int32: "int", dtypes.uint32: "u32", dtypes.int64: "i64", dtypes.uint64: "u64"}
_WHOLE_DEVICE = 4  # the scope of an atomic


class _Builtin(NamedTuple):
    call: str
    operand: str  # its type


class AMDEmitter(FragmentEmitter):
    model: ClassVar[str]  # of the matrix instruction, in the simulator
    builtins: ClassVar[dict[DType, _Builtin]]  # e4m3's stands for both formats of fp8
    instructions_for_bytes: ClassVar[int] = 2  # that a fragment of 8-bit operands takes
    # Without it the compiler sinks the product past barriers, keeping all its operands in registers.
    pin: ClassVar[str] = 'asm volatile("" : "+v"(c));'

    def uniform(self, value: UOp) -> UOp:
        return FIRST_LANE(value, dtype=value.dtype)

    def shuffle_word(self, value: UOp, lane_bits: int) -> UOp:
        address = uop((self.lane ^ lane_bits) * 4)
        return uops.bitcast(PERMUTE(address, uops.bitcast(value, dtypes.int32), dtype=dtypes.int32), value.dtype)

    def barrier(self, warps: int) -> None:
        self.add(SYNC_WAVE() if warps == 1 else UOp(Ops.BARRIER))

    def atomic_add(self, target: UOp, values: Sequence[UOp]) -> None:
        self.add(*(ATOMIC_ADD(uops.advanced(target, 4 * i), value) for i, value in enumerate(values)))

    def integer_atomic(self, kind: Atomic, target: UOp, value: UOp) -> None:
        name = _INTEGERS[value.dtype]
        pointer = f"(__attribute__((address_space(1))) {name}*)$0"
        text = f"__hip_atomic_fetch_{kind}({pointer}, ({name})$1, __ATOMIC_RELAXED, {_WHOLE_DEVICE});"
        self.add(Instruction("integer_atomic", text, (kind,))(target, value))

    def multiply(self, result: Fragment, a: Fragment, b: Fragment, kinds: Kinds) -> None:
        held = self.right_fragment.cols.held // 2
        words = held // self.instructions_for_bytes if kinds[0].itemsize == 1 else held
        for first in range(0, held, words):
            operands = [fragment.word(0, 2 * (first + i)) for fragment in (b, a) for i in range(words)]
            if kinds[0] == dtypes.float32:  # so that it rounds as on every other GPU
                operands = [word & uops.unsigned(uops.TF32_BITS) for word in operands]
            self.add(self._matrix_instruction((kinds[1], kinds[0]), words)(result.cell(0, 0), *operands))

    def _matrix_instruction(self, kinds: Kinds, words: int) -> Instruction:
        sums, builtin = range(self.fragment.cols.held), self.builtins[dtypes.fp8e4m3 if kinds[0] in FP8 else kinds[0]]

        def operand(first: int) -> str:
            listed = ", ".join(f"${first + i}" for i in range(words))
            return f"__builtin_bit_cast({builtin.operand}, vec<u32, {words}>{{{listed}}})"

        element = "int" if kinds[0] == dtypes.int8 else "float"
        gather = f"vec<{element}, {len(sums)}> c = {{{', '.join(f'$0[{i}]' for i in sums)}}};"
        formats = "_".join("fp8" if kind == dtypes.fp8e4m3 else "bf8" for kind in kinds)
        call = f"c = __builtin_amdgcn_{builtin.call.format(a=operand(1), b=operand(1 + words), formats=formats)};"
        scatter = " ".join(f"$0[{i}] = c[{i}];" for i in sums)
        return Instruction(self.model, f"{{ {gather} {call} {self.pin} {scatter} }}", (kinds,))


class CDNA(AMDEmitter):
    fragment = right_fragment = Layout(Axis.of(Digit(FRAGMENT, 1)), Axis.of(Digit(4), Digit(4, FRAGMENT)))
    model = "mfma"
    builtins = {
        dtypes.float16: _Builtin("mfma_f32_16x16x16f16({a}, {b}, c, 0, 0, 0)", "vec<_Float16, 4>"),
        dtypes.bfloat16: _Builtin("mfma_f32_16x16x16bf16_1k({a}, {b}, c, 0, 0, 0)", "vec<short, 4>"),
        dtypes.float32: _Builtin("mfma_f32_16x16x8_xf32({a}, {b}, c, 0, 0, 0)", "vec<float, 2>"),
        dtypes.fp8e4m3: _Builtin("mfma_f32_16x16x32_{formats}({a}, {b}, c, 0, 0, 0)", "i64"),
        dtypes.int8: _Builtin("mfma_i32_16x16x32_i8({a}, {b}, c, 0, 0, 0)", "i64"),
    }
    instructions_for_bytes = 1
    pin = ""


class RDNA4(AMDEmitter):
    fragment = right_fragment = Layout(Axis.of(Digit(FRAGMENT, 1)), Axis.of(Digit(8), Digit(2, FRAGMENT)))
    model = "wmma_rdna4"
    builtins = {
        dtypes.float16: _Builtin("wmma_f32_16x16x16_f16_w32_gfx12({a}, {b}, c)", "vec<_Float16, 8>"),
        dtypes.bfloat16: _Builtin("wmma_f32_16x16x16_bf16_w32_gfx12({a}, {b}, c)", "vec<short, 8>"),
        dtypes.fp8e4m3: _Builtin("wmma_f32_16x16x16_{formats}_w32_gfx12({a}, {b}, c)", "vec<int, 2>"),
        dtypes.int8: _Builtin("wmma_i32_16x16x16_iu8_w32_gfx12(true, {a}, true, {b}, c, false)", "vec<int, 2>"),
    }


class RDNA3(AMDEmitter):
    """Both halves of a wave hold all of an operand's row, and they receive the result's even and odd columns.

    Loading the right operand's rows in the order 0, 8, 1, 9, ... turns those into the first and the last eight.
    """

    fragment = RDNA4.fragment
    right_fragment = Layout(Axis.of(Digit(8, 2), Digit(2, 1)), Axis.of(Digit(FRAGMENT)))
    model = "wmma_rdna3"
    builtins = {
        dtypes.float16: _Builtin("wmma_f32_16x16x16_f16_w32({a}, {b}, c)", "vec<_Float16, 16>"),
        dtypes.bfloat16: _Builtin("wmma_f32_16x16x16_bf16_w32({a}, {b}, c)", "vec<short, 16>"),
        dtypes.int8: _Builtin("wmma_i32_16x16x16_iu8_w32(true, {a}, true, {b}, c, false)", "vec<int, 4>"),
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
