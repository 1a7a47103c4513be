"""The instructions that AMD's targets use, other than the matrix ones."""

from __future__ import annotations

from tinygrad import dtypes
from tinygrad.dtype import DType

from ...ir.statements import Atomic
from ...ir.uops import Instruction

_GLOBAL, _LDS = "__attribute__((address_space(1)))", "__attribute__((address_space(3)))"
_INTEGERS = {dtypes.int32: "int", dtypes.uint32: "u32", dtypes.int64: "i64", dtypes.uint64: "u64"}
_WHOLE_DEVICE = 4  # the scope of an atomic

ATOMIC_ADD = Instruction("atomic_add", f"__builtin_amdgcn_global_atomic_fadd_f32(({_GLOBAL} float*)$0, $1);")
SYNC_WAVE = Instruction(
    "sync_warp", '__builtin_amdgcn_fence(__ATOMIC_ACQ_REL, "wavefront"); __builtin_amdgcn_wave_barrier();'
)
# Unlike tinygrad's barrier, it waits for no global load.
LDS_BARRIER = Instruction("lds_barrier", "lds_barrier();")
# Its operand, which the compiler may not merge into the instructions that use it.
KEPT = Instruction("kept", "kept($0)")
USE = Instruction("hint", 'asm volatile("" :: "v"((u32)$0));')
# The compiler's scheduler moves nothing across this.
SCHEDULING_FENCE = Instruction("hint", "__builtin_amdgcn_sched_barrier(0);")


def integer_atomic(kind: Atomic, dtype: DType) -> Instruction:
    name = _INTEGERS[dtype]
    text = f"__hip_atomic_fetch_{kind}(({_GLOBAL} {name}*)$0, ({name})$1, __ATOMIC_RELAXED, {_WHOLE_DEVICE});"
    return Instruction("integer_atomic", text, (kind,))


# ---- between lanes ----

FIRST_LANE = Instruction("first_lane", "__builtin_amdgcn_readfirstlane($0)")
PERMUTE = Instruction("ds_bpermute", "__builtin_amdgcn_ds_bpermute($0, $1)")
# `apart` gives the result a register and an instruction of its own, and `in_scalar` avoids a literal. Both are free,
# and let tinygrad's emulator run the code.
OTHER_ROW = Instruction(
    "permlanex16",
    "apart(__builtin_amdgcn_permlanex16(0, $0, in_scalar(0x76543210), in_scalar(0xFEDCBA98), false, true), $0)",
)


def within_quad(lane_bits: int) -> Instruction:
    control = sum((lane ^ lane_bits) << 2 * lane for lane in range(4))
    return Instruction(
        "quad_perm", f"(int)apart(__builtin_amdgcn_mov_dpp($0, {control}, 15, 15, true), $0)", (control,)
    )


# ---- bytes ----

# Each byte of $2 numbers a byte of $1, from 0, or of $0, from 4.
PICK_BYTES = Instruction("v_perm", "__builtin_amdgcn_perm($0, $1, $2)")
LOW_HALVES, HIGH_HALVES = 0x05040100, 0x07060302
# Also a v_perm, but in a form through which the compiler sees that the low halves are unused.
JOIN_HIGH_HALVES = Instruction(
    "join_high_halves", "__builtin_bit_cast(u32, vec<u16, 2>{(u16)($0 >> 16), (u16)($1 >> 16)})"
)
PACK_BFLOAT16 = Instruction(
    "pack",
    "__builtin_bit_cast(u32, __builtin_convertvector(vec<float, 2>{$0, $1}, vec<__bf16, 2>))",
    (dtypes.bfloat16,),
)


# ---- gfx950's ways into and out of LDS ----


def _into_two_registers(name: str, value: str) -> Instruction:
    return Instruction(name, f"{{ auto x = __builtin_bit_cast(vec<u32, 2>, {value}); $0[0] = x[0]; $0[1] = x[1]; }}")


# The compiler would join two of these into one ds_read2_b64, which has half the banks.
READ_ALONE = _into_two_registers("ds_read_b64", f"*(volatile {_LDS} u64*)$1")
READ_TRANSPOSED = _into_two_registers(
    "ds_read_b64_tr_b16", f"__builtin_amdgcn_ds_read_tr16_b64_v4i16(({_LDS} vec<short, 4>*)$1)"
)

# Lane l's 16 bytes go from $1 + $2 to $0 + 16 l, and are zeros if $2 is negative. It is assembly because the compiler
# would wait for its own builtin before every read of LDS. The pause is for scalars that a vector instruction made.
LOAD_TO_LDS = Instruction(
    "buffer_load_lds",
    'asm volatile("s_mov_b32 m0, %0\\n s_nop 4\\n buffer_load_dwordx4 %2, %1, 0 offen lds" :: '
    f'"s"(uniform((u64)({_LDS} u8*)$0)), "s"(descriptor((u64)$1)), "v"($2) : "memory", "m0");',
)
WAIT_FOR_LDS_LOADS = Instruction("wait_for_lds_loads", 'asm volatile("s_waitcnt vmcnt(0)" ::: "memory");')

HELPERS = """\
#define FUNCTION __attribute__((device, always_inline)) inline
#if __clang_major__ >= 19
#define FENCE(order) __builtin_amdgcn_fence(order, "workgroup", "local")
#else
#define FENCE(order) __builtin_amdgcn_fence(order, "workgroup")
#endif
template <class T, int N> using vec = T __attribute__((ext_vector_type(N)));
FUNCTION void lds_barrier() { FENCE(__ATOMIC_RELEASE); __builtin_amdgcn_s_barrier(); FENCE(__ATOMIC_ACQUIRE); }
FUNCTION u32 kept(u32 x) { asm("" : "+v"(x)); return x; }
FUNCTION u32 uniform(u32 x) { return __builtin_amdgcn_readfirstlane(x); }
FUNCTION u32 in_scalar(u32 x) { asm("" : "+s"(x)); return x; }
FUNCTION u32 apart(u32 moved, u32 x) { asm("" : "+v"(moved) : "v"(x)); return moved; }
FUNCTION vec<u32, 4> descriptor(u64 p) { return {uniform(p), uniform(p >> 32) & 0xFFFF, 1u << 31, 0x20000}; }
"""
