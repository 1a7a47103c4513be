"""Runs our launches, alone and in graphs: each gets its numbers, and one that has no blocks is left out."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from tinygrad import UOp
from tinygrad.engine import jit, realize
from tinygrad.uop.ops import Ops, PatternMatcher, ProgramInfo, UPat, sym_infer

from . import chains
from .launches import Launch
from .programs import loaded

Values = dict[str, int]

_tinygrads_runtime, _tinygrads_unwrap = realize.get_runtime, realize.unwrap_multi


def _runtime(device: str, program: UOp, cache: bool = True) -> Any:
    """tinygrad would load the binary again for each set of numbers."""
    is_ours = isinstance(program.arg, Launch)
    return loaded(program.arg.binary, device) if is_ours else _tinygrads_runtime(device, program, cache)


def _unwrap_with_constants(call: UOp, resolved: list[UOp]) -> Iterator[tuple[Any, Values]]:
    """A graph sets a device's own Variables once, and all others at every replay."""
    constants = info.constants if isinstance(info := call.src[0].arg, Launch) else {}
    return ((buffers, own | constants) for buffers, own in _tinygrads_unwrap(call, resolved))


def _is_watched(info: object) -> bool:
    """Whether a launch's numbers or its emptiness depend on the user's Variables. A GPU refuses an empty grid."""
    if isinstance(info, Launch):
        return info.is_symbolic
    return isinstance(info, ProgramInfo) and any(isinstance(x, UOp) and x.vmin <= 0 for x in info.global_size)


def _values_for(info: ProgramInfo, given: Values) -> Values | None:
    """What it needs besides the user's Variables, or None if it has no blocks."""
    if isinstance(info, Launch):
        return info.derived(given)
    return None if any(isinstance(x, UOp) and sym_infer(x, given) == 0 for x in info.global_size) else {}


@functools.lru_cache(maxsize=64)
def _latest_values(program: UOp, given: tuple[tuple[str, int], ...]) -> Values | None:
    """A replay is several graphs, and a model's layers put the same launches in each."""
    return _values_for(program.arg, dict(given))


class _Graph:
    """Even a launch that does nothing takes a microsecond, so each set of such launches gets a graph without them."""

    def __init__(self, graph: UOp, inputs: tuple[UOp, ...]):
        self.watched = list(dict.fromkeys(call.src[0] for call in graph.src[0].src if _is_watched(call.src[0].arg)))
        self._pruned: dict[frozenset[UOp], UOp] = {}
        _build(graph, inputs)  # even if it never runs, since tinygrad takes its statistics from it

    def without(self, graph: UOp, idle: frozenset[UOp], inputs: tuple[UOp, ...]) -> UOp | None:
        if idle and idle not in self._pruned:
            if not (calls := tuple(call for call in graph.src[0].src if call.src[0] not in idle)):
                return None
            self._pruned[idle] = _build(graph.replace(src=(graph.src[0].replace(src=calls),)), inputs)
        return self._pruned.get(idle, graph)


_graphs: weakref.WeakKeyDictionary[UOp, _Graph] = weakref.WeakKeyDictionary()


def _build(graph: UOp, inputs: tuple[UOp, ...]) -> UOp:
    """tinygrad would size each grid with every Variable at 0. A replay sets the true sizes, so any will do."""

    def placeholders(info: ProgramInfo, _: Values) -> tuple[Any, ...]:
        sizes = info.global_size, info.local_size
        fewest = info.blocks.fewest if isinstance(info, Launch) else 1
        return tuple(size and tuple(fewest if isinstance(x, UOp) else x for x in size) for size in sizes)

    tinygrads, ProgramInfo.launch_dims = ProgramInfo.launch_dims, placeholders  # type: ignore[method-assign, assignment]
    try:
        chains.link(realize.get_graph_runtime(graph, inputs))
    finally:
        ProgramInfo.launch_dims = tinygrads  # type: ignore[method-assign]
    return graph


def _run_kernel(ctx: realize.ExecContext, call: UOp, ast: UOp) -> list[float | None] | None:
    if not isinstance(ast.arg, Launch) and not _is_watched(ast.arg):
        return None
    values = _values_for(ast.arg, ctx.var_vals)
    return [] if values is None else realize.exec_kernel(_extended(ctx, [values]), call, ast)


def _run_graph(ctx: realize.ExecContext, call: UOp, ast: UOp) -> list[float | None] | None:
    if ast not in _graphs:
        _graphs[ast] = _Graph(ast, ctx.input_uops)
    given = tuple(ctx.var_vals.items())
    if not (needed := {program: _latest_values(program, given) for program in _graphs[ast].watched}):
        return None
    idle = frozenset(program for program, values in needed.items() if values is None)
    graph = _graphs[ast].without(ast, idle, ctx.input_uops)
    return [] if graph is None else realize.exec_graph(_extended(ctx, filter(None, needed.values())), call, graph)


def _extended(context: realize.ExecContext, more: Iterable[Values]) -> realize.ExecContext:
    values = {name: value for each in (context.var_vals, *more) for name, value in each.items()}
    fields: dict[str, Any] = vars(context) | {"var_vals": values}
    return realize.ExecContext(**fields)


def _call_of(target: UPat) -> UPat:
    return UPat(Ops.CALL, src=(target,), name="call", allow_any_len=True)


realize.get_runtime = jit.get_runtime = _runtime  # type: ignore[assignment]
jit.unwrap_multi = _unwrap_with_constants
_rules = [
    (_call_of(UPat(Ops.PROGRAM, name="ast")), _run_kernel),
    (_call_of(UPat(Ops.CUSTOM_FUNCTION, arg="graph", name="ast")), _run_graph),
]
realize.pm_exec = PatternMatcher(_rules) + realize.pm_exec
