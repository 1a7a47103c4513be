"""The CPU: a block is one thread, and tiles are arrays in loops that clang vectorises."""
from __future__ import annotations

import math
import platform
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tinygrad import dtypes
from tinygrad.renderer.cstyle import ClangRenderer
from tinygrad.runtime.support.compiler_cpu import ClangCompiler
from tinygrad.uop.ops import AxisType, Ops, UOp

from .. import ir
from ..language.flow import in_turn, let, loop
from ..language.layout import FRAGMENT, Axis, Digit, Layout
from ..language.registers import RegisterTile
from ..language.scalar import Scalar, scalar, uop, where
from ..trace import emit
from . import toolchain
from .base import Backend, Target
from .render import Renderer

if TYPE_CHECKING:
    from ..language.scope import Scope
    from ..language.shared_memory import SharedTile

_STRIP_ROWS = 4  # a strip of the result, 4 x 16, stays in vector registers for a whole dot product


class CRenderer(Renderer):
    type_map = {**Renderer.type_map, dtypes.bool: "_Bool", dtypes.float16: "__fp16"}
    code_for_op = {**Renderer.code_for_op, Ops.SQRT: ClangRenderer.code_for_op[Ops.SQRT],
                   Ops.MAX: lambda a, b, dtype: f"__builtin_fmaxf({a},{b})"}
    unroll = {AxisType.UNROLL: "#pragma unroll 16"}

    def signature(self) -> str:
        return f"__attribute__((no_builtin)) {ClangRenderer.kernel_typedef}"

    def shared_declaration(self) -> str:
        return f"__attribute__((aligned(128))) u8 shared[{self.program.shared_bytes}];"


class CPU(Backend):
    fragment = Layout(Axis.of(Digit(FRAGMENT)), Axis.of(Digit(FRAGMENT)))
    renderer = CRenderer

    @staticmethod
    def compile(source: str, target: Target) -> bytes:
        toolchain.require_clang()
        machine = platform.machine().lower()
        return ClangCompiler([{"amd64": "x86_64", "aarch64": "arm64"}.get(machine, machine), "native"]).compile_cached(source)

    @staticmethod
    def compiler(target: Target) -> str:
        return f"clang ({toolchain.require_clang()})"

    def most_blocks(self, persistent: bool) -> int:
        return 1

    def barrier(self, scope: Scope) -> None:
        """One thread has nobody to wait for."""

    def atomic_add(self, target: UOp, values: Sequence[UOp]) -> None:
        (value,) = values
        emit(ir.store(target, [ir.load(target, dtypes.float32)[0] + value]))

    def exp2(self, x: Scalar) -> Scalar:
        """Arithmetic that vectorises, unlike a call to libm."""
        x = where(x < -127.0, -127.0, where(x > 128.0, 128.0, x * 1.0))
        shifted = x + (1.5 * 2**23 + 127)  # the sum's low bits are the nearest integer, biased as an exponent is
        fraction, series = x - (shifted - (1.5 * 2**23 + 127)), scalar(0.0)
        for power in reversed(range(7)):
            series = series * fraction + math.log(2)**power / math.factorial(power)
        return series * Scalar(ir.bitcast(ir.bitcast(shifted._uop, dtypes.uint32) << ir.const(23, dtypes.uint32), dtypes.float32))

    def log2(self, x: Scalar) -> Scalar:
        bits = Scalar(ir.bitcast(uop(x, dtypes.float32), dtypes.int32))
        exponent = (bits - 0x3F3504F3) // 2**23  # leaves a mantissa between sqrt(1/2) and sqrt(2)
        mantissa = Scalar(ir.bitcast(uop(bits - exponent * 2**23), dtypes.float32))
        ratio, series = (mantissa - 1) / (mantissa + 1), scalar(0.0)
        for power in (9, 7, 5, 3, 1):
            series = series * (ratio * ratio) + 2 / math.log(2) / power
        return where(x < 2.0**-126, where(x < 0, math.nan, -math.inf), where(x < math.inf, series * ratio + exponent, x))

    def mma(self, result: RegisterTile, a: RegisterTile | SharedTile, b: RegisterTile | SharedTile, accumulate: bool) -> RegisterTile:
        scope, (rows, cols) = result._scope, result.shape
        left, right = (x._reader(scope, scope._layout(x.shape)) for x in (a, b))
        for band in loop(cols // FRAGMENT):
            for level in loop(rows // _STRIP_ROWS):
                top, first = level * _STRIP_ROWS, band * FRAGMENT
                strip = RegisterTile(scope, scope._layout((_STRIP_ROWS, FRAGMENT)), dtypes.float32)
                for r, c in strip._each():
                    emit(ir.store(strip._cell(r, c), [uop(result._get(top + r, first + c) if accumulate else 0, dtypes.float32)]))
                for k in loop(a.shape[1]):
                    for r in in_turn(_STRIP_ROWS):
                        factor = let(left(top + r, k), "factor")
                        for c in in_turn(FRAGMENT):
                            emit(ir.store(strip._cell(r, c), [(strip._get(r, c) + factor * right(k, first + c))._uop]))
                for r, c in strip._each():
                    emit(ir.store(result._cell(top + r, first + c), [strip._word(r, c)]))
        return result


TARGET = Target("cpu", shared_bytes=2**20, multiprocessors=1, lanes=1, registers=2**16, _backend=CPU)
