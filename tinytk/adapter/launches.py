"""Hands tinygrad launches of compiled kernels, which it schedules and captures as it does its own.

tinygrad passes a kernel only Variables, by name, so each of a launch's numbers gets a Variable whose value we supply.
A symbolic number cannot be in the PROGRAM while that is in a Tensor's graph, where @function and the schedule cache
rename Variables. It travels as a one-element tensor instead, and is taken back out of the finished schedule.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from tinygrad import UOp, dtypes, schedule
from tinygrad.dtype import DType
from tinygrad.helpers import all_int
from tinygrad.renderer import Estimates
from tinygrad.uop.ops import KernelInfo, Ops, PatternMatcher, ProgramInfo, UPat, sint, sym_infer

from .programs import Binary

_KEPT_SCHEDULES = 64


class Blocks(Protocol):
    """Counts a launch's blocks from its numbers. It is hashable, and can be pickled."""

    @property
    def fixed(self) -> int | None:
        """The count, if the numbers do not matter."""

    @property
    def fewest(self) -> int:
        """That a GPU will launch: one cluster."""

    def __call__(self, numbers: Sequence[int]) -> int: ...


class _Carried(NamedTuple):
    """A symbolic number, while it is the launch's buffer in this slot."""

    slot: int


@dataclass(frozen=True, repr=False)
class Launch(ProgramInfo):
    binary: Binary = field(kw_only=True, compare=False)
    blocks: Blocks = field(kw_only=True, compare=False)
    numbers: tuple[sint | _Carried, ...] = field(kw_only=True, compare=False)
    identity: str = field(kw_only=True)

    def __repr__(self) -> str:
        return f"{self.name}({self.identity})"

    @functools.cached_property
    def constants(self) -> dict[str, int]:
        pairs = zip(self.vars, self.numbers, strict=True)
        return {variable.expr: number for variable, number in pairs if isinstance(number, int)}

    @functools.cached_property
    def is_symbolic(self) -> bool:
        return not all_int(self.numbers)

    def derived(self, given: dict[str, int]) -> dict[str, int] | None:
        """The values of its Variables, from those of the user's. None if it then has no blocks."""
        if not self.is_symbolic:
            return self.constants
        values = [sym_infer(number, given) for number in self.numbers]  # type: ignore[arg-type]
        named = {variable.expr: value for variable, value in zip(self.vars, values, strict=True)}
        if self.blocks.fixed is not None:
            return named
        return named | {_more_blocks(self.identity): blocks - 1} if (blocks := self.blocks(values)) else None


def launch(
    binary: Binary,
    buffers: Sequence[UOp],
    numbers: Sequence[sint],
    blocks: Blocks,
    bytes_moved: int,
    grad_fxn: Callable[..., Any] | None = None,
    operations: int = 0,
) -> UOp:
    """The CALL, after which the buffers have been written."""
    symbolic = list(dict.fromkeys(number for number in numbers if isinstance(number, UOp)))
    slots = {number: _Carried(len(buffers) + i) for i, number in enumerate(symbolic)}
    carriers = (number.cast(dtypes.int64).reshape(1).clone(buffers[0].device) for number in symbolic)
    listed = tuple(slots[number] if isinstance(number, UOp) else number for number in numbers)
    estimates = Estimates(ops=operations, lds=bytes_moved, mem=bytes_moved)
    return _program(binary, listed, blocks, estimates).call(*buffers, *carriers, grad_fxn=grad_fxn)


