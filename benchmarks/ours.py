"""Times tinytk, in a process of its own. It leaves samples of the timed results for the PyTorch process to check."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import pickle
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import tinytk.kernels

# isort: split
import numpy as np
from tinygrad import Device, GlobalCounters, Tensor, TinyJit, dtypes
from tinygrad.device import Buffer
from tinygrad.runtime.autogen import cuda
from tinygrad.runtime.ops_cuda import check, cu_time_execution

from .cases import Case, Input, chosen
from .hooks import Framework
from .method import FLUSHED_BYTES, HOLD_CYCLES, copies_for, measure

TINYTK = Framework(
    constant=lambda x: Tensor(x).realize(),
    clamp=lambda x, low, high: tinytk.minimum(tinytk.maximum(x, low), high),
    block_mask=tinytk.kernels.BlockMask,
)


@functools.cache
def _hold() -> Any:
    spin = f"long long start = clock64(); while (clock64() - start < {HOLD_CYCLES});"
    source = f'extern "C" __global__ void hold() {{ {spin} }}'
    image, module, function = Device["CUDA"].compiler.compile_cached(source), cuda.CUmodule(), cuda.CUfunction()
    check(cuda.cuModuleLoadData(ctypes.byref(module), image))
    check(cuda.cuModuleGetFunction(ctypes.byref(function), module, b"hold"))
    return function


@functools.cache
def _flushed() -> Buffer:
    return Buffer("CUDA", FLUSHED_BYTES, dtypes.uint8).allocate()


def _flush_and_hold() -> None:
    check(cuda.cuMemsetD8Async(_flushed()._buf, 0, FLUSHED_BYTES, None))
    check(cuda.cuLaunchKernel(_hold(), 1, 1, 1, 1, 1, 1, 0, None, None, None))


def time_replays(*replays: Callable[[], object]) -> dict[str, float]:
    return measure(replays, _flush_and_hold, lambda work: cu_time_execution(work, enable=True) or 0.0)


def upload(name: str, described: Input) -> Tensor:
    tensor = Tensor.empty(described.shape, dtype=described.dtype)
    buffer: Any = tensor.uop.base.buffer
    buffer.ensure_allocated().allocator._copyin(buffer._buf, described.values(name).data.cast("B"))
    return tensor


def uploaded(case: Case) -> list[Tensor]:
    return [upload("gradient", case.output), *(upload(name, described) for name, described in case.inputs.items())]


def steps(case: Case, op: Callable[..., Any]) -> dict[str, Callable[..., list[Tensor]]]:
    op = case.hooked(op, TINYTK)
    # A position or a packing lives on the GPU, as it would in a model.
    options = {
        name: Tensor(np.array(case.options[name], np.int32, ndmin=1)).realize()
        for name in ("q_offset", "cu_seqlens")
        if name in case.options
    }

    def forward(_: Tensor, *inputs: Tensor) -> list[Tensor]:
        with tinytk.use_target(case.target) if case.target else contextlib.nullcontext():
            return [case.call(op, *inputs, **options)]

    def both(gradient: Tensor, *inputs: Tensor) -> list[Tensor]:
        (output,) = forward(gradient, *inputs)
        return [output, *output.gradient(*inputs, gradient=gradient)]

    return {name: step for name, step in (("forward", forward), ("both", both)) if name in case.passes}


@contextlib.contextmanager
def peak_memory() -> Iterator[list[int]]:
    allocate, peaks = Buffer.allocate, [GlobalCounters.mem_used]

    def watched(*args: Any, **options: Any) -> Buffer:
        buffer = allocate(*args, **options)
        peaks.append(GlobalCounters.mem_used)
        return buffer

    with mock.patch.object(Buffer, "allocate", watched):
        yield peaks


def captured(step: Callable[..., list[Tensor]], tensors: list[Tensor]) -> Callable[[], list[Tensor]]:
    replay = functools.partial(TinyJit(step), *tensors)
    for _ in range(3):  # TinyJit runs, captures, and then builds its graph
        replay()
    return replay


def run(case: Case, who: str, op: Callable[..., Any]) -> dict[str, Any]:
    copies = [uploaded(case) for _ in range(copies_for(case.bytes[0]))]
    row: dict[str, Any] = {"case": case.name, "who": who}
    for name, step in steps(case, op).items():
        before = GlobalCounters.mem_used
        with peak_memory() as peaks:
            Tensor.realize(*step(*copies[0]))
        row["peak_bytes"] = max(peaks) - before
        replays = [captured(step, tensors) for tensors in copies]
        row[name] = time_replays(*replays)
    results = replays[0]()
    row["samples"] = [
        x[described.checked].float().numpy()
        for x, described in zip(results, (case.output, *case.inputs.values()), strict=False)
    ]
    return row


def main(out: str, *patterns: str) -> None:
    rows = []
    for case in chosen(list(patterns)):
        rows.append(run(case, "tinytk", getattr(tinytk.kernels, case.op)))
        if case.group == "swiglu":
            rows.append(run(case, "tinygrad", lambda x, y: x.silu() * y))
        Device.default.allocator.free_cache()  # type: ignore[attr-defined]
        print(f"timed tinytk on {case.name}: {rows[-1][case.passes[-1]]['ms']:.3f} ms", file=sys.stderr, flush=True)
    Path(out).write_bytes(pickle.dumps(rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
