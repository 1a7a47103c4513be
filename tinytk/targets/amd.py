"""AMD's CDNA (MFMA, 64 lanes) and RDNA (WMMA, 32 lanes).

Their matrix instructions give each lane a column of the result but take a row of the left operand. Computing the transposed product,
b.T @ a.T, makes those agree, so that one product's result feeds the next without moving.
"""
from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tinygrad import dtypes
from tinygrad.renderer.cstyle import HIPRenderer
from tinygrad.uop.ops import Ops, UOp

from .. import ir
from ..ir import Instruction
from ..language.layout import FRAGMENT, Axis, Digit, Layout
from ..language.registers import RegisterTile
from ..language.scalar import Scalar, uop
from ..trace import emit
from . import amd_compiler
from .base import Target, block_barrier
from .fragments import Fragment, FragmentBackend
from .render import Renderer

if TYPE_CHECKING:
    from ..language.scope import Scope

FIRST_LANE = Instruction("first_lane", "__builtin_amdgcn_readfirstlane($0)")
PERMUTE = Instruction("ds_bpermute", "__builtin_amdgcn_ds_bpermute($0, $1)")
ATOMIC_ADD = Instruction("atomic_add", "__builtin_amdgcn_global_atomic_fadd_f32((__attribute__((address_space(1))) float*)$0, $1);")
SYNC_WAVE = Instruction("sync_warp", '__builtin_amdgcn_fence(__ATOMIC_ACQ_REL, "wavefront"); __builtin_amdgcn_wave_barrier();')
_BUILTINS = {Ops.EXP2: "exp2f", Ops.LOG2: "logf", Ops.RECIPROCAL: "rcpf", Ops.SQRT: "sqrtf"}


class AMDRenderer(Renderer):
    preamble = Renderer.preamble + "template <class T, int N> using vec = T __attribute__((ext_vector_type(N)));\n"
    type_map = {**Renderer.type_map, dtypes.float16: "_Float16"}
    code_for_op = {**Renderer.code_for_op, Ops.MAX: lambda a, b, dtype: f"__builtin_fmaxf({a},{b})",
                   **{op: lambda x, dtype, name=name: f"__builtin_amdgcn_{name}({x})" for op, name in _BUILTINS.items()}}
    builtins = {"gidx0": "((int)__builtin_amdgcn_workgroup_id_x())", "lidx0": "((int)__builtin_amdgcn_workitem_id_x())"}
    barrier = HIPRenderer.barrier

    def signature(self) -> str:
        return HIPRenderer.kernel_typedef.format(launch_bounds=self.program.threads)

    def shared_declaration(self) -> str:
        return f"__attribute__((shared, aligned(128))) u8 shared[{self.program.shared_bytes}];"


class AMD(FragmentBackend):
    renderer = AMDRenderer
    row_padding = 16  # a swizzle would cost a register for each address; with padding they differ by constants
    _model: str
    _builtin: dict[object, str]
    _last_arguments = ""
    _pin = 'asm volatile("" : "+v"(c));'  # or the compiler sinks the product past barriers, keeping all its operands in registers

    @staticmethod
    def compile(source: str, target: Target) -> bytes:
        return amd_compiler.compile_cached(source, target._arch)

    @staticmethod
    def compiler(target: Target) -> str:
        return amd_compiler.name(target._arch)

    @staticmethod
    def usage(source: str, target: Target) -> tuple[int, int]:
        return amd_compiler.usage(amd_compiler.compile_cached(source, target._arch))

    def uniform(self, value: UOp) -> UOp:
        return FIRST_LANE(value, dtype=value.dtype)

    def shuffle(self, value: UOp, lane_bits: int) -> UOp:
        source = (self.any_thread % self.target.lanes ^ lane_bits) * 4
        return ir.bitcast(PERMUTE(uop(source), ir.bitcast(value, dtypes.int32), dtype=dtypes.int32), value.dtype)

    def barrier(self, scope: Scope) -> None:
        emit(SYNC_WAVE()) if scope._warps == 1 else block_barrier()

    def atomic_add(self, target: UOp, values: Sequence[UOp]) -> None:
        emit(*(ATOMIC_ADD(ir.advanced(target, 4 * i), value) for i, value in enumerate(values)))

    def multiply(self, result: Fragment, a: Fragment, b: Fragment) -> None:
        dtype, sums, words = a.tile.dtype, self.fragment.cols.held, self.operand_cols.held // 2
        element = "_Float16" if dtype == dtypes.float16 else "short"
        operands = [f"__builtin_bit_cast(vec<{element}, {2 * words}>, vec<u32, {words}>{{{', '.join(f'${first + i}' for i in range(words))}}})"
                    for first in (1, 1 + words)]
        text = (f"{{ vec<float, {sums}> c = {{{', '.join(f'$0[{i}]' for i in range(sums))}}}; "
                f"c = __builtin_amdgcn_{self._builtin[dtype]}({', '.join(operands)}, c{self._last_arguments}); {self._pin} "
                f"{' '.join(f'$0[{i}] = c[{i}];' for i in range(sums))} }}")
        emit(Instruction(self._model, text, (dtype,))(result.cell(0, 0), *(x.word(0, 2 * i) for x in (b, a) for i in range(words))))


