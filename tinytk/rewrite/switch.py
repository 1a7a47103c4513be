"""`accelerate`, and the switch that it returns."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Collection, Hashable
from typing import Any

from tinygrad import Context, Device, UOp

import tinytk as tk

from ..adapter import deferred, probes, realizing, replays, scheduling, uploads  # noqa: F401  (three only patch)
from ..kernels.attention.switch import replace_attention
from ..targets.choose import forced_name
from . import checking, report
from .assembly import Assembly, planned
from .expressions import Unsupported
from .graph import Graph
from .settings import KINDS, PRECISIONS, Kind, Precision, Settings
from .simplify import simplified
from .written_attention import with_attention_marked


def accelerate(*, float32: Precision = "tf32", without: Collection[Kind] = (), check: bool = False) -> Switch:
    """From now on, tinytk's kernels compute what they can of every graph that tinygrad schedules.

    `float32` is how the operands of a float32 product are rounded. `without` lists kinds of work to leave to tinygrad.
    With `check`, tinygrad computes each piece too, and the first that disagrees raises a Disagreement.
    TINYTK_ACCELERATE=0 makes this call do nothing.
    """
    if float32 not in PRECISIONS:
        raise ValueError(f"float32 must be one of {PRECISIONS}, got {float32!r}")
    kinds: list[Any] = [without] if isinstance(without, str) or not isinstance(without, Collection) else list(without)
    if unknown := [kind for kind in kinds if kind not in KINDS]:
        raise ValueError(f"without must list kinds of work among {KINDS}, got {unknown[0]!r}")
    if not isinstance(check, bool):
        raise TypeError(f"check must be True or False, got {check!r}")
    return Switch(Settings(float32, frozenset(kinds), check))


class Switch:
    """`close()`, or leaving its `with`, undoes `accelerate`. What TinyJit has captured stays as it was captured."""

    def __init__(self, settings: Settings):
        self._rewriter = Rewriter(settings)
        self._undo = contextlib.ExitStack()
        self._is_off = os.environ.get("TINYTK_ACCELERATE") == "0"
        if settings.check:
            probes.install()
        if not self._is_off:
            self._undo.enter_context(scheduling.install(self._rewriter))
        if not self._is_off and "attention" not in settings.without:
            self._undo.enter_context(replace_attention(settings.float32))

    def close(self) -> None:
        self._undo.close()

    def report(self) -> str:
        """A table of the work that was taken over or left, largest first. Each distinct graph counts once."""
        if self._is_off:
            return "Nothing was taken over, since TINYTK_ACCELERATE is 0."
        return report.table(work for works in self._rewriter.works.values() for work in works)

    def __enter__(self) -> Switch:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Rewriter:
    def __init__(self, settings: Settings):
        self.works: dict[bytes, list[report.Work]] = {}  # by the graph's key
        self._settings = settings
        self._has_warned = False

    def circumstances(self) -> Hashable:
        return forced_name(), self._is_checking

    def scheduled(self, graph: UOp, is_aligned: bool) -> UOp:
        self._warn_without_target(graph)
        swapped, works = self._with_attention(graph)
        try:
            if not is_aligned:
                raise Unsupported("it writes to a slice of a buffer that is not aligned to 16 bytes")
            with Context(SPEC=0):  # a product's terms need not fit in memory, or in an index
                rewritten, more = self._rewritten(swapped)
            linear = _scheduled_in_order(swapped if rewritten is None else rewritten)
        except Unsupported as reason:
            linear, more = scheduling.schedule_as_is(swapped), [report.left_whole(graph, str(reason))]
        self.works[graph.key] = works + more
        return linear

    @property
    def _is_checking(self) -> bool:
        return self._settings.check and probes.are_run()

    def _with_attention(self, graph: UOp) -> tuple[UOp, list[report.Work]]:
        graph, swaps = deferred.swapped(graph)
        if not swaps:
            return graph, []
        comparisons = [checking.of_attention(swap) for swap in swaps if self._is_checking and swap.value is not None]
        return deferred.without_copies(UOp.sink(*graph.src, *comparisons)), report.of_attention(swaps)

    def _rewritten(self, graph: UOp) -> tuple[UOp | None, list[report.Work]]:
        """The graph is None if nothing was taken."""
        graph, written = simplified(graph), list[report.Work]()
        if "attention" not in self._settings.without:
            graph, written = self._with_attention(with_attention_marked(graph, self._settings.float32))
        roots, launches = planned(Graph(simplified(graph) if written else graph, self._settings))
        works = [*written, *map(report.taken, launches), *report.left(roots)]
        if not launches:
            return graph if written else None, works
        assembly = Assembly(roots, launches)
        checked = launches if self._is_checking else []
        comparisons = [u for launch in checked for u in checking.comparisons(launch, assembly.values)]
        return UOp.sink(*assembly.sink.src, *comparisons), works

    def _warn_without_target(self, graph: UOp) -> None:
        devices = {u.device for u in graph.src if u.device is not None}
        for device in () if self._has_warned else devices:
            if device != Device.DEFAULT and str(device).startswith(scheduling.HOLD_DATA_ONLY):
                continue
            try:
                tk.target_for(device)
            except tk.TargetError as error:
                warnings.warn(f"accelerate() leaves all work on {device} to tinygrad: {error}", stacklevel=1)
                self._has_warned = True
                return


def _scheduled_in_order(graph: UOp) -> UOp:
    try:
        return scheduling.schedule_as_is(graph)
    except RuntimeError as error:
        if "cycle" not in str(error):
            raise
        raise Unsupported("its updates in place leave our kernels no order to run in") from error
