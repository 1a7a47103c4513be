"""The groups in which attention's tensors travel: as Tensors and Outputs to a kernel, and as Globals inside it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

from tinygrad import Tensor

from ..sizes import EVERY_AXIS, Size

T = TypeVar("T")

WHOLE = "cu_seqlens", "inputs.key_bounds", "inputs.closed"  # what every device holds all of


class Closed(NamedTuple, Generic[T]):
    """The tensors that `score_mod` and `mask_mod` read."""

    score: tuple[T, ...] = ()
    mask: tuple[T, ...] = ()


class Numbering(NamedTuple, Generic[T]):
    """Where tensors are sharded, each device's batches and heads as the caller counts them."""

    batches: T  # [batch, 1]
    heads: T  # [1, heads]


class Descales(NamedTuple, Generic[T]):
    """The factors that fp8 tensors stand without. Each is [batch or 1, key heads or 1]."""

    q: T | None
    k: T | None
    v: T | None


class Inputs(NamedTuple, Generic[T]):
    """What every pass over the scores reads.

    Beside a block table, [batch, 1, pages of a sequence], k and v are [1, key heads, pages, page, dim].
    """

    q: T  # [batch, heads, queries, dim]
    k: T  # [batch, key heads, keys, dim]
    v: T  # [batch, key heads, keys, value dim]
    mask: T | None = None  # [batch, heads, queries, keys], any of which may be 1
    q_offset: T | None = None  # [batch or 1, 1]; with `key_bounds`, [sequences or 1, 1]
    seeds: T | None = None  # dropout's, [batch, heads]
    key_bounds: T | None = None  # cu_seqlens_k
    closed: Closed[T] | None = None
    numbering: Numbering[T] | None = None
    descales: Descales[T] | None = None
    visits: T | None = None  # the blocks that masks leave, as skipping.py lists them
    key_visits: T | None = None  # a BlockMask's for each block of keys, which backward takes as `visits`


class Outputs(NamedTuple, Generic[T]):
    """What forward writes. All but `o` are [batch, heads, queries] in float32.

    A weight is exp2(factor * (logit - offset) - log_total). One number would not do: beside a huge peak, float32 has
    no bits left for the logarithm of the sum.
    """

    o: T
    lse: T | None  # for the caller alone
    offset: T  # 0 for an ordinary row; otherwise its peak, exactly as the softmax held it
    log_total: T  # -inf for a row with nothing to weigh
    sink_weight: T | None


class KeyGrads(NamedTuple, Generic[T]):
    k: T
    v: T


def key_count(k: Tensor, block_table: Tensor | None) -> Size:
    """Of one sequence."""
    return k.shape[2] if block_table is None else block_table.shape[2] * k.shape[3]


def runtime_axes(**more: Sequence[int]) -> dict[str, Sequence[int]]:
    """Of a kernel that takes `Inputs`: the batch, the queries and the keys."""
    return {"*": (0, 2), "inputs.mask": (0, 2, 3), "inputs.visits": (0, 2, 3), "inputs.closed": EVERY_AXIS, **more}
