"""What a changing length costs. `python -m benchmarks.lengths [op ...]` prints a row of a table for each op."""

from __future__ import annotations

import argparse
import collections
import functools
import random
import resource
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

from tinytk import kernels
from tinytk.bridge import program
from tinytk.bridge.specialisation import Specialisation

# isort: split
from tinygrad import Device, Tensor, TinyJit, UOp, dtypes

from .cases import Input
from .ours import time_replays, upload

Shape = tuple[int | None, ...]  # None is the length
Op = Callable[..., Tensor]

SHORT, LONGEST = 64, 4096
OPS: dict[str, tuple[Op, list[Shape]]] = {
    "attention": (lambda q, k, v: kernels.flash_attention(q, k, v, is_causal=True), [(2, 16, None, 128)] * 3),
    "linear": (lambda q, k, v, g: kernels.linear_attention(q, k, v, g=g)[0], [(2, 8, None, 128)] * 3 + [(2, 8, None)]),
    "gla": (lambda q, k, v, g: kernels.linear_attention(q, k, v, g=g)[0], [(2, 8, None, 128)] * 4),
    "delta": (lambda *x: kernels.delta_rule(*x)[0], [(2, 8, None, 128)] * 3 + [(2, 8, None)] * 2),
    "kda": (lambda *x: kernels.delta_rule(*x)[0], [(2, 8, None, 128)] * 3 + [(2, 8, None), (2, 8, None, 128)]),
    "conv": (lambda *x: kernels.causal_conv1d(*x, silu=True)[0], [(2, None, 6144), (6144, 4)]),
    "path": (lambda *x: kernels.path_attention(*x)[0], [(2, 8, None, 64)] * 4 + [(2, 8, None)]),
    "hgrn": (lambda *x: kernels.hgrn(*x)[0], [(2, None, 1024)] * 2),
    "swiglu": (kernels.swiglu, [(2, None, 2816)] * 2),
    "matmul": (kernels.matmul, [(2, None, 768), (768, 3072)]),
}


def sized(shape: Shape, length: Any) -> tuple[Any, ...]:
    return tuple(length if size is None else size for size in shape)


def run(op: Op, inputs: Sequence[Tensor], with_backward: bool) -> list[Tensor]:
    output = op(*inputs)
    return [output, *output.gradient(*inputs, gradient=output.detach())] if with_backward else [output]


def seconds(op: Op, shapes: Sequence[Shape], length: int) -> float:
    inputs = [Tensor.empty(sized(shape, length), dtype=dtypes.bfloat16).realize() for shape in shapes]
    start = time.perf_counter()
    Tensor.realize(*run(op, inputs, with_backward=True))
    Device.default.synchronize()
    return time.perf_counter() - start


def many_lengths(op: Op, shapes: Sequence[Shape]) -> str:
    """The most variants of a kernel, what a new length adds, and the peak resident memory after 100 and 200."""
    edges = [1, 2, 16, 17, 64, 100, 256, 8192]
    lengths = random.Random(0).sample([*edges, *random.Random(1).sample(range(257, 8192), 192)], 200)
    built: set[Specialisation] = set()
    extra, megabytes, build = [], [], program.build

    def watched(kernel: Specialisation, device: str) -> program.Built:
        built.add(kernel)
        return build(kernel, device)

    with mock.patch.object(program, "build", watched):
        for length in lengths:
            before = len(built)
            first, again = seconds(op, shapes, length), seconds(op, shapes, length)
            extra += [first - again] if len(built) == before else []
            megabytes.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10)
            Device.default.allocator.free_cache()  # type: ignore[attr-defined]
    variants = max(collections.Counter(kernel.function for kernel in built).values())
    return f"{variants} | {statistics.median(extra) * 1e3:.0f} | {megabytes[99]}, {megabytes[199]}"


def replay_ms(op: Op, shapes: Sequence[Shape], length: int | UOp, with_backward: bool) -> float:
    room = LONGEST if isinstance(length, UOp) else length
    whole = [upload(str(place), Input(sized(shape, room))) for place, shape in enumerate(shapes)]

    @TinyJit
    def step(length: int | UOp, *whole: Tensor) -> list[Tensor]:
        return run(
            op, [x.shrink_to(sized(shape, length)) for x, shape in zip(whole, shapes, strict=True)], with_backward
        )

    for _ in range(2):
        step(length, *whole)
    return time_replays(functools.partial(step, length, *whole))["ms"]


def symbolic_over_plain(op: Op, shapes: Sequence[Shape], length: int) -> str:
    symbolic = UOp.variable("length", 1, LONGEST).bind(length)
    ratios = (replay_ms(op, shapes, symbolic, both) / replay_ms(op, shapes, length, both) for both in (False, True))
    return " / ".join(f"{ratio:.2f}" for ratio in ratios)


def main(*arguments: str) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.lengths", description=__doc__)
    parser.add_argument("ops", nargs="*", help=f"of {', '.join(OPS)}; all by default")
    names = parser.parse_args(arguments).ops
    if unknown := set(names) - set(OPS):
        parser.error(f"no op is named {min(unknown)!r}. There are {', '.join(OPS)}")
    for name in names or OPS:
        cells = many_lengths(*OPS[name]), *(symbolic_over_plain(*OPS[name], length) for length in (SHORT, LONGEST))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
