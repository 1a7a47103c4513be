"""Prints a statement list as C. Expressions are printed by tinygrad's own rules."""
from __future__ import annotations

import itertools
import os
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar

from tinygrad import dtypes
from tinygrad.dtype import AddrSpace, DType
from tinygrad.renderer.cstyle import CStyleLanguage
from tinygrad.uop.ops import AxisType, GroupOp, Ops, UOp

from ..errors import Location
from ..trace import Program, Statement

if TYPE_CHECKING:
    from .base import Target

_NAMED = (Ops.PARAM, Ops.BUFFER, Ops.RANGE)
_FREE = (*_NAMED, Ops.CONST, Ops.SPECIAL, Ops.INDEX)  # not worth a temporary


class Renderer(CStyleLanguage):
    type_map = {dtypes.uint8: "u8", dtypes.uint16: "u16", dtypes.uint32: "u32", dtypes.int64: "i64", dtypes.bool: "bool"}
    preamble: ClassVar[str] = "typedef unsigned char u8; typedef unsigned short u16; typedef unsigned int u32; typedef long long i64;\n"
    builtins: ClassVar[dict[str, str]] = {}
    unroll: ClassVar[dict[AxisType, str]] = {AxisType.LOOP: "#pragma unroll 1", AxisType.UNROLL: "#pragma unroll",
                                             AxisType.UPCAST: "#pragma unroll"}
    infinity, nan = "__builtin_inff()", '__builtin_nanf("")'

    def __init__(self, program: Program, target: Target):
        self.kernel_target = target
        self.program, self.r, self._numbers = program, {}, itertools.count()
        self._vectors: dict[str, str] = {}
        self._line: Location | None = None

    def signature(self) -> str:
        raise NotImplementedError

    def shared_declaration(self) -> str:
        raise NotImplementedError

    def vector_definition(self, name: str, element: str, count: int, size: int) -> str:
        return f"typedef {element} {name} __attribute__((ext_vector_type({count}), may_alias));"

    def lane(self, vector: str, index: int) -> str:
        return f"{vector}[{index}]"

    def render_type(self, u: UOp) -> str:
        return self._type(u.dtype, u.arg if u.op is Ops.LOAD else 1)

    def source(self) -> str:
        program = self.program
        self.r = {param: f"{param.tag}_" for param in program.params}
        params = [f"{'' if p in program.written else 'const '}u8* __restrict__ {self[p]}" for p in program.params]
        body = [self.shared_declaration()] if program.shared else []
        for memory, offset in program.shared.items():
            body.append(f"u8* const {self._name(memory, memory.tag)} = shared + {offset};")
        body += self._statements(program.statements)
        return "\n".join([self.preamble, *self._vectors.values(), f"{self.signature()} {program.name}({', '.join(params)}) {{",
                          *(f"  {line}" for line in body), "}\n"])

    def _type(self, dtype: DType, count: int = 1) -> str:
        element = self.type_map.get(dtype, dtype.name)
        if count == 1:
            return element
        name = f"{element}x{count}"
        self._vectors[name] = self.vector_definition(name, element, count, count * dtype.itemsize)
        return name

    def _name(self, u: UOp, prefix: str) -> str:
        self.r[u] = f"{prefix}_{next(self._numbers)}"
        return self.r[u]

    def _statements(self, statements: list[Statement]) -> Iterator[str]:
        for statement in statements:
            u = statement.uop
            if u.op in (Ops.RANGE, Ops.IF) and not statement.body:
                continue
            if statement.where != self._line:
                self._line = statement.where
                yield f"// {os.path.basename(statement.where.file)}:{statement.where.line}"
            if u.op is Ops.BUFFER:
                yield f"{self._type(u.dtype)} {self._name(u, u.tag)}[{u.max_numel()}];"
                continue
            yield from self._operands(u)
            if u.op is Ops.RANGE:
                index = self._name(u, "i")
                yield from filter(None, [self.unroll.get(u.arg[-1])])
                yield f"for (int {index} = 0; {index} < {self[u.src[0]]}; {index}++) {{"
            else:
                yield " ".join(self._text(part) for part in (u.src if u.op is Ops.GROUP else (u,)))
            if u.op in (Ops.RANGE, Ops.IF):
                yield from (f"  {line}" for line in self._statements(statement.body))
                yield "}"

    def _operands(self, root: UOp) -> Iterator[str]:
        """Prints everything under a statement afresh, since registers may have changed. What it uses twice gets a temporary."""
        nodes = [u for u in root.toposort(lambda u: u is root or u.op not in _NAMED) if u is not root and u.op is not Ops.STORE]
        uses = Counter(source for u in (*nodes, root, *(root.src if root.op is Ops.GROUP else ())) for source in u.src)
        before_any_store = {value for store in root.src for value in store.src[1:]} if root.op is Ops.GROUP else set()
        for u in nodes:
            self.r[u] = text = self._text(u)
            reads_register = u.op is Ops.LOAD and _in_registers(u.src[0])
            if u.op not in _FREE and (u in before_any_store or (uses[u] > 1 and not reads_register)):
                yield f"const {self.render_type(u)} {self._name(u, 't')} = {text};"

    def _access(self, pointer: UOp, dtype: DType, count: int) -> str:
        memory, index = pointer.src
        return f"{self[memory]}[{self[index]}]" if _in_registers(pointer) else f"(*({self._type(dtype, count)}*){self[pointer]})"

    def _text(self, u: UOp) -> str:
        if u.op is Ops.SPECIAL:
            return self.builtins[u.arg]
        if u.op is Ops.LOAD:
            return self._access(u.src[0], u.dtype, u.arg)
        if u.op is Ops.INDEX:
            return self.lane(self[u.src[0]], u.src[1].val) if u.src[0].op is Ops.LOAD else f"({self[u.src[0]]}+{self[u.src[1]]})"
        if u.op is Ops.STORE:
            target, *values = u.src
            value = self[values[0]] if len(values) == 1 else self.vector(self._type(values[0].dtype, len(values)), [self[v] for v in values])
            return f"{self._access(target, values[0].dtype, len(values))} = {value};"
        if u.op is Ops.CAST:
            return f"(({self._type(u.dtype)}){self[u.src[0]]})"
        if u.op is Ops.BITCAST:
            return self.bitcast(self._type(u.dtype), f"({self._type(u.src[0].dtype)}){self[u.src[0]]}")
        if u.op is Ops.CUSTOM:
            return str(u.arg.format(*(self[source] for source in u.src)))
        if u.op is Ops.CONST:
            literal = f"{u.val}ll" if u.dtype == dtypes.int64 else self._by_tinygrad(UOp.cconst(u.val, u.dtype))
            return f"({literal})" if literal.startswith("-") else literal
        if u.op in GroupOp.ALU:  # not by tinygrad's rule, which drops the parentheses from a + (b + c)
            text = self.code_for_op[u.op](*(self[source] for source in u.src), u.dtype)
            return f"({text})" if u.op is Ops.NEG else str(text)
        return self._by_tinygrad(u)

    def _by_tinygrad(self, u: UOp) -> str:
        text: Any = self.string_rewrite.rewrite(u, ctx=self)
        assert text is not None, f"no rule prints {u.op}"
        return str(text)

    def vector(self, name: str, values: list[str]) -> str:
        return f"({name}){{{', '.join(values)}}}"

    def bitcast(self, name: str, value: str) -> str:
        return f"__builtin_bit_cast({name}, {value})"


def _in_registers(pointer: UOp) -> bool:
    return bool(pointer.src[0].arg.addrspace is AddrSpace.REG)
