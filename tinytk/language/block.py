"""The `ker` that a kernel function receives: its block's scope, control flow and pipelines."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np
from tinygrad import dtypes
from tinygrad.dtype import DType

from ..errors import KernelError
from ..ir import uops
from ..ir.arithmetic import maximum, minimum
from ..ir.scalar import INT32, Int, Scalar, assume, bounds, dtype_of, integer, known, scalar, uop
from ..ir.statements import Loop, PassTurn, Release, TakeTurn, Work
from ..ir.target import CLUSTER_SIZES, Target
from ..ir.variables import MOST_THREADS, index_below, variable
from .cluster import Cluster
from .global_memory import Global
from .recorder import current
from .regions import TracedBranch, repeatable, traced_function, traced_loop
from .scope import Scope
from .spans import Blocks, static_size, visited
from .streams import Stream
from .variable import Variable

Choice = TypeVar("Choice")
Steps: TypeAlias = int | Scalar | Blocks
Condition: TypeAlias = bool | Scalar | Variable
Source: TypeAlias = Global | Callable[[Any], Global | list[Global] | tuple[Global | list[Global], ...]]


class Block(Scope):
    """One block of threads, running the kernel's statements in the order written."""

    def __init__(self) -> None:
        super().__init__()
        self._warp, self._warpgroup = Scope(1), Scope(4)

    @property
    def target(self) -> Target:
        return current().target

    def choose(self, *candidates: Choice) -> Choice:
        """The first candidate, such as a set of tile sizes, with which the rest of the kernel fits the target."""
        recorder = current()
        if not candidates:
            raise KernelError("choose() needs at least one candidate")
        if recorder.has_chosen or recorder.launch is not None:
            raise KernelError("choose() must come once, before launch() and any tile")
        recorder.has_chosen, recorder.choices.offered = True, len(candidates)
        return candidates[recorder.choices.taken]

    def launch(self, warps: int = 4, *, occupancy: int = 1, early: bool = False, cluster: int = 1) -> None:
        """Sets the block's computing warps, and how many blocks should share a multiprocessor. It comes first.

        An `early` kernel is started while the one before it still runs, and then waits for that one to end.
        `cluster` blocks run each job together, or as many as the target allows.
        """
        recorder = current()
        warps, occupancy = static_size(warps, "warps"), static_size(occupancy, "occupancy")
        if recorder.launch is not None or recorder.has_work:
            raise KernelError("launch() must come once, before anything else in the kernel")
        if warps * self.target.lanes > MOST_THREADS:
            raise KernelError(f"{warps} warps are more than the {MOST_THREADS} threads that a block can have")
        if static_size(cluster, "cluster") not in CLUSTER_SIZES:
            raise KernelError(f"a cluster has 1, 2, 3, 4, 6 or 8 blocks, not {cluster}")
        recorder.cluster = min(int(cluster), self.target.cluster_blocks)
        recorder.launch = (warps, occupancy) if self.target.is_gpu else (1, 1)
        recorder.is_early = bool(early) and self.target.starts_early

    @property
    def cluster(self) -> Cluster:
        return Cluster()

    @property
    def warp(self) -> Scope:
        return self._warp

    @property
    def warpgroup(self) -> Scope:
        if self.target.is_gpu and (warps := current().warps_of(None)) % 4:
            raise KernelError(f"a block of {warps} warps does not divide into groups of 4")
        return self._warpgroup

    def work(
        self, *axes: Steps, costs: Literal["rising", "falling"] | None = None, persistent: bool = True
    ) -> Iterator[Any]:
        """Divides the product of `axes` among blocks. A count gives each job an index, and Blocks give a Span.

        `costs` says that jobs get dearer or cheaper along the last axis. A `persistent` block stays for many jobs, so
        its streams load the next while it finishes one; without streams, a block for each job is usually faster.
        """
        recorder, counts = current(), _job_counts(axes)
        if costs not in (None, "rising", "falling"):
            raise KernelError(f"costs is 'rising', 'falling' or None, not {costs!r}")
        if recorder.has_work or recorder.is_nested:
            raise KernelError("a kernel has one work() loop, outside any other loop or branch")
        recorder.has_work = True

        def begin() -> tuple[Work, Sequence[Scalar], object]:
            indices = tuple(map(_job_index, counts))
            job = tuple(map(_item, axes, indices))
            return Work(indices, counts, costs, bool(persistent)), indices, job[0] if len(job) == 1 else job

        yield from traced_loop(begin, *bounds(math.prod(counts)))

    def range(self, steps: Steps, stop: Int | None = None, step: Int = 1) -> Iterable[Any]:
        """A loop over Blocks, or over what Python's range would give. The numbers may be run-time values."""
        if stop is None and known(step) == 1:
            return _loop(_fixed(steps))
        first, last = (scalar(0), integer(steps)) if stop is None else (integer(steps), integer(stop))
        return _progression(first, last, integer(step))

    def while_(self, condition: Callable[[], Condition]) -> Iterable[Scalar]:
        """`for turn in ker.while_(lambda: i < n):` asks before each turn, and counts the turns from 0."""
        if not callable(condition):
            raise KernelError("while_() takes a function, such as `lambda: i < n`, so that it can ask again")
        return _while(condition)

    def break_(self, condition: Condition = True) -> None:
        """Ends the innermost traced loop, if a scalar condition holds."""
        current().add_exit(_condition(condition, "break_"), for_good=True)

    def continue_(self, condition: Condition = True) -> None:
        """Ends that loop's iteration, or the job, if a scalar condition holds."""
        current().add_exit(_condition(condition, "continue_"), for_good=False)

    def when(self, condition: Condition) -> contextlib.AbstractContextManager[None]:
        """`with ker.when(condition):` runs its body only if a scalar condition holds."""
        return TracedBranch(_condition(condition, "when"))

    def variable(self, value: float | Scalar | Variable, dtype: DType | None = None) -> Variable:
        """A scalar that `assign` and the in-place operators change. It has `value`'s dtype unless given another."""
        first = scalar(value)
        return Variable(first, dtype or dtype_of(first))

    def let(self, value: float | Scalar) -> Scalar:
        """Computes a scalar here, once, rather than at each use."""
        return current().let(value, "value")

    def stream(self, steps: Steps, source: Source, *, stages: int = 2) -> Stream:
        """Loads `source[step]` or `source(step)` for each step, with room for `stages`. Every step must be taken."""
        return _stream(steps, _reader(source), stages)

    def pipeline(self, steps: Steps, *sources: Source, stages: int = 2) -> Iterable[tuple[Any, tuple[Any, ...]]]:
        """A loop that gives each step with its tiles of `sources`, while later steps load."""
        return _pipeline(_fixed(steps), sources, stages)

    @contextlib.contextmanager
    def fetch(self, *sources: Global, stages: int = 1) -> Iterator[Any]:
        """`with ker.fetch(window) as tile:` holds it in shared memory. With two stages, the next job's loads early."""
        stream = _stream(1, lambda _: sources[0] if len(sources) == 1 else sources, stages)
        with current().closing(lambda: Release(stream._value)):
            yield stream.take()
        if current().is_nested:  # a later iteration's tile may already be arriving
            current().end(stream._value.slots)

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Warpgroups enter `with ker.turn():` one after another, so that one's products overlap another's arithmetic.

        All must enter equally often, and must not synchronise inside. It has no effect where products do not run in
        the background.
        """
        current().add(TakeTurn())
        with current().closing(PassTurn):
            yield


@repeatable
def _loop(steps: Steps, *, is_pipeline: bool = False, called: object = None) -> Iterator[Any]:
    count = current().let(_step_count(steps), "value")

    def begin() -> tuple[Loop, Sequence[object], object]:
        index = uops.loop_index(uop(count))
        return Loop(index, is_pipeline), [index], _item(steps, index_below(Scalar(index), count))

    current().check_visible(count)
    yield from traced_loop(begin, *bounds(count), called)


@repeatable
def _progression(start: Scalar, stop: Scalar, step: Scalar) -> Iterator[Scalar]:
    if known(step) == 0:
        raise KernelError("range() takes no step of 0")
    count = -((start - stop) // step)
    for turn in _loop(count if known(count) is not None else minimum(maximum(count, 0), INT32[1])):
        yield assume(start + turn * step, min(*bounds(start), *bounds(stop)), max(*bounds(start), *bounds(stop)))


@repeatable
def _while(condition: Callable[[], Condition]) -> Iterator[Scalar]:
    for turn in _loop(INT32[1], called=condition):
        current().add_exit(~_condition(condition(), "while_"), for_good=True)
        yield turn


@repeatable
def _pipeline(steps: Steps, sources: Sequence[Source], stages: int) -> Iterator[tuple[Any, tuple[Any, ...]]]:
    def windows(step: object) -> tuple[object, ...]:
        found = [_reader(source)(step) for source in sources]
        return tuple(window for group in found for window in (group if isinstance(group, tuple) else (group,)))

    stream = _stream(steps, windows, stages)
    for step in _loop(steps, is_pipeline=True):
        yield step, stream.take()
        stream.release()


def _condition(condition: object, taker: str) -> Scalar:
    if isinstance(condition, Scalar | Variable | bool | np.bool_) and (found := scalar(condition)).dtype == dtypes.bool:
        return found
    raise KernelError(
        f"{taker}() takes a scalar bool, not {condition!r}. Read a tile's one element with item(), or choose element "
        "by element with tinytk.where()"
    )


def _fixed(steps: Steps) -> Steps:
    """A variable is read now, though the loop may start later."""
    return steps if isinstance(steps, Blocks) else integer(steps)


def _stream(steps: Steps, read: Callable[[Any], object], stages: int) -> Stream:
    return Stream(_step_count(steps), lambda index: read(_item(steps, index)), static_size(stages, "stages"))


def _reader(source: Source) -> Callable[[Any], object]:
    if isinstance(source, Global):
        return source.__getitem__
    if not callable(source):
        raise KernelError(f"a stream's source is a window of global memory or a function, not {type(source).__name__}")
    return traced_function(source, "a stream's source")


def _count(steps: Steps) -> Int:
    return steps.count if isinstance(steps, Blocks) else steps


def _step_count(steps: Steps) -> Scalar:
    count = +integer(_count(steps))
    if (known(count) or 0) > INT32[1]:
        raise KernelError(f"a loop has at most {INT32[1]} steps, not {known(count)}")
    return count


def _job_counts(axes: Sequence[Steps]) -> tuple[Int, ...]:
    counts = [+integer(_count(axis)) for axis in axes]
    if not axes or any((known(count) or 0) < 0 for count in counts):
        raise KernelError("work() takes at least one count or Blocks, and no negative count")
    return tuple(maximum(count, 0) if (static := known(count)) is None else static for count in counts)


def _job_index(count: Int) -> Scalar:
    last = bounds(count)[1] - 1
    return index_below(variable("job", dtypes.int64 if last > INT32[1] else dtypes.int32), count)


def _item(steps: Steps, index: Scalar) -> Any:
    return visited(steps, index) if isinstance(steps, Blocks) else index
