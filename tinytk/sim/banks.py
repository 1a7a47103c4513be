"""Finds bank conflicts, from the addresses of the first warp in the first turn of every loop."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from tinygrad import UOp, dtypes
from tinygrad.uop.ops import Ops

from ..ir.program import Program, Step
from .numbers import ARITHMETIC, NUMPY, Array

_BANK_BYTES, _USUAL_BANKS, _MOST_LANES = 4, 32, 32
# The instructions that take an address from each lane: the bytes there, and whether they write them.
_INSTRUCTIONS = {
    "load_matrices": (16, False),
    "store_matrices": (16, True),
    "copy_async": (16, True),
    "ds_read_b64": (8, False),
    "ds_read_b64_tr_b16": (8, False),
}


class Conflict(NamedTuple):
    line: str  # the author's
    is_write: bool
    lane_bytes: int
    ways: int  # how many times as long the access takes


def conflicts(program: Program, lanes: int, wide_read_banks: int) -> list[Conflict]:
    """The banks serve as many consecutive lanes at once as can fill them, and at most 32."""
    found = []
    for step, offsets, width, is_write in _Warp(program, lanes).accesses(program.steps):
        banks = wide_read_banks if width >= 8 and not is_write else _USUAL_BANKS
        together = offsets.reshape(-1, min(banks * _BANK_BYTES // width, _MOST_LANES, lanes))
        words = (np.unique((each[:, None] + np.arange(width)) // _BANK_BYTES) for each in together)
        if (ways := max(int(np.bincount(each % banks).max()) for each in words)) > 1:
            found.append(Conflict(str(step.where), is_write, width, ways))
    return list(dict.fromkeys(found))


class _Warp:
    """Whatever is not known before a launch counts as 0."""

    def __init__(self, program: Program, lanes: int):
        self._shared, self._lanes = program.shared, np.arange(lanes, dtype=np.int32)
        self._variables: dict[UOp, Array] = {}

    def accesses(self, steps: list[Step]) -> Iterator[tuple[Step, Array, int, bool]]:
        for step in steps:
            for u in step.uop.toposort():
                for pointer, width, is_write in _accessed(u):
                    if pointer.src[0] in self._shared:
                        yield step, self._value(pointer.src[1]) + 0 * self._lanes, width, is_write
                if u.op is Ops.STORE and u.src[0].src[0].max_numel() == 1 and dtypes.is_int(u.src[1].dtype):
                    self._variables[u.src[0].src[0]] = self._value(u.src[1])
            yield from self.accesses(step.body)

    def _value(self, root: UOp) -> Array:
        values: dict[UOp, Array] = {}
        for u in root.toposort(lambda u: u.op not in (Ops.INDEX, Ops.BUFFER, Ops.PARAM, Ops.RANGE)):
            zero = np.zeros(1, NUMPY[u.dtype])
            operands = [values.get(source, zero) for source in u.src]
            if u.op is Ops.SPECIAL:
                values[u] = self._lanes if u.arg == "lidx0" else zero
            elif u.op is Ops.LOAD:
                values[u] = self._variables.get(u.src[0].src[0], zero)
            elif u.op is Ops.CONST:
                values[u] = np.array([u.val]).astype(zero.dtype)
            else:  # an instruction inside an address only hides its operand from the compiler
                with np.errstate(all="ignore"):
                    values[u] = (ARITHMETIC[u.op](*operands) if u.op in ARITHMETIC else operands[0]).astype(zero.dtype)
        return values.get(root, np.zeros(1, np.int32))


def _accessed(u: UOp) -> list[tuple[UOp, int, bool]]:
    if u.op is Ops.LOAD:
        return [(u.src[0], u.dtype.itemsize * u.arg, False)]
    if u.op is Ops.STORE:
        return [(u.src[0], sum(value.dtype.itemsize for value in u.src[1:]), True)]
    if u.op is Ops.CUSTOM and u.arg.name in _INSTRUCTIONS:
        return [(source, *_INSTRUCTIONS[u.arg.name]) for source in u.src if source.op is Ops.INDEX]
    return []
