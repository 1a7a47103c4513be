"""Lets the kernels of a CUDA graph start early, by making it one chain with programmatic edges."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Sequence
from typing import Any

from tinygrad.uop.ops import Ops

from .launches import Launch

# The driver's CUgraphEdgeData: the port that an edge leaves, the one that it enters, its type, and padding.
_ORDINARY, _PROGRAMMATIC = bytes(8), bytes((1, 0, 1)).ljust(8, b"\0")


def link(graph: Any) -> None:
    """Of any device's graph. In a chain no kernels run side by side, so it pays only where most start early."""
    if type(graph).__name__ != "CUDAGraph":
        return
    programs = [program for _, program, _, _ in graph.calls]
    are_early = [isinstance(program.arg, Launch) and program.arg.binary.is_early for program in programs]
    devices = {buffer.device for _, _, buffers, _ in graph.calls for buffer in buffers}
    is_plain = len(devices) == 1 and all(program.op is Ops.PROGRAM for program in programs)
    if is_plain and len(programs) < 2 * sum(are_early):
        _chain(graph, are_early)


def _chain(graph: Any, are_early: Sequence[bool]) -> None:
    from tinygrad.runtime.autogen import cuda
    from tinygrad.runtime.ops_cuda import check

    if (add_edges := getattr(cuda.dll, "cuGraphAddDependencies_v2", None)) is None:  # before CUDA 12.3
        return
    count = ctypes.c_size_t()
    check(cuda.cuGraphGetEdges(graph.graph, None, None, ctypes.byref(count)))
    if count.value:
        starts, ends = (cuda.CUgraphNode * count.value)(), (cuda.CUgraphNode * count.value)()
        check(cuda.cuGraphGetEdges(graph.graph, starts, ends, ctypes.byref(count)))
        check(cuda.cuGraphRemoveDependencies(graph.graph, starts, ends, count.value))
    nodes = [node for node, *_ in graph.nodes]
    for (start, end), is_early in zip(itertools.pairwise(nodes), are_early[1:], strict=True):
        kind = _PROGRAMMATIC if is_early else _ORDINARY
        check(add_edges(graph.graph, ctypes.byref(start), ctypes.byref(end), kind, ctypes.c_size_t(1)))
    check(cuda.cuGraphExecDestroy(graph.instance))
    check(cuda.cuGraphInstantiate_v2(ctypes.byref(graph.instance), graph.graph, None, None, 0))
