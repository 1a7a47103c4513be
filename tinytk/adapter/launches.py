"""Hands tinygrad launches of compiled kernels, which it schedules, captures and runs as it does its own.

tinygrad passes a kernel only Variables, by name, so each of a launch's numbers gets a Variable whose value we supply.
A symbolic number cannot be in the PROGRAM while that is in a Tensor's graph, where @function and the schedule cache
rename Variables. It travels as a one-element tensor instead, and is taken back out of the finished schedule.
"""

from __future__ import annotations

import functools
import hashlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from tinygrad import UOp, dtypes, schedule
from tinygrad.dtype import DType
from tinygrad.engine import jit, realize
from tinygrad.helpers import all_int
from tinygrad.renderer import Estimates
from tinygrad.uop.ops import KernelInfo, Ops, PatternMatcher, ProgramInfo, UPat, sint, sym_infer

from .programs import Binary, loaded

Blocks: TypeAlias = Callable[[Sequence[int]], int]  # from a launch's numbers; hashable, and it can be pickled
_KEPT_SCHEDULES = 64


class _Carried(NamedTuple):
    """A symbolic number, while it is the launch's buffer in this slot."""

    slot: int


@dataclass(frozen=True, repr=False)
class _Launch(ProgramInfo):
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

    @property
    def is_symbolic(self) -> bool:
        return not all_int(self.numbers)

    def launch_dims(self, var_vals: dict[str, int]) -> Any:
        """A CUDA graph is built from the kernels' own Variables alone, and given the rest at each replay."""
        return super().launch_dims({_more_blocks(self.identity): 0} | var_vals)

    def derived(self, given: dict[str, int]) -> dict[str, int] | None:
        """The values of its Variables, from those of the user's. None if it then has no blocks."""
        if not self.is_symbolic:
            return self.constants
        values = [sym_infer(number, given) for number in self.numbers]  # type: ignore[arg-type]
        named = {variable.expr: value for variable, value in zip(self.vars, values, strict=True)}
        return named | {_more_blocks(self.identity): blocks - 1} if (blocks := self.blocks(values)) else None


def launch(
    binary: Binary,
    buffers: Sequence[UOp],
    numbers: Sequence[sint],
    blocks: Blocks,
    bytes_moved: int,
    grad_fxn: Callable[..., Any] | None = None,
) -> UOp:
    """The CALL, after which the buffers have been written."""
    symbolic = list(dict.fromkeys(number for number in numbers if isinstance(number, UOp)))
    slots = {number: _Carried(len(buffers) + i) for i, number in enumerate(symbolic)}
    carriers = (number.cast(dtypes.int64).reshape(1).clone(buffers[0].device) for number in symbolic)
    listed = tuple(slots[number] if isinstance(number, UOp) else number for number in numbers)
    estimates = Estimates(lds=bytes_moved, mem=bytes_moved)
    return _program(binary, listed, blocks, estimates).call(*buffers, *carriers, grad_fxn=grad_fxn)


