"""Shows the host some of a schedule's values while it runs. A probe is an empty kernel, which is never launched."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from tinygrad import UOp, tensor
from tinygrad.device import MultiBuffer
from tinygrad.engine.realize import capturing, run_linear
from tinygrad.uop.ops import KernelInfo, Ops

Inspector: TypeAlias = Callable[..., Exception | None]  # it gets a flat array for each value

_inspectors: dict[str, Inspector] = {}  # by the kernel's name


def install() -> None:
    """Before the first graph is scheduled, since by then tinygrad has looked up what will run it."""
    tensor.run_linear = _run_with_probes


def are_run() -> bool:
    """TinyJit would launch a probe like any kernel."""
    return not capturing


def probe(values: Sequence[UOp], inspector: Inspector) -> UOp:
    """What to add to the graph's SINK."""
    name = f"tk_probe{len(_inspectors)}"
    _inspectors[name] = inspector
    copies = [u.pad_to(u.max_shape).clone(values[0].device) for u in values]
    return UOp.custom_kernel(*copies, fxn=lambda *_: UOp.sink(arg=KernelInfo(name)))[0]


def _run_with_probes(linear: UOp, *arguments: Any, **options: Any) -> None:
    """All of it runs before an inspector's error is raised, so that no Tensor is left without its value."""
    errors = []
    for inspector, calls in itertools.groupby(linear.src, _inspector_of):
        if inspector is None:
            run_linear(linear.replace(src=tuple(calls)), *arguments, **options)
        else:
            errors += [inspector(*map(_fetched, call.src[1:])) for call in calls]
    for error in filter(None, errors):
        raise error


def _inspector_of(call: UOp) -> Inspector | None:
    info = call.src[0].arg
    return _inspectors.get(info.name) if call.src[0].op is Ops.SINK and isinstance(info, KernelInfo) else None


def _fetched(u: UOp) -> np.ndarray:
    buffers = u.buffer.bufs if isinstance(u.buffer, MultiBuffer) else [u.buffer]
    return np.concatenate([buffer.ensure_allocated().numpy() for buffer in buffers])
