"""What the kernels are given. A group holds Tensors or Outputs at a call, and Globals inside the kernel."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from tinygrad.dtype import DType

import tinytk as tk

T = TypeVar("T")


@dataclass(frozen=True)
class Recurrence:
    """For each token, S = exp(g) S + write_scale k v^T. What is read from S is multiplied by read_scale."""

    dtype: DType  # of the products' operands
    normalize: bool
    read_scale: float
    write_scale: float = 1.0
    reverse: bool = False  # from the last token to the first, as the state's gradient goes


class Inputs(NamedTuple, Generic[T]):
    q: T
    k: T
    v: T
    g: T | None


class Outputs(NamedTuple, Generic[T]):
    o: T
    final: T | None
    inverses: T | None  # of the denominators, with `normalize`


class Writes(NamedTuple, Generic[T]):
    """What builds a state. For the state's gradient, q takes k's place and do takes v's."""

    k: T
    v: T
    g: T | None


class Entry(NamedTuple, Generic[T]):
    """The state that a sweep begins with; zeros if both are None."""

    per_sequence: T | None = None
    per_segment: T | None = None  # where time is split, for all but the segment that begins the sweep


def sweep_kernel(*states: str) -> Callable[[Callable[..., None]], tk.Kernel]:
    """Batch and time are run-time values. `states` are the paths of the tensors that have no time."""
    return tk.kernel(independent=2, whole=["timeline"], runtime={"*": (0, 2), **dict.fromkeys(states, (0,))})
