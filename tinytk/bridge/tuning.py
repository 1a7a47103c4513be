"""Times a kernel's configurations, and remembers the fastest on disk."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import inspect
import json
import os
import re
import tempfile
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tinygrad import Context, Tensor, dtypes
from tinygrad.helpers import DEBUG, cache_dir, to_tuple
from tinygrad.uop.ops import UOp

from ..adapter.programs import Scratch, timed_run
from ..errors import KernelError
from ..sim.numbers import narrow
from .call import Call
from .program import Built, build, trace
from .specialisation import Specialisation
from .views import Strided

FORMAT = 1
_FEWEST_RUNS, _MOST_RUNS = 3, 50  # of each candidate
_SECONDS = 0.1  # after which no more than the fewest are made


def first_that_fits(kernels: Sequence[Specialisation]) -> int:
    """For the simulator, whose times say nothing about a GPU's."""
    for index, kernel in enumerate(kernels[:-1]):
        with contextlib.suppress(KernelError):
            trace(kernel)
            return index
    trace(kernels[-1])
    return len(kernels) - 1


def winner(call: Call, candidates: Sequence[Mapping[str, Any]], measure: Callable[[], list[float | None]]) -> int:
    """The index of the fastest candidate. `call` has the first one's options."""
    problem = _problem(call, candidates)
    digest = hashlib.sha256(json.dumps(problem, sort_keys=True).encode()).hexdigest()[:24]
    path = Path(os.environ.get("TINYTK_TUNING") or Path(cache_dir, "tinytk", "tuning"), f"{digest}.json")
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):  # a missing or damaged one is made again
        return range(len(candidates)).index(json.loads(path.read_bytes())["winner"])
    seconds = measure()
    best = min((taken, index) for index, taken in enumerate(seconds) if taken is not None)[1]
    if DEBUG >= 1:
        for candidate, taken in zip(candidates, seconds, strict=True):
            outcome = "does not fit" if taken is None else f"{taken * 1e3:.3f} ms"
            print(f"{call.kernel.function.__name__} {dict(candidate)}: {outcome}")
    _write(path, {"format": FORMAT, "problem": problem, "seconds": seconds, "winner": best})
    return best


def _problem(call: Call, candidates: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """What a result holds for. Stored results are found by it, so it must be the same in every release."""

    kernel = call.kernel

    def described(view: Strided | None) -> Any:
        return view and [view.dtype.name, view.shape, view.strides]

    def printed(options: Mapping[str, Any]) -> dict[str, str]:
        return {name: re.sub(r" at 0x\w+", "", repr(value)) for name, value in options.items()}

    try:
        source = inspect.getsource(kernel.function)
    except OSError:  # typed at a prompt
        source = repr((kernel.function.__code__.co_code, kernel.function.__code__.co_names))
    return {
        "kernel": kernel.function.__qualname__,
        "source": hashlib.sha256(source.encode()).hexdigest(),
        "target": [kernel.target.name, kernel.target.multiprocessors],
        "arguments": [described(call.views.get(name)) for name in call.given],
        "options": printed(kernel.keywords),
        "candidates": list(map(printed, candidates)),
    }


def _write(path: Path, result: dict[str, Any]) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:  # another process never sees half a file
            (draft := Path(folder, path.name)).write_text(json.dumps(result, indent=1) + "\n", encoding="utf-8")
            draft.replace(path)
    except OSError as problem:
        advice = "Point TINYTK_TUNING at a folder that can be written"
        warnings.warn(f"the tuning result was not saved: {problem}. {advice}", stacklevel=4)


def measure(kernels: Sequence[Specialisation], call: Call) -> list[float | None]:
    """Each one's shortest run in seconds, or None if it cannot be built. They run in scratch memory."""
    device, problems = to_tuple(call.device)[0], []

    def attempt(kernel: Specialisation) -> Built | None:
        try:
            return build(kernel, device)
        except KernelError as problem:
            problems.append(problem)
            return None

    with Context(ALLOW_DEVICE_USAGE=1, CAPTURING=0):
        if not any(programs := [attempt(kernel) for kernel in kernels]):
            raise problems[0]
        arguments = [_stand_in(view, call.bases.get(name), device) for name, view in call.views.items()]
        return [built and _shortest_run(built, arguments, call.numbers.largest, device) for built in programs]


def _stand_in(view: Strided, given: UOp | None, device: str) -> Scratch:
    """Floats are random, so that no Tensor is computed for them. Other inputs may decide how much work there is."""
    if given is not None and not dtypes.is_float(view.dtype):
        return Scratch(bytes(Tensor(given).to(device).flatten()[: view.size].data()), device)
    values = np.random.default_rng(0).standard_normal(min(view.size, 2**20), np.float32)
    pattern = narrow(values, view.dtype).astype(np.uint16) if view.dtype.itemsize == 2 else values
    return Scratch(np.resize(pattern.view(np.uint8), view.size * view.dtype.itemsize).tobytes(), device)


def _shortest_run(built: Built, arguments: list[Scratch], numbers: Sequence[int], device: str) -> float:
    used = built.used(numbers)
    blocks = built.blocks(used) or built.blocks.fewest
    run = functools.partial(timed_run, built.binary, arguments, used, blocks, device)
    times = [run()]
    deadline = time.perf_counter() + _SECONDS
    while len(times) < _FEWEST_RUNS or (len(times) < _MOST_RUNS and time.perf_counter() < deadline):
        times.append(run())
    return min(times)
