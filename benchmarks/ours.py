"""Times tinytk, in a process of its own. It leaves samples of the timed results for the PyTorch process to check."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import multiprocessing
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import tinytk.kernels
from tinytk.bridge.printed import fingerprint

# isort: split
import numpy as np
from numpy.typing import NDArray
from tinygrad import Device, GlobalCounters, Tensor, TinyJit, dtypes
from tinygrad.device import Buffer
from tinygrad.runtime.autogen import cuda
from tinygrad.runtime.ops_cuda import check, cu_time_execution

from .cases import Case, Input, chosen
from .hooks import Framework
from .method import COPY_BYTES, FAILURES, FLUSHED_BYTES, HOLD_CYCLES, copies_for, measure, noting_failure

_COMPILING = min(8, os.cpu_count() or 1)  # processes, each with up to 5 GB on the GPU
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


def copy_bandwidth() -> float:
    target, source = (Buffer("CUDA", COPY_BYTES, dtypes.uint8).allocate() for _ in range(2))
    copy = time_replays(lambda: check(cuda.cuMemcpyDtoDAsync_v2(target._buf, source._buf, COPY_BYTES, None)))
    return 2 * COPY_BYTES / (copy["ms"] / 1e3)


def upload(name: str, described: Input) -> Tensor:
    return _holding(described.values(name), described.dtype)


def _holding(bits: NDArray[Any], dtype: str) -> Tensor:
    tensor = Tensor.empty(bits.shape, dtype=dtype)
    buffer: Any = tensor.uop.base.buffer
    buffer.ensure_allocated().allocator._copyin(buffer._buf, bits.data.cast("B"))
    return tensor


def uploaded(case: Case) -> list[Tensor]:
    inputs = (
        _in_pages(name, case) if case.page and name != "q" else upload(name, described)
        for name, described in case.inputs.items()
    )
    return [upload("gradient", case.output), *inputs]


def _block_table(case: Case) -> NDArray[np.int32]:
    batch, _, length, _ = case.inputs["k"].shape
    return np.random.default_rng(0).permutation(batch * length // case.page).astype(np.int32).reshape(batch, -1)


def _in_pages(name: str, case: Case) -> Tensor:
    cache, table = case.inputs[name], _block_table(case)
    batch, heads, _, dim = cache.shape
    in_order = cache.values(name).reshape(batch, heads, -1, case.page, dim).swapaxes(1, 2)
    pages = np.empty((table.size, heads, case.page, dim), in_order.dtype)
    pages[table] = in_order
    return _holding(pages, cache.dtype)


def steps(case: Case, op: Callable[..., Any]) -> dict[str, Callable[..., list[Tensor]]]:
    op = case.hooked(op, TINYTK)
    # A position or a packing lives on the GPU, as it would in a model.
    options: dict[str, Tensor] = {
        name: Tensor(np.array(case.options[name], np.int32, ndmin=1)).realize()
        for name in ("q_offset", "cu_seqlens")
        if name in case.options
    }
    if case.page:
        options["block_table"] = Tensor(_block_table(case)).realize()

    def forward(_: Tensor, *inputs: Tensor) -> list[Tensor]:
        with tinytk.use_target(case.target) if case.target else contextlib.nullcontext():
            return [case.call(op, *inputs, **options)]

    def both(gradient: Tensor, *inputs: Tensor) -> list[Tensor]:
        (output,) = forward(gradient, *inputs)
        return [output, *output.gradient(*inputs, gradient=gradient)]

    return {name: step for name, step in (("forward", forward), ("both", both)) if name in case.passes}


@contextlib.contextmanager
def peak_memory() -> Iterator[list[int]]:
    """The bytes in use at the start, and after each allocation."""
    gc.collect()  # or an earlier case's buffers, freed meanwhile, would cancel these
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
        with peak_memory() as peaks:
            Tensor.realize(*step(*copies[0]))
        row["peak_bytes"] = max(peaks) - peaks[0]
        replays = [captured(step, tensors) for tensors in copies]
        row[name] = time_replays(*replays)
    results = replays[0]()
    row["samples"] = [
        x[described.checked].float().numpy()
        for x, described in zip(results, (case.output, *case.inputs.values()), strict=False)
    ]
    return row


def _compile(case: Case) -> None:
    with noting_failure("tinytk", case.name):
        tensors = uploaded(case)
        for step in steps(case, getattr(tinytk.kernels, case.op)).values():
            Tensor.realize(*step(*tensors))
        Device.default.synchronize()


def compile_all(cases: list[Case]) -> None:
    """A case compiles for longer than it is timed, so they all go into the cache from many processes first."""
    with multiprocessing.get_context("spawn").Pool(_COMPILING, maxtasksperchild=1) as pool:
        pool.map(_compile, cases, chunksize=1)


def main(out: str, *patterns: str) -> None:
    allocator: Any = Device.default.allocator
    rows = []
    for case in chosen(list(patterns)):
        with noting_failure("tinytk", case.name):
            rows.append(run(case, "tinytk", getattr(tinytk.kernels, case.op)))
            print(f"timed tinytk on {case.name}: {rows[-1][case.passes[-1]]['ms']:.3f} ms", file=sys.stderr, flush=True)
            if case.group == "swiglu":
                rows.append(run(case, "tinygrad", lambda x, y: x.silu() * y))
        allocator.free_cache()
    Path(out).write_bytes(pickle.dumps({"source": fingerprint(), "rows": rows, "failures": FAILURES}))


if __name__ == "__main__":
    compile_all(chosen(sys.argv[2:])) if sys.argv[1] == "--compile" else main(*sys.argv[1:])
