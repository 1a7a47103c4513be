"""Prints a program as C. A family's subclass supplies its dialect."""

from __future__ import annotations

import itertools
import math
import os
from collections import Counter
from collections.abc import Iterator
from typing import ClassVar

from tinygrad import UOp, dtypes
from tinygrad.dtype import AddrSpace, DType
from tinygrad.uop.ops import AxisType, Ops

from ..errors import Location
from ..ir.program import Program, Step
from ..ir.target import Target
from ..ir.uops import NAMED

_FREE = (*NAMED, Ops.CONST, Ops.SPECIAL, Ops.INDEX)  # not worth a temporary
_INFIX = {
    **{Ops.ADD: "+", Ops.SUB: "-", Ops.MUL: "*", Ops.CDIV: "/", Ops.CMOD: "%", Ops.SHL: "<<", Ops.SHR: ">>"},
    **{Ops.AND: "&", Ops.OR: "|", Ops.XOR: "^", Ops.CMPLT: "<", Ops.CMPEQ: "=="},
}
_SUFFIXES = {dtypes.float32: "f", dtypes.uint32: "u", dtypes.int64: "ll", dtypes.uint64: "ull"}
_BEYOND_FLOAT32 = 2.0**128 - 2.0**103  # the least size that rounds to infinity


class Renderer:
    preamble: ClassVar[str] = (
        "typedef unsigned char u8; typedef unsigned short u16; typedef unsigned int u32;\n"
        "typedef unsigned long long u64; typedef signed char i8; typedef short i16; typedef long long i64;\n"
    )
    types: ClassVar[dict[DType, str]] = {
        dtypes.uint8: "u8",
        dtypes.uint16: "u16",
        dtypes.uint32: "u32",
        dtypes.uint64: "u64",
        dtypes.int8: "i8",
        dtypes.int16: "i16",
        dtypes.int64: "i64",
        dtypes.bool: "bool",
    }
    # Each operation's text, with {n} for operand n.
    operations: ClassVar[dict[Ops, str]] = {
        **{op: f"({{0}}{symbol}{{1}})" for op, symbol in _INFIX.items()},
        Ops.NEG: "(-{0})",
        Ops.WHERE: "({0}?{1}:{2})",
        Ops.MAX: "__builtin_fmaxf({0},{1})",
    }
    pragmas: ClassVar[dict[AxisType, str]] = {
        AxisType.LOOP: "#pragma unroll 1",
        AxisType.UNROLL: "#pragma unroll",
        AxisType.UPCAST: "#pragma unroll",
    }
    written_out: ClassVar[int] = 0  # an innermost unrolled loop of up to this many turns is printed as that many bodies
    builtins: ClassVar[dict[str, str]] = {}
    barrier: ClassVar[str]
    infinity: ClassVar[str] = "__builtin_inff()"
    nan: ClassVar[str] = '__builtin_nanf("")'

    def __init__(self, program: Program, target: Target):
        self.program, self.target = program, target
        self.texts = {param: f"{param.tag}_" for param in program.params}
        self._numbers = itertools.count()
        self._vectors: dict[str, str] = {}
        self._line: Location | None = None

    def source(self) -> str:
        program = self.program
        # A compiler takes restricted inputs never to change, and would load them before an early kernel's wait.
        pointer = "u8*" if program.is_early else "u8* __restrict__"
        params = [f"{'' if p in program.written else 'const '}{pointer} {self.texts[p]}" for p in program.params]
        header = f"{self.signature()} {program.name}({', '.join(params + self.number_parameters())}) {{"
        body = [self.shared_declaration()] if program.shared else []
        for memory, offset in program.shared.items():
            body.append(f"u8* const {self._name(memory, memory.tag)} = shared + {offset};")
        body += self._steps(program.steps)
        return "\n".join([self.preamble, *self._vectors.values(), header, *(f"  {line}" for line in body), "}\n"])

    # ---- the dialect ----

    def signature(self) -> str:
        raise NotImplementedError

    def shared_declaration(self) -> str:
        raise NotImplementedError

    def number_parameters(self) -> list[str]:
        return [f"{self._type(number.dtype)} {self._name(number, number.tag)}" for number in self.program.numbers]

    def vector_definition(self, name: str, element: str, count: int, size: int) -> str:
        return f"typedef {element} {name} __attribute__((ext_vector_type({count}), may_alias));"

    def vector(self, name: str, values: list[str]) -> str:
        return f"({name}){{{', '.join(values)}}}"

    def lane(self, vector: str, index: int) -> str:
        return f"{vector}[{index}]"

    def bitcast(self, name: str, value: str) -> str:
        return f"__builtin_bit_cast({name}, {value})"

    def text(self, u: UOp) -> str:
        """Of an expression or a store whose operands are in `texts`."""
        operands = [self.texts[source] for source in u.src] if u.op is not Ops.SPECIAL else []
        match u.op:
            case Ops.SPECIAL:
                return self.builtins[u.arg]
            case Ops.CONST:
                return self._literal(u)
            case Ops.INDEX if u.src[0].op is Ops.LOAD:
                return self.lane(operands[0], u.src[1].val)
            case Ops.INDEX:
                return f"({operands[0]}+{operands[1]})"
            case Ops.LOAD:
                return self._access(u.src[0], u.dtype, u.arg)
            case Ops.STORE:
                dtype, values = u.src[1].dtype, operands[1:]
                value = values[0] if len(values) == 1 else self.vector(self._type(dtype, len(values)), values)
                return f"{self._access(u.src[0], dtype, len(values))} = {value};"
            case Ops.CAST:
                return f"(({self._type(u.dtype)}){operands[0]})"
            case Ops.BITCAST:
                return self.bitcast(self._type(u.dtype), f"({self._type(u.src[0].dtype)}){operands[0]}")
            case Ops.CUSTOM:
                return str(u.arg.format(*operands))
            case Ops.BARRIER:
                return self.barrier
        return self.operations[u.op].format(*operands)

    # ---- steps ----

    def _steps(self, steps: list[Step]) -> Iterator[str]:
        for step in steps:
            u = step.uop
            if u.op in (Ops.RANGE, Ops.IF) and not step.body:
                continue
            if step.where != self._line:
                self._line = step.where
                yield f"// {os.path.basename(step.where.file)}:{step.where.line}"
            if u.op is Ops.BUFFER:
                yield f"{self._type(u.dtype)} {self._name(u, u.tag)}[{u.max_numel()}];"
                continue
            if u.op is Ops.RANGE and self._is_written_out(step):
                for turn in range(u.src[0].val):
                    self.texts[u] = str(turn)
                    yield from self._steps(step.body)
                continue
            yield from self._operands(u)
            if u.op in (Ops.RANGE, Ops.IF):
                yield from self._header(u, step.going)
                yield from (f"  {line}" for line in self._steps(step.body))
                yield "}"
            else:
                yield " ".join(map(self.text, u.src if u.op is Ops.GROUP else (u,)))

    def _is_written_out(self, loop: Step) -> bool:
        count, kind = loop.uop.src[0], loop.uop.arg[-1]
        is_short = kind is not AxisType.LOOP and count.op is Ops.CONST and count.val <= self.written_out
        return is_short and not any(step.uop.op is Ops.RANGE for step in loop.body)

    def _header(self, u: UOp, going: UOp | None) -> Iterator[str]:
        if u.op is Ops.IF:
            yield f"if ({self.texts[u.src[0]]}) {{"
            return
        if u.arg[-1] in self.pragmas:
            yield self.pragmas[u.arg[-1]]
        index = self._name(u, "i")
        further = "" if going is None else f" && {self.texts[going.src[0].src[0]]}[0]"
        yield f"for (int {index} = 0; {index} < {self.texts[u.src[0]]}{further}; {index}++) {{"

    def _operands(self, root: UOp) -> Iterator[str]:
        """Prints all under a step afresh, since registers may have changed. What it uses twice gets a temporary."""
        nodes = root.toposort(lambda u: u is root or u.op not in NAMED)
        uses = Counter(source for u in nodes for source in u.src)
        before_any_store = {value for store in root.src for value in store.src[1:]} if root.op is Ops.GROUP else set()
        for u in nodes:
            if u is root or u.op is Ops.STORE:
                continue
            self.texts[u] = text = self.text(u)
            is_free = u.op in _FREE or u.dtype == dtypes.float16  # which not every dialect can name
            reads_register = u.op is Ops.LOAD and _in_registers(u.src[0])
            if not is_free and (u in before_any_store or (uses[u] > 1 and not reads_register)):
                yield f"const {self._type(u.dtype, u.arg if u.op is Ops.LOAD else 1)} {self._name(u, 't')} = {text};"

    def _access(self, pointer: UOp, dtype: DType, count: int) -> str:
        memory, index = pointer.src
        if _in_registers(pointer):
            return f"{self.texts[memory]}[{self.texts[index]}]"
        return f"(*({self._type(dtype, count)}*){self.texts[pointer]})"

    def _literal(self, u: UOp) -> str:
        if u.dtype == dtypes.bool:
            return str(int(u.val))
        if u.dtype == dtypes.int64 and u.val == dtypes.int64.min:  # whose size is no int64
            return f"({u.val + 1}ll-1)"
        if math.isnan(u.val):
            return self.nan
        if abs(u.val) >= _BEYOND_FLOAT32:
            size = self.infinity
        else:
            size = f"{abs(float(u.val) if u.dtype == dtypes.float32 else int(u.val))}{_SUFFIXES.get(u.dtype, '')}"
        return f"(-{size})" if math.copysign(1, u.val) < 0 else size

    def _type(self, dtype: DType, count: int = 1) -> str:
        element = self.types.get(dtype, dtype.name)
        if count == 1:
            return element
        name = f"{element}x{count}"
        self._vectors[name] = self.vector_definition(name, element, count, count * dtype.itemsize)
        return name

    def _name(self, u: UOp, prefix: str) -> str:
        self.texts[u] = f"{prefix}_{next(self._numbers)}"
        return self.texts[u]


def _in_registers(pointer: UOp) -> bool:
    return bool(pointer.src[0].arg.addrspace is AddrSpace.REG)