def _program(binary: Binary, numbers: tuple[Any, ...], blocks: Blocks, estimates: Estimates) -> UOp:
    names = list(map(_name, numbers))
    identity = hashlib.sha256(binary.key + f"{names} {binary.reads} {hash(blocks)}".encode()).hexdigest()[:32]
    is_known = all_int(numbers) or blocks.fixed is not None
    grid = (blocks(numbers) or blocks.fewest) if is_known else _variable(_more_blocks(identity), dtypes.int32) + 1
    slots = tuple(range(len(binary.writes)))
    info = Launch(
        binary.name,
        (grid, 1, 1),  # type: ignore[arg-type]
        (binary.threads, 1, 1),
        vars=tuple(map(_variable, names, binary.numbers)),
        globals=slots,
        # Without these, a captured graph would run the kernel out of order.
        outs=tuple(slot for slot in slots if binary.writes[slot]),
        ins=tuple(slot for slot in slots if binary.reads[slot]),
        binary=binary,
        blocks=blocks,
        numbers=numbers,
        identity=identity,
    )
    # The schedule binds only the Variables that it finds in a program.
    used = (variable for number in numbers if isinstance(number, UOp) for variable in number.variables())
    sink = UOp.sink(*dict.fromkeys(used), arg=KernelInfo(binary.name, estimates=estimates))
    return UOp(Ops.PROGRAM, src=(sink, *binary.parts), arg=info)


def _name(number: sint | _Carried) -> str:
    """Equal names have equal values, so a graph's launches cannot clash."""
    if isinstance(number, _Carried):
        return f"tinytk_slot{number.slot}"
    return f"tinytk_x{number.key.hex()[:24]}" if isinstance(number, UOp) else f"tinytk_{number}".replace("-", "minus")


def _more_blocks(identity: str) -> str:
    return f"tinytk_blocks{identity}"


@functools.lru_cache(maxsize=1024)
def _variable(name: str, dtype: DType) -> UOp:
    return UOp.variable(name, dtype.min, dtype.max - 1, dtype, param=True)


def _launches(linear: UOp) -> Iterator[Launch]:
    return (info for call in linear.src if call.src and isinstance(info := call.src[0].arg, Launch))


# ---- scheduling ----


def _finish_schedule(linear: UOp) -> UOp | None:
    """Gives each launch its symbolic numbers, and drops the kernels that would have stored them."""
    if not any(launch.numbers for launch in _launches(linear)):
        return None
    _schedules.trim()
    carriers = {buffer for call in linear.src for buffer in _carriers_of(call)}
    if not carriers:
        return None
    writers = {call: call.src[1] for call in linear.src if call.src[0].op is Ops.SINK and call.src[1] in carriers}
    values = {buffer: _stored_by(call.src[0]) for call, buffer in writers.items()}
    return linear.replace(src=tuple(_with_numbers(call, values) for call in linear.src if call not in writers))


def _carriers_of(call: UOp) -> tuple[UOp, ...]:
    info = call.src[0].arg
    return call.src[1 + len(info.globals) :] if isinstance(info, Launch) else ()


def _stored_by(kernel: UOp) -> sint:
    (store,) = (u for u in kernel.toposort() if u.op is Ops.STORE)
    value: sint = store.src[1].ssimplify()  # type: ignore[assignment]
    return value if isinstance(value, UOp) else int(value)


def _with_numbers(call: UOp, values: dict[UOp, sint]) -> UOp:
    if not _carriers_of(call):
        return call
    program, *buffers = call.src
    info: Launch = program.arg
    numbers = tuple(values[buffers[x.slot]] if isinstance(x, _Carried) else x for x in info.numbers)
    finished = _program(info.binary, numbers, info.blocks, program.src[0].arg.estimates)
    return call.replace(src=(finished, *buffers[: len(info.globals)]))


class _Schedules:
    """tinygrad keeps every schedule for ever, and each new length or rate makes another. Ours it keeps for a while."""

    def __init__(self) -> None:
        self._size = 0  # of tinygrad's cache, when it was last trimmed

    def trim(self) -> None:
        cache = schedule.schedule_cache
        if len(cache) < self._size + _KEPT_SCHEDULES:
            return
        ours = [key for key, linear in cache.items() if any(launch.numbers for launch in _launches(linear))]
        for key in ours[:-_KEPT_SCHEDULES]:
            del cache[key]
        self._size = len(cache)


_schedules = _Schedules()
_scheduling = [(UPat(Ops.LINEAR, name="linear"), _finish_schedule)]
schedule.pm_copy_from_store = PatternMatcher(_scheduling) + schedule.pm_copy_from_store
