"""A record as text, for people and for tests."""

from __future__ import annotations

import dataclasses
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from tinygrad import UOp
from tinygrad.dtype import AddrSpace, DType
from tinygrad.uop.ops import Ops

from .planned import Reserve
from .record import Record
from .scalar import Scalar, expression, known
from .shared import Allocation
from .statements import Declare, Nested, Statement
from .tensors import GlobalWindow, Interval, Parameter
from .tiles import Queue, Registers, SharedBuffer, SharedWindow
from .variables import Function

_SYMBOLS = {
    **{Ops.ADD: "+", Ops.SUB: "-", Ops.MUL: "*", Ops.CDIV: "/", Ops.CMOD: "%", Ops.SHL: "<<", Ops.SHR: ">>"},
    **{Ops.AND: "&", Ops.OR: "|", Ops.XOR: "^", Ops.CMPLT: "<", Ops.CMPEQ: "=="},
}
_PREFIXES: dict[type, str] = {Registers: "r", SharedBuffer: "s", Queue: "queue"}
_LONGEST_SHARED = 80  # characters; a longer expression gets a name at its first use


def as_text(record: Record) -> str:
    title = f"{record.name}(blocks={record.blocks}, warps={record.warps}, shared_bytes={record.shared_bytes})"
    return "\n".join([title, *Printer(record).lines(record.body)]) + "\n"


class Printer:
    """Names values in order of appearance, after those that are `known`."""

    def __init__(self, record: Record | None = None, known: Iterable[object] = ()):
        self._record = record
        self._names: dict[object, str] = {}
        self._counts: Counter[str] = Counter()
        for value in known:
            self._name(value, "outer")

    def lines(self, statements: Sequence[Statement], indent: str = "  ") -> Iterator[str]:
        for statement in statements:
            place = f"{os.path.basename(statement.where.file)}:{statement.where.line}"
            yield f"{indent}{type(statement).__name__}({self._fields(statement)}){self._decided(statement)}  # {place}"
            if isinstance(statement, Nested):
                yield from self.lines(statement.body, indent + "  ")

    def _fields(self, value: object) -> str:
        assert dataclasses.is_dataclass(value)
        shown = []
        for field in dataclasses.fields(value):
            member = getattr(value, field.name)
            if not field.kw_only and member is not field.default:
                is_flag = isinstance(member, int | float | str) or field.default is not dataclasses.MISSING
                shown.append(f"{field.name}={self._text(member)}" if is_flag else self._text(member))
        return ", ".join(shown)

    def _decided(self, statement: Statement) -> str:
        """What the passes have so far decided about the value that `statement` declares."""
        record = self._record
        if record is not None and isinstance(statement, Declare) and statement.tile in record.formats:
            return f" as {record.formats[statement.tile]}"
        if record is not None and isinstance(statement, Reserve) and statement.allocation in record.offsets:
            return f" at {record.offsets[statement.allocation]}"
        return ""

    def _name(self, value: object, prefix: str) -> str:
        self._names[value] = f"{prefix}{self._counts[prefix]}"
        self._counts[prefix] += 1
        return self._names[value]

    def _text(self, value: object) -> str:
        match value:
            case Scalar():
                return self._expression(expression(value))
            case UOp():
                return self._expression(value)
            case Registers() | SharedBuffer() | Queue():
                return self._names.get(value) or self._introduced(value)
            case Parameter():
                return value.name
            case GlobalWindow():
                picked = "".join(f"[{self._text(axis)}]" for axis in value.picked)
                casts = "".join(f".cast({dtype.name})" for dtype in value.casts)
                return f"{value.tensor.name}{picked}[{', '.join(map(self._text, value.axes))}]{casts}"
            case Interval():
                is_cut = known(value.low) != 0 or not known(value.high == value.extent)
                limits = f" in {self._text(value.low)}:{self._text(value.high)}" if is_cut else ""
                along = self._text(value.stride if value.position is None else value.position)
                return f"{self._text(value.start)} +{value.size} by {along}{limits}"
            case SharedWindow():
                return self._shared(value)
            case Function():
                return f"{self._text(value.parameters)} -> {', '.join(map(self._text, value.results))}"
            case Allocation():
                return f"{value.size} bytes" + ", reusable" * value.reusable
            case DType():
                return value.name
            case tuple():
                return f"({', '.join(map(self._text, value))})"
        return f"{type(value).__name__}({self._fields(value)})" if dataclasses.is_dataclass(value) else repr(value)

    def _introduced(self, value: Registers | SharedBuffer | Queue) -> str:
        name = self._name(value, _PREFIXES[type(value)])
        if isinstance(value, Queue):
            return f"{name}: {self._fields(value)}"
        return f"{name}: {value.dtype.name}[{value.shape[0]}, {value.shape[1]}] by {value.warps} warps"

    def _shared(self, window: SharedWindow) -> str:
        text = self._text(window.buffer)
        if known(window.copy) is None:
            text += f"[{self._text(window.copy)}]"
        if window.size != window.buffer.shape or any(known(start) != 0 for start in window.corner):
            spans = (f"{self._text(start)} +{size}" for start, size in zip(window.corner, window.size, strict=True))
            text += f"[{', '.join(spans)}]"
        return text + ".T" * window.transposed

    def _expression(self, u: UOp) -> str:
        if u in self._names:
            return self._names[u]
        if u.op is Ops.CONST:
            return str(u.val)
        if u.op in (Ops.SPECIAL, Ops.PARAM):
            return str(u.tag or "block")
        if u.op is Ops.RANGE:
            return f"{self._name(u, 'i')} < {self._expression(u.src[0])}"
        if u.op is Ops.BUFFER:
            return self._name(u, u.tag)
        if u.op is Ops.LOAD and (register := u.src[0].src[0]).arg.addrspace is AddrSpace.REG:
            return self._names.get(register) or self._name(register, register.tag)
        operands = [self._expression(source) for source in u.src]
        if u.op in _SYMBOLS:
            text = f"({operands[0]} {_SYMBOLS[u.op]} {operands[1]})"
        else:
            text = f"{u.dtype.name if u.op is Ops.CAST else u.op.name.lower()}({', '.join(operands)})"
        return text if len(text) <= _LONGEST_SHARED else f"({self._name(u, 't')} := {text})"
