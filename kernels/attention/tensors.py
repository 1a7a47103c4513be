"""The groups in which attention's tensors travel: as Tensors and Outputs to a kernel, and as Globals inside it."""

from __future__ import annotations

from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")


class Inputs(NamedTuple, Generic[T]):
    """What every pass over the scores reads."""

    q: T  # [batch, heads, queries, dim]
    k: T  # [batch, key heads, keys, dim]
    v: T  # [batch, key heads, keys, value dim]
    mask: T | None = None  # [batch, heads, queries, keys], any of which may be 1
    q_offset: T | None = None  # [batch or 1, 1]
    seeds: T | None = None  # dropout's, [batch, heads]


class Outputs(NamedTuple, Generic[T]):
    """What forward writes. All but `o` are [batch, heads, queries] in float32."""

    o: T
    lse: T
    lse_residue: T | None  # what rounding takes from lse under a huge bias


class KeyGrads(NamedTuple, Generic[T]):
    k: T
    v: T
