"""Times tinytk, in a process of its own. It leaves samples of the timed results for the PyTorch process to check."""
from __future__ import annotations

import ctypes
import functools
import pickle
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tinytk.kernels

# isort: split
from tinygrad import Device, Tensor, TinyJit, dtypes
from tinygrad.runtime.autogen import cuda
from tinygrad.runtime.ops_cuda import check, cu_time_execution

from .cases import Case, Input, chosen
from .method import HOLD_CYCLES, measure


@functools.cache
def _hold() -> Any:
    source = f'extern "C" __global__ void hold() {{ long long start = clock64(); while (clock64() - start < {HOLD_CYCLES}); }}'
    image, module, function = Device["CUDA"].compiler.compile_cached(source), cuda.CUmodule(), cuda.CUfunction()
    check(cuda.cuModuleLoadData(ctypes.byref(module), image))
    check(cuda.cuModuleGetFunction(ctypes.byref(function), module, b"hold"))
    return function


def time_replays(replay: Callable[[], object]) -> dict[str, float]:
    return measure(replay, lambda: check(cuda.cuLaunchKernel(_hold(), 1, 1, 1, 1, 1, 1, 0, None, None, None)),
                   lambda work: cu_time_execution(work, enable=True) or 0.0)


def upload(name: str, described: Input) -> Tensor:
    tensor = Tensor.empty(described.shape, dtype=dtypes.bfloat16)
    buffer: Any = tensor.uop.base.buffer
    buffer.ensure_allocated().allocator._copyin(buffer._buf, described.bits(name).data.cast("B"))
    return tensor


def steps(case: Case, op: Callable[..., Any]) -> dict[str, Callable[..., list[Tensor]]]:
    def forward(_: Tensor, *inputs: Tensor) -> list[Tensor]:
        result = op(*inputs, **case.options)
        return [result[0] if isinstance(result, tuple) else result]

    def both(gradient: Tensor, *inputs: Tensor) -> list[Tensor]:
        (output,) = forward(gradient, *inputs)
        return [output, *output.gradient(*inputs, gradient=gradient)]

    return {"forward": forward, "both": both}


def run(case: Case, who: str, op: Callable[..., Any]) -> dict[str, Any]:
    tensors = [upload("gradient", case.output), *(upload(name, described) for name, described in case.inputs.items())]
    row: dict[str, Any] = {"case": case.name, "who": who, "first_call_s": 0.0}
    for name, step in steps(case, op).items():
        jitted, start = TinyJit(step), time.perf_counter()
        jitted(*tensors)
        Device.default.synchronize()
        row["first_call_s"] += time.perf_counter() - start
        results = jitted(*tensors)
        row[name] = time_replays(functools.partial(jitted, *tensors))
    row["samples"] = [x[described.checked].float().numpy() for x, described in zip(results, (case.output, *case.inputs.values()), strict=True)]
    return row


def main(out: str, *patterns: str) -> None:
    rows = []
    for case in chosen(list(patterns)):
        rows.append(run(case, "tinytk", getattr(tinytk.kernels, case.op)))
        Device.default.allocator.free_cache()  # type: ignore[attr-defined]
        print(f"timed tinytk on {case.name}", file=sys.stderr, flush=True)
    Path(out).write_bytes(pickle.dumps(rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
