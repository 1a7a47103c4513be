"""AMD's instructions: CDNA's MFMA on 64 lanes, and RDNA's WMMA on 32.

Both give each lane a column of the result but take a row of the left operand. Computing the transposed product,
b.T @ a.T, makes those agree, so that one product's result feeds the next without moving.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from tinygrad import UOp, dtypes
from tinygrad.dtype import DType
from tinygrad.uop.ops import Ops

from ...ir import uops
from ...ir.layout import FRAGMENT, Axis, Digit, Layout
from ...ir.scalar import Scalar, expression, scalar, uop
from ...ir.uops import Instruction
from ...lowering.emitter import Held
from ...lowering.fragments import Fragment, FragmentEmitter

FIRST_LANE = Instruction("first_lane", "__builtin_amdgcn_readfirstlane($0)")
PERMUTE = Instruction("ds_bpermute", "__builtin_amdgcn_ds_bpermute($0, $1)")
ATOMIC_ADD = Instruction(
    "atomic_add", "__builtin_amdgcn_global_atomic_fadd_f32((__attribute__((address_space(1))) float*)$0, $1);"
)
SYNC_WAVE = Instruction(
    "sync_warp", '__builtin_amdgcn_fence(__ATOMIC_ACQ_REL, "wavefront"); __builtin_amdgcn_wave_barrier();'
)


class AMDEmitter(FragmentEmitter):
    model: ClassVar[str]  # of the matrix instruction, in the simulator
    builtins: ClassVar[dict[DType, str]]
    last_arguments: ClassVar[str] = ""
    # Without it the compiler sinks the product past barriers, keeping all its operands in registers.
    pin: ClassVar[str] = 'asm volatile("" : "+v"(c));'

    def uniform(self, value: UOp) -> UOp:
        return FIRST_LANE(value, dtype=value.dtype)

    def shuffle(self, value: UOp, lane_bits: int) -> UOp:
        address = uop((self.lane ^ lane_bits) * 4)
        return uops.bitcast(PERMUTE(address, uops.bitcast(value, dtypes.int32), dtype=dtypes.int32), value.dtype)

    def barrier(self, warps: int) -> None:
        self.add(SYNC_WAVE() if warps == 1 else UOp(Ops.BARRIER))

    def atomic_add(self, target: UOp, values: Sequence[UOp]) -> None:
        self.add(*(ATOMIC_ADD(uops.advanced(target, 4 * i), value) for i, value in enumerate(values)))

    def multiply(self, result: Fragment, a: Fragment, b: Fragment) -> None:
        words = self.right_fragment.cols.held // 2
        operands = (fragment.word(0, 2 * i) for fragment in (b, a) for i in range(words))
        self.add(self._matrix_instruction(a.tile.dtype, words)(result.cell(0, 0), *operands))

    def _matrix_instruction(self, dtype: DType, words: int) -> Instruction:
        sums = range(self.fragment.cols.held)
        element = "_Float16" if dtype == dtypes.float16 else "short"

        def operand(first: int) -> str:
            listed = ", ".join(f"${first + i}" for i in range(words))
            return f"__builtin_bit_cast(vec<{element}, {2 * words}>, vec<u32, {words}>{{{listed}}})"

        gather = f"vec<float, {len(sums)}> c = {{{', '.join(f'$0[{i}]' for i in sums)}}};"
        call = (
            f"c = __builtin_amdgcn_{self.builtins[dtype]}({operand(1)}, {operand(1 + words)}, c{self.last_arguments});"
        )
        scatter = " ".join(f"$0[{i}] = c[{i}];" for i in sums)
        return Instruction(self.model, f"{{ {gather} {call} {self.pin} {scatter} }}", (dtype,))


class CDNA(AMDEmitter):
    fragment = right_fragment = Layout(Axis.of(Digit(FRAGMENT, 1)), Axis.of(Digit(4), Digit(4, FRAGMENT)))
    model = "mfma"
    builtins = {dtypes.float16: "mfma_f32_16x16x16f16", dtypes.bfloat16: "mfma_f32_16x16x16bf16_1k"}
    last_arguments = ", 0, 0, 0"
    pin = ""


class RDNA4(AMDEmitter):
    fragment = right_fragment = Layout(Axis.of(Digit(FRAGMENT, 1)), Axis.of(Digit(8), Digit(2, FRAGMENT)))
    model = "wmma_rdna4"
    builtins = {dtypes.float16: "wmma_f32_16x16x16_f16_w32_gfx12", dtypes.bfloat16: "wmma_f32_16x16x16_bf16_w32_gfx12"}


class RDNA3(AMDEmitter):
    """Both halves of a wave hold all of an operand's row, and they receive the result's even and odd columns.

    Loading the right operand's rows in the order 0, 8, 1, 9, ... turns those into the first and the last eight.
    """

    fragment = RDNA4.fragment
    right_fragment = Layout(Axis.of(Digit(8, 2), Digit(2, 1)), Axis.of(Digit(FRAGMENT)))
    model = "wmma_rdna3"
    builtins = {dtypes.float16: "wmma_f32_16x16x16_f16_w32", dtypes.bfloat16: "wmma_f32_16x16x16_bf16_w32"}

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
