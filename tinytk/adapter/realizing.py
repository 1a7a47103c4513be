"""Makes realizing a new Tensor cost the same however large the graphs of the other live Tensors are.

tinygrad searches every live Tensor's graph for the nodes that it has just given buffers. After a training step each
`.grad` still holds the whole model's graph, so copying in the next batch could take a third as long as the step.
"""

from __future__ import annotations

import weakref

from tinygrad import UOp, tensor

from .scheduling import is_rewriting

_tinygrads = tensor._apply_map_to_tensors
_searched: weakref.WeakSet[UOp] = weakref.WeakSet()  # it has the sources of all that it has


def _apply(applied_map: dict[UOp, UOp], name: str) -> None:
    """A node that no earlier search met cannot lie beneath one that it did."""
    if not is_rewriting() or any(u in _searched for u in applied_map):
        return _tinygrads(applied_map, name)
    tensors = [x for ref in list(tensor.all_tensors) if (x := ref()) is not None and x.uop not in _searched]
    new = list(UOp.sink(*(x.uop for x in tensors)).toposort(lambda u: u not in _searched))
    affected: set[UOp] = set()
    for u in new:
        if u in applied_map or not affected.isdisjoint(u.src):
            affected.add(u)
    _searched.update(u for u in new if u not in affected)
    tensors = [x for x in tensors if x.uop in affected]
    replaced = UOp.sink(*(x.uop for x in tensors)).substitute(applied_map, name=f"substitute {name}", walk=True)
    for x, u in zip(tensors, replaced.src, strict=True):
        x.uop = u


tensor._apply_map_to_tensors = _apply
