"""Measures one target, in a process of its own, since an untried one may hang. It prints its findings as JSON."""

from __future__ import annotations

import functools
import json
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tinygrad import Device, Tensor, TinyJit, dtypes

import tinytk as tk

from .. import kernels
from ..kernels.repack import repack
from ..targets.choose import family_of, untried
from . import plain
from .workloads import Workload, workloads

_ROUNDS = 3
_CALLS = 20  # in one replay, so that Python's share of the time is small
_COPY_BYTES = 2**28


def milliseconds(step: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor], calls: int) -> float:
    def repeated(*tensors: Tensor) -> None:
        for _ in range(calls):
            Tensor.realize(*step(*tensors))

    replay, times = TinyJit(repeated), []
    for _ in range(2 + _ROUNDS):  # the first two compile and capture
        start = time.perf_counter()
        replay(*inputs)
        Device.default.synchronize()
        times.append(time.perf_counter() - start)
    return min(times[2:]) / calls * 1e3


def of_own_target() -> dict[str, Any]:
    target = tk.target_for(None)
    rows = []
    for work in workloads(target):
        inputs = list(work.inputs.values())
        ours, theirs = (functools.partial(_forward, work, getattr(module, work.op)) for module in (kernels, plain))
        (output,) = ours(*inputs)
        rows.append(
            _times(work, target)
            | {
                "plain": milliseconds(theirs, inputs, calls=1),
                "bytes": sum(x.nbytes() for x in (*inputs, output)),
                "error": _error([output], theirs(*inputs)),
            }
        )
    source = Tensor.empty(_COPY_BYTES // 1024 if _is_real(target) else 16, 256, dtype=dtypes.float32)
    copy_time = milliseconds(lambda x: repack(tk.Output.like(x), x, None, width=256), [source], _calls(target))
    return {
        "device": Device.DEFAULT,
        "target": "sim:" * target.simulated + target.name,
        "compiler": "the simulator" if target.simulated else family_of(target).compiler.name(target),
        "copy_bytes_per_ms": 2 * source.nbytes() / copy_time,
        "untried": ["sim:" * target.simulated + name for name in untried(target, Device.DEFAULT)],
        "rows": rows,
    }


def of_untried(name: str) -> dict[str, Any]:
    """Its outputs and gradients are checked against those of the device's own target."""
    rows = []
    for work in workloads(target := tk.target_for(None)):
        wanted = _both(work, *work.inputs.values())
        with tk.use_target(name):
            rows.append(_times(work, target) | {"error": _error(_both(work, *work.inputs.values()), wanted)})
    return {"rows": rows}


def _times(work: Workload, target: tk.Target) -> dict[str, Any]:
    inputs, forward = list(work.inputs.values()), functools.partial(_forward, work, getattr(kernels, work.op))
    return {
        "op": work.op,
        "shape": work.shape,
        "forward": milliseconds(forward, inputs, _calls(target)),
        "both": milliseconds(functools.partial(_both, work), inputs, -(-_calls(target) // 4)),
    }


def _forward(work: Workload, op: Callable[..., Any], *inputs: Tensor) -> list[Tensor]:
    return [work.output(op, *inputs)]


def _both(work: Workload, *inputs: Tensor) -> list[Tensor]:
    output = work.output(getattr(kernels, work.op), *inputs)
    return [output, *output.gradient(*inputs, gradient=inputs[0])]  # each op's output is shaped as its first input


def _error(found: Sequence[Tensor], wanted: Sequence[Tensor]) -> float:
    pairs = ((x.numpy().astype(np.float64), y.numpy().astype(np.float64)) for x, y in zip(found, wanted, strict=True))
    return float(np.max([np.linalg.norm(x - y) / np.linalg.norm(y) for x, y in pairs]))


def _is_real(target: tk.Target) -> bool:
    return target.is_gpu and not target.simulated


def _calls(target: tk.Target) -> int:
    return _CALLS if _is_real(target) else 1


if __name__ == "__main__":
    try:
        print(json.dumps(of_untried(sys.argv[1]) if sys.argv[1:] else of_own_target()))
    except tk.TargetError as problem:
        sys.exit(f"error: {problem}")
