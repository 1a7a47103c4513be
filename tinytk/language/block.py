"""The `ker` that a kernel function receives: its block's scope, control flow and pipelines."""
from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeVar

from tinygrad import dtypes

from ..errors import KernelError
from ..trace import Role, backend
from . import schedule
from .flow import author_branch, author_loop, let
from .global_memory import Global
from .rebinding import checked_branch, checked_loop
from .scalar import Int, Scalar, integer, scalar
from .scope import Scope
from .spans import Blocks, static_size
from .streams import Stream

if TYPE_CHECKING:
    from ..targets.base import Target

Choice = TypeVar("Choice")
Steps: TypeAlias = int | Scalar | Blocks
Source: TypeAlias = Global | Callable[[Any], Global | tuple[Global, ...]]


class Block(Scope):
    """One block of threads, running the kernel's statements in the order written."""

    def __init__(self) -> None:
        super().__init__()
        self._scopes: dict[int, Scope] = {}

    @property
    def target(self) -> Target:
        return backend().target

    def choose(self, *candidates: Choice) -> Choice:
        """The first candidate, such as a set of tile sizes, with which the rest of the kernel fits in shared memory."""
        if not candidates:
            raise KernelError("choose() needs at least one candidate")
        return candidates[backend().choose(len(candidates))]

    def launch(self, warps: int = 4, *, occupancy: int = 1) -> None:
        """Sets the block's computing warps, and how many blocks should share a multiprocessor. It comes before any tile."""
        backend().configure(static_size(warps, "warps"), static_size(occupancy, "occupancy"))

    @property
    def warp(self) -> Scope:
        return self._scope_of(1)

    @property
    def warpgroup(self) -> Scope:
        return self._scope_of(4)

    def work(self, *axes: int | Blocks, costs: Literal["rising", "falling"] | None = None, persistent: bool = True) -> Iterator[Any]:
        """Divides the product of `axes` among blocks, and visits this block's jobs. An int axis gives an index and Blocks give a Span.

        `costs` says that jobs get dearer or cheaper along the last axis. A `persistent` block stays for many jobs, so its streams load
        the next while it finishes one; without streams, a block for each job is usually faster.
        """
        if costs not in (None, "rising", "falling"):
            raise KernelError(f"costs is 'rising', 'falling' or None, not {costs!r}")
        counts = [_count(axis) for axis in axes]
        if not axes or not all(isinstance(count, int) and count >= 0 for count in counts):
            raise KernelError("work() takes sizes that are known when tracing. Skip jobs at run time with ker.when()")
        with checked_loop():
            for indices in schedule.jobs(counts, costs, persistent):  # type: ignore[arg-type]
                job = [_item(axis, let(index, "job", Role.BOTH)) for axis, index in zip(axes, indices, strict=True)]
                yield job[0] if len(job) == 1 else tuple(job)

    def range(self, steps: Steps) -> Iterator[Any]:
        """A loop over a count or over Blocks. Its body is traced once, and its length may be a run-time value."""
        with checked_loop():
            for index in author_loop(self.let(integer(_count(steps)))):
                yield _item(steps, index)

    @contextlib.contextmanager
    def when(self, condition: Scalar | bool) -> Iterator[None]:
        """`with ker.when(condition):` runs its body only if a scalar condition holds."""
        if not isinstance(condition, Scalar | bool) or scalar(condition).dtype != dtypes.bool:
            raise KernelError(f"when() takes a scalar bool, not {condition!r}. To choose element by element, use tinytk.where()")
        with checked_branch(), author_branch(scalar(condition)):
            yield

    def let(self, value: float | Scalar) -> Scalar:
        """Computes a scalar here, once, rather than at each use."""
        return let(value, "value", Role.BOTH)

    def stream(self, steps: Steps, source: Source, *, stages: int = 2) -> Stream:
        """Loads `source[step]`, or `source(step)`, for each of `steps`, with room for `stages` of them. Every step must be taken."""
        read = source.__getitem__ if isinstance(source, Global) else source
        return Stream(_count(steps), lambda index: read(_item(steps, index)), static_size(stages, "stages"))

    def pipeline(self, steps: Steps, *sources: Source, stages: int = 2) -> Iterator[tuple[Any, tuple[Any, ...]]]:
        """A loop that gives each step with its tiles of `sources`, while later steps load."""
        def windows(step: Any) -> tuple[Global, ...]:
            found = [source[step] if isinstance(source, Global) else source(step) for source in sources]
            return tuple(window for group in found for window in (group if isinstance(group, tuple) else (group,)))

        stream = self.stream(steps, windows, stages=stages)
        for step in self.range(steps):
            yield step, stream.take()
            stream.release()

    @contextlib.contextmanager
    def fetch(self, *sources: Global, stages: int = 1) -> Iterator[Any]:
        """`with ker.fetch(window) as tile:` holds global tiles in shared memory. With two stages, the next job's load early."""
        stream = self.stream(1, lambda _: sources[0] if len(sources) == 1 else sources, stages=stages)
        yield stream.take()
        stream.release()

    def turn(self) -> contextlib.AbstractContextManager[None]:
        """Warpgroups enter `with ker.turn():` one after another, so that one's products overlap another's arithmetic.

        All must enter equally often, and must not synchronise inside. It has no effect where products do not run in the background.
        """
        return backend().turn()

    def _scope_of(self, warps: int) -> Scope:
        if not self.target.is_gpu:
            warps_here = 1
        elif backend().warps % (warps_here := warps):
            raise KernelError(f"a block of {backend().warps} warps does not divide into groups of {warps}")
        return self._scopes.setdefault(warps, Scope(warps_here))


def _count(steps: Steps) -> Int:
    return steps.count if isinstance(steps, Blocks) else steps


def _item(steps: Steps, index: Scalar) -> Any:
    return steps[index] if isinstance(steps, Blocks) else index
