"""CUDA's dialect. It includes no header, so NVRTC needs none."""

from __future__ import annotations

from tinygrad import UOp, dtypes
from tinygrad.uop.ops import Ops

from ...ir import floats
from ...ir.scalar import uop
from ...ir.target import Target
from ...ir.uops import unsigned
from ..render import Renderer
from . import ptx

STATIC_SHARED_BYTES = 48 * 1024

_APPROXIMATE = {Ops.EXP2: "ex2", Ops.LOG2: "lg2", Ops.RECIPROCAL: "rcp", Ops.SQRT: "sqrt"}
_HELPERS = """\
#define FUNCTION __device__ __forceinline__
FUNCTION float widen_half(u16 x) { float y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x)); return y; }
FUNCTION int at_least_zero(int x) { int s; asm("shr.s32 %0, %1, 31;" : "=r"(s) : "r"(x)); return x & ~s; }
FUNCTION u32 shared_address(const void* p) { return (u32)__cvta_generic_to_shared(p); }
FUNCTION u8* opaque(u8* p) { u32 x = shared_address(p); asm("" : "+r"(x)); return (u8*)__cvta_shared_to_generic(x); }
FUNCTION u32 and_or(u32 a, u32 b, u32 c) { asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(a) : "r"(b), "r"(c)); return a; }
template <int count> struct __align__(64) TensorMaps { u8 each[count][128]; };
template <class To, class From> FUNCTION To bit_cast(From x) { union { From f; To t; } u; u.f = x; return u.t; }
"""


def dynamic_shared_bytes(shared_bytes: int, target: Target) -> int:
    """Beyond 48 KB only the chip-specific architectures take static shared memory. Elsewhere the launch must ask."""
    return shared_bytes if shared_bytes > STATIC_SHARED_BYTES and not target.arch.endswith("a") else 0


def _approximate(function: str) -> str:
    instruction = f'asm("{function}.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));'
    return f"FUNCTION float {function}_(float x) {{ float y; {instruction} return y; }}\n"


def _pack(kind: str) -> str:
    instruction = f'asm("cvt.rn.{kind}x2.f32 %0, %1, %2;" : "=r"(y) : "f"(high), "f"(low));'
    return f"FUNCTION u32 pack_{kind}(float low, float high) {{ u32 y; {instruction} return y; }}\n"


class CUDARenderer(Renderer):
    preamble = "".join(
        [Renderer.preamble, _HELPERS, *map(_approximate, _APPROXIMATE.values()), _pack("f16"), _pack("bf16")]
    )
    operations = {
        **Renderer.operations,
        **{op: f"{function}_({{0}})" for op, function in _APPROXIMATE.items()},
        Ops.MAX: "fmaxf({0},{1})",
        Ops.TRUNC: "truncf({0})",
    }
    written_out = 2  # a column's two rows make most of the loops, and NVRTC takes a third less time without them
    builtins = {"gidx0": "((int)blockIdx.x)", "lidx0": "((int)threadIdx.x)"}
    barrier = "__syncthreads();"
    infinity = "__int_as_float(0x7f800000)"
    nan = "__int_as_float(0x7fffffff)"

    def signature(self) -> str:
        program = self.program
        cluster = f" __cluster_dims__({program.grid.cluster}, 1, 1)" if program.grid.cluster > 1 else ""
        return f'extern "C" __global__ void{cluster} __launch_bounds__({program.threads}, {program.occupancy})'

    def number_parameters(self) -> list[str]:
        count = len(self.program.maps)
        return [*super().number_parameters(), *[f"const __grid_constant__ TensorMaps<{count}> maps"] * (count > 0)]

    def shared_declaration(self) -> str:
        if dynamic_shared_bytes(self.program.shared_bytes, self.target):
            return "extern __shared__ __align__(1024) u8 shared[];"
        return f"__shared__ __align__(1024) u8 shared[{self.program.shared_bytes}];"

    def vector_definition(self, name: str, element: str, count: int, size: int) -> str:
        return f"struct __align__({size}) {name} {{ {element} {', '.join(f'x{i}' for i in range(count))}; }};"

    def vector(self, name: str, values: list[str]) -> str:
        return f"{name}{{{', '.join(values)}}}"

    def lane(self, vector: str, index: int) -> str:
        return f"{vector}.x{index}"

    def bitcast(self, name: str, value: str) -> str:
        return f"bit_cast<{name}>({value})"

    def text(self, u: UOp) -> str:
        if u.op in (Ops.CAST, Ops.BITCAST) and dtypes.float16 in (u.dtype, u.src[0].dtype):
            return self._half(u)
        if u.op is Ops.INDEX and u.src[1].op is Ops.ADD and u.src[1].src[0].arg == ptx.COMMON_OFFSET:
            memory, common, constant = (self.texts[part] for part in (u.src[0], *u.src[1].src))
            hidden = "opaque" if u.src[0].op is Ops.BUFFER else ""
            return f"({hidden}({memory}+{common})+{constant})"
        # ptxas 13.0 fuses max(min(x, n), 0) and a comparison with n into one instruction, and gets that wrong.
        if u.op is Ops.WHERE and _is_maximum(u) and uop(0) in u.src[1:]:
            return f"at_least_zero({self.texts[u.src[2] if u.src[1] is uop(0) else u.src[1]]})"
        # With two constants, the compiler would use two instructions.
        if u.op is Ops.OR and u.dtype == dtypes.uint32 and _masks_into_constant(u):
            return f"and_or({', '.join(self.texts[x] for x in (*u.src[0].src, u.src[1]))})"
        if _rounds_to_bfloat16(u):
            return f"pack_bf16({self.texts[u.src[0].src[0]]}, 0.0f)"
        if u.op is Ops.SHL and u.src[1] is unsigned(16) and _rounds_to_bfloat16(u.src[0]):
            return f"pack_bf16(0.0f, {self.texts[u.src[0].src[0].src[0]]})"
        return super().text(u)

    def _half(self, conversion: UOp) -> str:
        """There is no type for a float16, so its text is that of its bits."""
        value = self.texts[conversion.src[0]]
        if conversion.op is Ops.BITCAST:
            return value
        return f"((u16)pack_f16({value}, 0.0f))" if conversion.dtype == dtypes.float16 else f"widen_half({value})"


def _rounds_to_bfloat16(select: UOp) -> bool:
    if select.op is not Ops.WHERE or select.src[0].op is not Ops.CMPEQ:
        return False
    value = select.src[0].src[0]
    return value.dtype == dtypes.float32 and select is floats.rounded_bits(value, dtypes.bfloat16)


def _masks_into_constant(either: UOp) -> bool:
    masked, constant = either.src
    return masked.op is Ops.AND and masked.src[1].op is Ops.CONST and constant.op is Ops.CONST


def _is_maximum(select: UOp) -> bool:
    condition, if_true, if_false = select.src
    return select.dtype == dtypes.int32 and condition.op is Ops.CMPLT and condition.src == (if_false, if_true)
