"""The CPU: a block is one thread, and tiles are arrays in loops that clang vectorises."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence

from tinygrad import UOp, dtypes
from tinygrad.uop.ops import AxisType, Ops

from ..adapter import compilers
from ..ir import uops
from ..ir.arithmetic import maximum, minimum, where
from ..ir.layout import FRAGMENT, Axis, Digit, Layout
from ..ir.program import Step
from ..ir.record import Record
from ..ir.scalar import Scalar, element, expression, is_float, scalar, uop
from ..ir.statements import Atomic, Product
from ..ir.target import Target
from ..ir.tiles import Registers
from ..lowering.emitter import Emitter, Rules
from ..lowering.rules import COMMON
from ..passes.hardware import Hardware
from . import toolchain
from .family import Compiler, Family
from .render import Renderer

_STRIP_ROWS = 4  # a strip of the result, 4 x 16, stays in vector registers for a whole dot product
_COMBINE: dict[Atomic, Callable[[Scalar, Scalar], Scalar]] = {"add": operator.add, "max": maximum, "min": minimum}


class CPUEmitter(Emitter):
    def __init__(self, record: Record, rules: Rules):
        super().__init__(record, rules)
        self._expanded: dict[UOp, UOp] = {}

    def barrier(self, warps: int) -> None:
        """One thread has nobody to wait for."""

    def atomic_add(self, target: UOp, values: Sequence[UOp]) -> None:
        (value,) = values
        self.add(uops.store(target, [uops.load(target, dtypes.float32)[0] + value]))

    def integer_atomic(self, kind: Atomic, target: UOp, value: UOp) -> None:
        combined = _COMBINE[kind](element(uops.load(target, value.dtype)[0]), element(value))
        self.add(uops.store(target, [uop(combined, value.dtype)]))

    def finish(self) -> None:
        self._expand(self.steps)

    def _expand(self, steps: list[Step]) -> None:
        for step in steps:
            step.uop = uops.rewrite(step.uop, self._expanded, _without_libm)
            self._expand(step.body)


def _without_libm(u: UOp) -> UOp:
    """Arithmetic vectorises, and a call does not."""
    function = {Ops.EXP2: _exp2, Ops.LOG2: _log2, Ops.TRUNC: _trunc}.get(u.op)
    return u if function is None else expression(function(Scalar(u.src[0])))


def _exp2(x: Scalar) -> Scalar:
    x = where(x < -127.0, -127.0, where(x > 128.0, 128.0, x))
    shifted = x + (1.5 * 2**23 + 127)  # the sum's low bits are the nearest integer, biased as an exponent is
    fraction, series = x - (shifted - (1.5 * 2**23 + 127)), scalar(0.0)
    for power in reversed(range(7)):
        series = series * fraction + math.log(2) ** power / math.factorial(power)
    exponent = uops.bitcast(expression(shifted), dtypes.uint32) << uops.unsigned(23)
    return series * Scalar(uops.bitcast(exponent, dtypes.float32))


def _log2(x: Scalar) -> Scalar:
    bits = Scalar(uops.bitcast(expression(x), dtypes.int32))
    exponent = (bits - 0x3F3504F3) // 2**23  # leaves a mantissa between sqrt(1/2) and sqrt(2)
    mantissa = Scalar(uops.bitcast(uop(bits - exponent * 2**23), dtypes.float32))
    ratio, series = (mantissa - 1) / (mantissa + 1), scalar(0.0)
    for power in (9, 7, 5, 3, 1):
        series = series * (ratio * ratio) + 2 / math.log(2) / power
    return where(x < 2.0**-126, where(x < 0, math.nan, -math.inf), where(x < math.inf, series * ratio + exponent, x))


def _trunc(x: Scalar) -> Scalar:
    """clang's own would call libm on an x86 without SSE4.1."""
    size = abs(x)
    nearest = size + 2.0**23 - 2.0**23  # floats from 2^23 up are whole
    whole = where(size < 2.0**23, where(size < nearest, nearest - 1, nearest), size)
    sign = uops.bitcast(expression(x), dtypes.uint32) & uops.unsigned(2**31)
    return Scalar(uops.bitcast(uops.bitcast(expression(whole), dtypes.uint32) | sign, dtypes.float32))


def _multiply(code: Emitter, product: Product) -> None:
    assert isinstance(product.a, Registers) and isinstance(product.b, Registers)
    result, a, b = code.tiles[product.result], code.tiles[product.a], code.tiles[product.b]
    (rows, depth), cols = product.a.shape, product.b.shape[1]
    for band in code.loop(cols // FRAGMENT):
        for level in code.loop(rows // _STRIP_ROWS):
            top, first = level * _STRIP_ROWS, band * FRAGMENT
            strip = code.new_tile(_whole(_STRIP_ROWS, FRAGMENT), result.dtype, result.warps)
            strip.fill(lambda r, c: result.get(top + r, first + c) if product.accumulate else scalar(0.0))
            for k in code.loop(depth):
                for r in code.in_turn(_STRIP_ROWS):
                    factor = code.let(a.get(top + r, k), "factor")
                    factor = factor if is_float(factor) else factor.cast(dtypes.int32)
                    for c in code.in_turn(FRAGMENT):
                        code.add(strip.storing(r, c, strip.get(r, c) + factor * b.get(k, first + c)))
            for r, c in strip.each():
                code.add(result.storing(top + r, first + c, strip.get(r, c)))


def _whole(rows: int, cols: int) -> Layout:
    return Layout(Axis.of(Digit(rows)), Axis.of(Digit(cols)))


class CRenderer(Renderer):
    preamble = '#pragma clang diagnostic ignored "-Weverything"\n' + Renderer.preamble  # they would reach the user
    types = {**Renderer.types, dtypes.bool: "_Bool", dtypes.float16: "__fp16"}
    operations = {**Renderer.operations, Ops.SQRT: "__builtin_sqrtf({0})", Ops.RECIPROCAL: "(1/{0})"}
    pragmas = {AxisType.UNROLL: "#pragma unroll 16"}

    def signature(self) -> str:
        return f"__attribute__((no_builtin)) {compilers.CPU_SIGNATURE}"

    def number_parameters(self) -> list[str]:
        """They arrive in an array, since tinygrad passes a CPU program few arguments."""
        for index, number in enumerate(self.program.numbers):
            self.texts[number] = f"(({self.types.get(number.dtype, 'int')})numbers[{index}])"
        return ["const i64* __restrict__ numbers"] if self.program.numbers else []

    def shared_declaration(self) -> str:
        return f"__attribute__((aligned(128))) u8 shared[{self.program.shared_bytes}];"


class Clang(Compiler):
    def compile(self, source: str, target: Target) -> bytes:
        toolchain.require_clang()
        return compilers.for_this_cpu(source)

    def name(self, target: Target) -> str:
        return f"clang ({toolchain.require_clang()})"


FAMILY = Family(
    targets=(Target("cpu", shared_bytes=2**20, multiprocessors=1, lanes=1, registers=2**16),),
    hardware=Hardware(fragment=_whole(FRAGMENT, FRAGMENT)),
    emitter=CPUEmitter,
    rules={**COMMON, Product: _multiply},
    renderer=CRenderer,
    compiler=Clang(),
)