def _program(binary: Binary, numbers: tuple[Any, ...], blocks: Blocks, estimates: Estimates) -> UOp:
    names = list(map(_name, numbers))
    identity = hashlib.sha256(binary.key + f"{names} {binary.reads} {hash(blocks)}".encode()).hexdigest()[:32]
    grid = max(blocks(numbers), 1) if all_int(numbers) else _variable(_more_blocks(identity), dtypes.int32) + 1
    slots = tuple(range(len(binary.writes)))
    info = _Launch(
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


def _launches(linear: UOp) -> Iterator[_Launch]:
    return (info for call in linear.src if call.src and isinstance(info := call.src[0].arg, _Launch))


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
    return call.src[1 + len(info.globals) :] if isinstance(info, _Launch) else ()


def _stored_by(kernel: UOp) -> sint:
    (store,) = (u for u in kernel.toposort() if u.op is Ops.STORE)
    value: sint = store.src[1].ssimplify()  # type: ignore[assignment]
    return value if isinstance(value, UOp) else int(value)


def _with_numbers(call: UOp, values: dict[UOp, sint]) -> UOp:
    if not _carriers_of(call):
        return call
    program, *buffers = call.src
    info: _Launch = program.arg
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


# ---- running ----


class _Graph:
    """Even a launch that does nothing takes a microsecond, so each set of such launches gets a graph without them."""

    def __init__(self, graph: UOp):
        self.symbolic = list(dict.fromkeys(each for each in _launches(graph.src[0]) if each.is_symbolic))
        self._pruned: dict[frozenset[str], UOp] = {}

    def without(self, graph: UOp, idle: frozenset[str]) -> UOp:
        if idle and idle not in self._pruned:
            calls = (call for call in graph.src[0].src if getattr(call.src[0].arg, "identity", None) not in idle)
            self._pruned[idle] = graph.replace(src=(graph.src[0].replace(src=tuple(calls)),))
        return self._pruned.get(idle, graph)


_graphs: weakref.WeakKeyDictionary[UOp, _Graph] = weakref.WeakKeyDictionary()
_tinygrads_runtime, _tinygrads_unwrap = realize.get_runtime, realize.unwrap_multi


def _runtime(device: str, program: UOp, cache: bool = True) -> Any:
    """tinygrad would load the binary again for each set of numbers."""
    is_ours = isinstance(program.arg, _Launch)
    return loaded(program.arg.binary, device) if is_ours else _tinygrads_runtime(device, program, cache)


def _unwrap_with_constants(call: UOp, resolved: list[UOp]) -> Iterator[tuple[Any, dict[str, int]]]:
    """A graph sets a device's own Variables once, and all others at every replay."""
    constants = info.constants if isinstance(info := call.src[0].arg, _Launch) else {}
    return ((buffers, own | constants) for buffers, own in _tinygrads_unwrap(call, resolved))


def _run_kernel(ctx: realize.ExecContext, call: UOp, ast: UOp) -> list[float | None] | None:
    if not isinstance(ast.arg, _Launch):
        return None
    values = ast.arg.derived(ctx.var_vals)
    return [] if values is None else realize.exec_kernel(_extended(ctx, [values]), call, ast)


def _run_graph(ctx: realize.ExecContext, call: UOp, ast: UOp) -> list[float | None] | None:
    if ast not in _graphs:
        _graphs[ast] = _Graph(ast)
    if not (derived := {each.identity: each.derived(ctx.var_vals) for each in _graphs[ast].symbolic}):
        return None
    realize.get_graph_runtime(ast, ctx.input_uops)  # tinygrad takes its statistics from the whole graph
    graph = _graphs[ast].without(ast, frozenset(identity for identity, values in derived.items() if values is None))
    return realize.exec_graph(_extended(ctx, filter(None, derived.values())), call, graph) if graph.src[0].src else []


def _extended(context: realize.ExecContext, more: Iterable[dict[str, int]]) -> realize.ExecContext:
    values = {name: value for each in (context.var_vals, *more) for name, value in each.items()}
    fields: dict[str, Any] = vars(context) | {"var_vals": values}
    return realize.ExecContext(**fields)


def _call_of(target: UPat) -> UPat:
    return UPat(Ops.CALL, src=(target,), name="call", allow_any_len=True)


realize.get_runtime = jit.get_runtime = _runtime  # type: ignore[assignment]
jit.unwrap_multi = _unwrap_with_constants
_running = [
    (_call_of(UPat(Ops.PROGRAM, name="ast")), _run_kernel),
    (_call_of(UPat(Ops.CUSTOM_FUNCTION, arg="graph", name="ast")), _run_graph),
]
realize.pm_exec = PatternMatcher(_running) + realize.pm_exec
_scheduling = [(UPat(Ops.LINEAR, name="linear"), _finish_schedule)]
schedule.pm_copy_from_store = PatternMatcher(_scheduling) + schedule.pm_copy_from_store
