"""What the kernels are given. A group holds Tensors or Outputs at a call, and Globals inside the kernel.

Without beta, nothing is erased and the rule is linear attention: each token's error E is simply its value. Whatever
serves only the erasing is then None.

A job has one head of the output. An input with fewer heads shares each among a group of those. A tensor with an
entry for each chunk is [batch, heads, slots, ...], with slots numbered as in `Sequences.slots`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from tinygrad import Tensor
from tinygrad.dtype import DType

import tinytk as tk

T = TypeVar("T")

EPSILON = 1e-6  # under the root of `normalize_qk`


@dataclass(frozen=True)
class Recurrence:
    dtype: DType  # of the sweeps' operands
    two_parts: bool  # whether the sweeps split their operands, as products.py explains
    chunk: int  # tokens in one triangular solve
    scale: float
    normalize: bool = False  # q and k
    sharers: int = 1  # the heads that have one state between them


class Inputs(NamedTuple, Generic[T]):
    """Or their gradients."""

    q: T
    k: T
    v: T
    beta: T | None
    g: T | None


class Parts(NamedTuple, Generic[T]):
    """An operand, and what rounding took from it. Only one that needs more bits than its dtype has keeps that."""

    high: T
    low: T | None = None


class Decayed(NamedTuple, Generic[T]):
    """With a gate per channel, the decay cannot wait until after a product, so the operands carry it."""

    queries: T  # from_start * Q
    reading_keys: T | None  # from_start * K
    writing_keys: T  # to_end * K
    whole: T  # a row


class Prepared(NamedTuple, Generic[T]):
    """All that a chunk's tokens do to one another, which does not depend on the state. prepare.py has the formulas."""

    inverse: Parts[T] | None
    scores: Parts[T]
    table: T  # the rows of table.py
    decayed: Decayed[T] | None


class Entry(NamedTuple, Generic[T]):
    """The state that a sweep begins with; zeros if both are None."""

    per_sequence: T | None = None
    per_segment: T | None = None  # transposed. Where time is split, for all but the segment that begins the sweep


class History(NamedTuple, Generic[T]):
    """What a sweep leaves of each chunk, transposed: S as it enters and E; or in reverse, dS as it enters and dR."""

    states: T
    tokens: Parts[T] | None


def chunk_kernel(*states: str) -> Callable[[Callable[..., None]], tk.Kernel]:
    """Batch and time are run-time values. `states` are the paths of the tensors that have no time."""
    return tk.kernel(independent=2, whole=["timeline"], runtime={"*": (0, 2), **dict.fromkeys(states, (0,))})


def has_channel_gates(inputs: Inputs[tk.Global] | Inputs[Tensor]) -> bool:
    return inputs.g is not None and len(inputs.g.shape) == 4


def heads_of(inputs: Inputs[tk.Global] | Inputs[Tensor]) -> int:
    """Of the output."""
    return max(int(inputs.q.shape[1]), int(inputs.v.shape[1]))


def group_size(x: tk.Global, heads: int) -> int:
    """How many of the output's heads share each of x's."""
    return heads // x.shape[1] if heads else 1


def head_in(x: tk.Global, head: tk.Int, heads: int) -> tk.Int:
    """Which of x's heads serves this one of the output's."""
    return head // group_size(x, heads)
