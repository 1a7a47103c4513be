"""Where a symbolic axis ends, in a kernel that is compiled for its largest size."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Generic, NamedTuple, TypeVar

import tinytk as tk

from ..indices import Axis, Digit

Length = TypeVar("Length")


class Limit(NamedTuple, Generic[Length]):
    """Nothing reads the results whose `digit` is `length` or more. If it `is_exact`, they must not be stored."""

    digit: Digit
    length: Length
    is_exact: bool = False


def skip_beyond(ker: tk.Block, limit: Limit[tk.Scalar] | None, job: Mapping[Axis, Any]) -> None:
    """Ends a job that has only such results. It has an index or a Span for each of its axes."""
    if limit is None or not isinstance(axis := limit.digit.of, Axis) or axis not in job:
        return
    span = job[axis] if isinstance(job[axis], tk.Span) else tk.Span(job[axis], 1)
    period = limit.digit.step * limit.digit.size
    start = span.start % period
    wraps = start + span.size > period if period < axis.size else False
    ker.continue_((start >= limit.length * limit.digit.step) & ~tk.apply(lambda x: x, wraps))
