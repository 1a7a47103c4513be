"""The tensors that PaTH's kernels hand to one another, in named groups.

A group holds Outputs where a kernel is called, Tensors between kernels, and Globals inside one. A gradient has the
group of the thing that it is the gradient of. Intermediates are [batch, head, ...], and tree.py says where tokens lie.
"""

from __future__ import annotations

from typing import Generic, NamedTuple, TypeVar

from tinygrad import Tensor, dtypes
from tinygrad.dtype import DType

import tinytk as tk

from ..matrices import Split
from ..sizes import Size

T = TypeVar("T")


class Inputs(NamedTuple):
    """The op's arguments, with heads before time."""

    q: Tensor
    k: Tensor
    v: Tensor
    w: Tensor
    beta: Tensor
    g: Tensor | None


class Tokens(NamedTuple, Generic[T]):
    """The queries and keys, and the reflections I - beta w w^T that act on them."""

    q: T
    k: T
    w: T
    beta: T


class WY(NamedTuple, Generic[T]):
    """The WY representation of each block's reflections: their product is I - u^T w. This w is the rounded one."""

    w: T
    u: T


class Solved(NamedTuple, Generic[T]):
    """Each block's triangular system, solved."""

    wy: WY[T]
    z: T
    inverse: Split[T]


class Leaves(NamedTuple, Generic[T]):
    """Each block as a leaf of the tree."""

    q_start: T  # its queries, carried to its start
    k_end: T  # its keys, carried to its end
    local: T  # the scores inside it, queries by keys; their gradient is keys by queries


class Levels(NamedTuple, Generic[T]):
    """The queries and keys that meet at each level, carried to the boundary between their two nodes."""

    q: T
    k: T


class Attended(NamedTuple, Generic[T]):
    """The operands of attention between blocks."""

    levels: Levels[T]
    v: T
    gates: T | None  # the sums of g that gates.py describes


class Attention(NamedTuple, Generic[T]):
    """The softmax over some of the keys."""

    o: T
    lse: T  # each row's log-sum-exp, in base 2


class Upstream(NamedTuple, Generic[T]):
    """The output's gradient, and the softmax's statistics: all that backward needs of a query's row."""

    do: T
    lse: T
    delta: T  # rowsum(o * do)


def per_head(like: Tensor, *shape: Size, dtype: DType = dtypes.float32, zeroed: bool = False) -> tk.Output:
    """An intermediate with `like`'s batch and heads."""
    return tk.Output((*like.max_shape[:2], *shape), dtype, zeroed)
