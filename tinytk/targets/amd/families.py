"""AMD's targets, and their dialect."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from tinygrad import dtypes
from tinygrad.dtype import DType
from tinygrad.uop.ops import Ops

from ...adapter import compilers
from ...ir.statements import Product, Sync
from ...ir.target import Target
from ...ir.uops import FP8
from ...lowering import fragments
from ...lowering.rules import COMMON
from ...passes.hardware import Hardware
from ..family import Family
from ..render import Renderer
from . import instructions, streams
from .compiler import HIP
from .lowering import CDNA3, CDNA4, RDNA3, RDNA4, AMDEmitter, CDNA4WithTransposingReads

USUAL_SHARED_BYTES = 64 * 1024
_BUILTINS = {Ops.EXP2: "exp2f", Ops.LOG2: "logf", Ops.RECIPROCAL: "rcpf", Ops.SQRT: "sqrtf"}
# gfx942's own 8-bit floats are other formats, and gfx950 has no tf32.
_MORE_OPERANDS: dict[int, tuple[DType, ...]] = {942: (dtypes.float32,), 950: FP8, 1200: FP8, 1201: FP8}


class AMDRenderer(Renderer):
    preamble = Renderer.preamble + instructions.HELPERS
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


def _family(emitter: type[AMDEmitter], hardware: Hardware, targets: Iterable[Target]) -> Family:
    rules = {**COMMON, Product: fragments.multiply, Sync: AMDEmitter.sync, **streams.RULES}
    return Family(tuple(targets), hardware, emitter, rules, AMDRenderer, HIP())


def _target(number: int, *, lanes: int, units: int, shared_bytes: int = USUAL_SHARED_BYTES) -> Target:
    name, operands = f"gfx{number}", (dtypes.int8, *_MORE_OPERANDS.get(number, ()))
    target = Target(name, shared_bytes, units, lanes, registers=256, arch=name, native_operands=operands)
    return replace(target, rounds_to_bfloat16=number == 950)


# Rows are padded, since a swizzle would cost a register for each address.
_CDNA3 = Hardware(CDNA3.fragment, row_padding=8, loads_through_registers=True, turns_streams=True)
_CDNA4 = replace(_CDNA3, row_padding=16, banks=64)
_RDNA4 = replace(_CDNA3, fragment=RDNA4.fragment, row_padding=16)
_RDNA3 = replace(_RDNA4, skew=64)  # its neighbouring lanes read rows that are 8 apart
_GFX950 = _target(950, lanes=64, units=256, shared_bytes=160 * 1024)
_RDNA3_NUMBERS = 1100, 1101, 1102, 1103, 1150, 1151, 1152, 1153

FAMILIES = (
    _family(CDNA3, _CDNA3, [_target(942, lanes=64, units=256)]),
    _family(CDNA4, _CDNA4, [_GFX950]),
    _family(CDNA4WithTransposingReads, replace(_CDNA4, turns_streams=False), [replace(_GFX950, name="gfx950-tr")]),
    _family(RDNA3, _RDNA3, (_target(number, lanes=32, units=48) for number in _RDNA3_NUMBERS)),
    _family(RDNA4, _RDNA4, (_target(number, lanes=32, units=32) for number in (1200, 1201))),
)
