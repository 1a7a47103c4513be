"""The timing method, which both frameworks follow."""

from __future__ import annotations

import contextlib
import itertools
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence

CALLS, ROUNDS = 10, 7
ENOUGH_SECONDS = 5  # after which no round starts
HOLD_CYCLES = 60_000_000  # about 30 ms
FLUSHED_BYTES = 2**27  # over twice an L2
COPY_BYTES, PRODUCT_SIZE = 2**31, 8192  # of the copy and the product that measure the GPU's two limits
FAILURES: list[str] = []


@contextlib.contextmanager
def noting_failure(who: str, case: str) -> Iterator[None]:
    """An op that is missing or cannot take a shape should not cost the rest of the run."""
    try:
        yield
    except Exception as problem:
        FAILURES.append(f"{who} failed on {case}: {problem!r}"[:400])
        print(FAILURES[-1], file=sys.stderr, flush=True)


def copies_for(size: int) -> int:
    """Of a case that moves `size` bytes, so that no replay finds its data in L2."""
    return min(math.ceil(FLUSHED_BYTES / size), CALLS)


def measure(
    replays: Sequence[Callable[[], object]], hold: Callable[[], object], timed: Callable[[Callable[[], None]], float]
) -> dict[str, float]:
    """Milliseconds a replay, on the GPU and on the host.

    The `replays` take turns. They queue behind `hold`, which flushes L2, so the GPU never waits for Python.
    """
    host: list[float] = []

    def one_round() -> None:
        start = time.perf_counter()
        for replay in itertools.islice(itertools.cycle(replays), CALLS):
            replay()
        host.append(time.perf_counter() - start)

    gpu: list[float] = []
    while len(gpu) < ROUNDS and sum(gpu) < ENOUGH_SECONDS:
        hold()
        gpu.append(timed(one_round))
    return {"ms": statistics.median(gpu) / CALLS * 1e3, "host_ms": statistics.median(host) / CALLS * 1e3}
