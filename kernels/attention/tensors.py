"""The groups in which attention's tensors travel: as Tensors and Outputs to a kernel, and as Globals inside it."""

from __future__ import annotations

from typing import Generic, NamedTuple, TypeVar

from tinygrad import Tensor

from ..sizes import Size

T = TypeVar("T")


class Inputs(NamedTuple, Generic[T]):
    """What every pass over the scores reads.

    Beside a block table, [batch, 1, pages of a sequence], k and v are [1, key heads, pages, page, dim].
    """

    q: T  # [batch, heads, queries, dim]
    k: T  # [batch, key heads, keys, dim]
    v: T  # [batch, key heads, keys, value dim]
    mask: T | None = None  # [batch, heads, queries, keys], any of which may be 1
    q_offset: T | None = None  # [batch or 1, 1]
    seeds: T | None = None  # dropout's, [batch, heads]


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


def runtime_axes(**more: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
    """Of a kernel that takes `Inputs`: the batch, the queries and the keys."""
    return {"*": (0, 2), "inputs.mask": (0, 2, 3), **more}
