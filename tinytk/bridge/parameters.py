"""What a kernel's function is given in place of the call's tensors and numbers."""

from __future__ import annotations

import re

from tinygrad import UOp, dtypes
from tinygrad.dtype import AddrSpace

from ..ir import uops
from ..ir.scalar import INT32, Int, Scalar
from ..ir.tensors import Parameter
from ..language.global_memory import Global, whole_tensor
from .numbers import Argument, Number, Size
from .specialisation import Specialisation


class Parameters:
    def __init__(self, kernel: Specialisation):
        self.tensors: list[Parameter] = []
        self.numbers: dict[int, UOp] = {}  # by slot
        self.by_path: dict[str, Global | Scalar] = {x.name: self._window(x) for x in kernel.tensors}
        self.by_path |= {path: self._scalar(identifier(path), number) for path, number in kernel.scalars}

    def _window(self, argument: Argument) -> Global:
        name = identifier(argument.name)
        shape = [self._size(f"{name}_size{axis}", x) for axis, x in enumerate(argument.shape)]
        strides = [self._size(f"{name}_stride{axis}", x) for axis, x in enumerate(argument.strides)]
        lengths = [self._scalar(f"{name}_size{axis}", x) if x else None for axis, x in enumerate(argument.lengths)]
        memory = uops.buffer(name, 1, dtypes.uint8, AddrSpace.GLOBAL)
        offset = self._size(f"{name}_offset", argument.offset)
        self.tensors.append(Parameter(argument.name, memory, argument.dtype, offset, argument.written))
        return whole_tensor(self.tensors[-1], shape, strides, lengths)

    def _size(self, name: str, size: Size) -> Int:
        return self._scalar(name, size) if isinstance(size, Number) else size

    def _scalar(self, name: str, number: Number) -> Scalar:
        passed_as = dtypes.int32 if number.high <= INT32[1] else dtypes.int64
        value = self.numbers.setdefault(number.slot, uops.number(name, number.slot, passed_as))
        if number.dtype == dtypes.float32:
            return Scalar(uops.bitcast(value, dtypes.float32))
        integer = Scalar(value, number.low, number.high, number.multiple)
        return integer != 0 if number.dtype == dtypes.bool else integer


def identifier(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]", lambda match: f"_{ord(match[0]):x}", name.replace(".", "__"))