class CDNA(AMD):
    fragment = right_fragment = Layout(Axis.of(Digit(FRAGMENT, 1)), Axis.of(Digit(4), Digit(4, FRAGMENT)))
    row_padding = 8  # a lane reads 8 bytes of an operand, and 16 lanes read at once
    _model, _last_arguments, _pin = "mfma", ", 0, 0, 0", ""
    _builtin = {dtypes.float16: "mfma_f32_16x16x16f16", dtypes.bfloat16: "mfma_f32_16x16x16bf16_1k"}


class RDNA4(AMD):
    fragment = right_fragment = Layout(Axis.of(Digit(FRAGMENT, 1)), Axis.of(Digit(8), Digit(2, FRAGMENT)))
    _model = "wmma_rdna4"
    _builtin = {dtypes.float16: "wmma_f32_16x16x16_f16_w32_gfx12", dtypes.bfloat16: "wmma_f32_16x16x16_bf16_w32_gfx12"}


class RDNA3(AMD):
    """Both halves of a wave hold all of an operand's row, and they receive the result's even and odd columns.

    Loading the right operand's rows in the order 0, 8, 1, 9, ... turns those into the first and the last eight.
    """
    fragment = RDNA4.fragment
    right_fragment = Layout(Axis.of(Digit(8, 2), Digit(2, 1)), Axis.of(Digit(FRAGMENT)))
    _model = "wmma_rdna3"
    _builtin = {dtypes.float16: "wmma_f32_16x16x16_f16_w32", dtypes.bfloat16: "wmma_f32_16x16x16_bf16_w32"}

    def left_from_registers(self, a: RegisterTile, k: Scalar) -> tuple[RegisterTile, Scalar]:
        whole, upper = RegisterTile(a._scope, Layout(a._layout.rows, self.operand_cols), a.dtype), (self.any_thread // FRAGMENT % 2 == 1)._uop
        for r, c in whole._each(4):
            mine = a._word(r, k * 8 + c // 2)
            other = self.shuffle(mine, FRAGMENT)
            emit(ir.together([ir.store(whole._cell(r, c // 2 + half), [UOp(Ops.WHERE, mine.dtype, (upper, *pair))])
                              for half, pair in ((0, (other, mine)), (8, (mine, other)))]))
        return whole, k * 0


# gfx950 has 160 KB, but tinygrad's AMD runtime counts it in gfx942's units, so a launch gets no more.
_FAMILIES: list[tuple[type[AMD], int, int, tuple[int, ...]]] = [
    (CDNA, 64, 256, (942, 950)), (RDNA3, 32, 48, (1100, 1101, 1102, 1103, 1150, 1151, 1152)), (RDNA4, 32, 32, (1200, 1201))]
TARGETS = [Target(f"gfx{number}", shared_bytes=64 * 1024, multiprocessors=units, lanes=lanes, registers=256, _backend=family, _arch=f"gfx{number}")
           for family, lanes, units, numbers in _FAMILIES for number in numbers]
