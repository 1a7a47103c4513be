"""AMD's targets, and their dialect."""

from __future__ import annotations

from collections.abc import Sequence

from tinygrad import dtypes
from tinygrad.dtype import DType
from tinygrad.uop.ops import Ops

from ...adapter import compilers
from ...ir.statements import Product
from ...ir.target import Target
from ...ir.uops import FP8
from ...lowering import fragments
from ...lowering.rules import COMMON
from ...passes.hardware import Hardware
from ..family import Family
from ..render import Renderer
from .compiler import HIP
from .lowering import CDNA, RDNA3, RDNA4, AMDEmitter

_BUILTINS = {Ops.EXP2: "exp2f", Ops.LOG2: "logf", Ops.RECIPROCAL: "rcpf", Ops.SQRT: "sqrtf"}
# gfx950 has 160 KB, but tinygrad's AMD runtime counts it in gfx942's units, so a launch gets no more.
_SHARED_BYTES = 64 * 1024
# gfx942's own 8-bit floats are other formats, and gfx950 has no tf32.
_MORE_OPERANDS: dict[int, tuple[DType, ...]] = {942: (dtypes.float32,), 950: FP8, 1200: FP8, 1201: FP8}


class AMDRenderer(Renderer):
    preamble = Renderer.preamble + "template <class T, int N> using vec = T __attribute__((ext_vector_type(N)));\n"
    types = {**Renderer.types, dtypes.float16: "_Float16"}
    operations = {
        **Renderer.operations,
        **{op: f"__builtin_amdgcn_{name}({{0}})" for op, name in _BUILTINS.items()},
        Ops.TRUNC: "__builtin_truncf({0})",
    }
    builtins = {"gidx0": "((int)__builtin_amdgcn_workgroup_id_x())", "lidx0": "((int)__builtin_amdgcn_workitem_id_x())"}
    barrier = compilers.HIP_BARRIER

    def signature(self) -> str:
        return compilers.HIP_SIGNATURE.format(launch_bounds=self.program.threads)

    def shared_declaration(self) -> str:
        return f"__attribute__((shared, aligned(128))) u8 shared[{self.program.shared_bytes}];"


def _family(emitter: type[AMDEmitter], numbers: Sequence[int], *, lanes: int, units: int, row_padding: int) -> Family:
    """Rows are padded, since a swizzle would cost a register for each address. The padding is what a lane reads."""

    def target(number: int) -> Target:
        name, operands = f"gfx{number}", (dtypes.int8, *_MORE_OPERANDS.get(number, ()))
        return Target(name, _SHARED_BYTES, units, lanes, registers=256, arch=name, native_operands=operands)

    return Family(
        targets=tuple(map(target, numbers)),
        hardware=Hardware(emitter.fragment, row_padding),
        emitter=emitter,
        rules={**COMMON, Product: fragments.multiply},
        renderer=AMDRenderer,
        compiler=HIP(),
    )


FAMILIES = (
    _family(CDNA, (942, 950), lanes=64, units=256, row_padding=8),
    _family(RDNA3, (1100, 1101, 1102, 1103, 1150, 1151, 1152), lanes=32, units=48, row_padding=16),
    _family(RDNA4, (1200, 1201), lanes=32, units=32, row_padding=16),
)
