"""Plans a graph's launches, compiles them, and puts them in the place of the roots that they compute."""

from __future__ import annotations

import collections
import sys
from collections.abc import Hashable, Sequence

from tinygrad import UOp
from tinygrad.helpers import tqdm
from tinygrad.uop.ops import Ops

import tinytk as tk

from ..adapter.graphs import is_reinterpreted_input
from ..bridge import program
from ..bridge.zeros import zeroed
from .expressions import is_stored
from .extents import Extents
from .fusion import Precedence, Refused, fused
from .graph import Graph
from .launches import Launch, batched, launch_of_sweep
from .merging import merged
from .plans import Product, Scatter
from .product_launches import launch_of_merged, launch_of_product
from .reuse import overwrites
from .roots import Roots
from .traversal import inputs_first, with_sources
from .views import size_of

_FEW_KERNELS = 8  # these compile too soon for a progress bar


def planned(graph: Graph) -> tuple[Roots, list[Launch]]:
    refused: dict[UOp, str] = {}
    while True:
        roots = Roots(graph, refused)
        try:
            launches = _launches(roots)
            _compile(launches)
        except Refused as refusal:
            refused.update(refusal.reasons)
        else:
            return roots, launches


def _launches(roots: Roots) -> list[Launch]:
    precedence = Precedence(roots)
    pieces = fused(roots, precedence)
    readers = collections.defaultdict(set)
    for u in roots.live:
        for x in roots.inputs(u):
            readers[x].add(u)
    reused = overwrites(pieces, readers)
    extents = Extents(roots, pieces)
    launches = [launch_of_merged(each, readers, extents) for each in merged(pieces, readers, precedence)]
    done = {piece for launch in launches for piece in launch.pieces}
    for piece in (piece for piece in pieces if piece not in done):
        if isinstance(piece.anchor, Product):
            launches.append(launch_of_product(piece, piece.stored(readers), extents))
        else:
            launches.append(launch_of_sweep(piece, piece.stored(readers), reused, extents))
    return batched(launches, precedence)


def _compile(launches: Sequence[Launch]) -> None:
    jobs = {(launch.kernel, launch.members[0].device): launch for launch in launches}
    due = [job for job in jobs if not program.is_built(*job)]
    is_quiet = len(due) <= _FEW_KERNELS or not sys.stderr.isatty()
    reasons = {}
    for job in tqdm(due, desc="tinytk is compiling", unit="kernels", disable=is_quiet):
        try:
            program.build(*job)
        except (tk.KernelError, tk.TargetError) as error:
            reasons[job] = f"its kernel did not compile: {str(error).splitlines()[0]}"
    failed = [(x, reasons[job]) for x in launches if (job := (x.kernel, x.members[0].device)) in reasons]
    if failed:
        raise Refused({member: reason for launch, reason in failed for member in launch.members})


class Assembly:
    """`values` has what each of the graph's values has become. A root that is not stored has become nothing."""

    def __init__(self, roots: Roots, launches: Sequence[Launch]):
        self.values: dict[UOp, UOp] = {}
        self._constants: dict[Hashable, UOp] = {}  # each is stored once on a device
        self._successors = {old: new for launch in launches for old, new in launch.overwrites.items()}
        launch_for = {member: launch for launch in launches for member in launch.members}

        def inputs(node: UOp | Launch) -> Sequence[UOp | Launch]:
            if isinstance(node, Launch):
                return [x for u in node.members for x in roots.inputs(u) if launch_for.get(x) is not node]
            return [launch_for[node]] if node in launch_for else roots.inputs(node)

        starts: list[UOp | Launch] = [roots.graph.sink]
        for node in inputs_first(starts, inputs):
            if isinstance(node, Launch):
                self._launch(node)
            elif node not in launch_for:
                self.values[node] = with_sources(node, self.values.__getitem__)
        self.sink = self.values[roots.graph.sink]

    def _launch(self, launch: Launch) -> None:
        device = launch.members[0].device
        targets = {u: self._target(u, launch) for u in launch.stored}
        buffers = [targets[u] if u in targets else self._in_memory(u, device) for u in launch.tensors]
        call = program.launch(
            launch.kernel, device, buffers, launch.call.numbers, launch.bytes_moved, operations=launch.operations
        )
        for u, buffer in targets.items():
            self.values[u] = buffer.after(call).reshape(u.shape)

    def _target(self, u: UOp, launch: Launch) -> UOp:
        for old, new in launch.overwrites.items():
            if new is u:
                return self.values[old]
        if u.op is Ops.AFTER:
            return self.values[u.src[0]]
        if u in self._successors and self._successors[u].op is Ops.AFTER:
            return self._successors[u].src[0]
        buffer = UOp.new_buffer(u.device, size_of(u), u.dtype)
        return zeroed(buffer, buffer.shape, u.device) if isinstance(launch.pieces[0].anchor, Scatter) else buffer

    def _in_memory(self, u: UOp, device: str | tuple[str, ...]) -> UOp:
        value = self.values[u.src[0] if is_reinterpreted_input(u) else u]
        if value.device is None:
            if (u, device) not in self._constants:
                self._constants[u, device] = value.clone(device)
            return self._constants[u, device]
        return value if is_stored(value) or value.has_buffer_identity(after_ok=True) else value.contiguous()
