"""The entry points of PaTH attention: their checks, and the layouts they take."""

from __future__ import annotations

import numbers
from typing import Any

from tinygrad import Tensor, dtypes
from tinygrad.uop.ops import UOp

from ..checks import (
    as_int32,
    check_flags,
    check_head_dim,
    check_tensors,
    concrete,
    int_tensor,
    scale_or_default,
    shape_of,
    warn_if_swapped,
)
from ..packing import check_cu_seqlens
from .attend import path_near
from .backward import gradients
from .forward import forward
from .step import step

path_near.gradient(gradients)

LARGEST_DIM = 128


def path_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    w: Tensor,
    beta: Tensor,
    g: Tensor | None = None,
    scale: float | None = None,
    cu_seqlens: Tensor | list[int] | None = None,
    use_cache: bool = False,
    *,
    deterministic: bool = False,
    head_first: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """Causal attention whose logit for query i and key j is scale * (q_i . H_i ... H_{j+1} k_j + g_{j+1} + ... + g_i).

    H_t is I - beta_t w_t w_t^T. q is [B, H, T, K]; k and w are [B, Hk, T, K], where Hk divides H; v is [B, Hk, T, V]; beta is [B, Hk, T];
    g is [B, H, T]. `head_first=False` swaps heads and time throughout. Returns the output, [B, H, T, V] in q's dtype, and with `use_cache`
    each key carried to its sequence's last position, in float32 and without a gradient.
    """
    check_flags(use_cache=use_cache, deterministic=deterministic, head_first=head_first)
    given = _Arguments(head_first, g, q=q, k=k, v=v, w=w, beta=beta)
    (batch, heads, length, dim), key_heads = shape_of(given["q"]), given.key_heads
    given.require("k", batch, key_heads, length, dim)
    given.require("v", batch, key_heads, length, given.value_dim("v"))
    given.require("w", batch, key_heads, length, dim)
    given.require("beta", batch, key_heads, length)
    given.require("g", batch, heads, length)
    warn_if_swapped(heads, length, head_first)
    o, cache = forward(
        given["q"],
        given["k"],
        given["v"],
        given["w"],
        given["beta"],
        given.get("g"),
        check_cu_seqlens(cu_seqlens, batch, length, q),
        scale=scale_or_default(scale, dim),
        use_cache=use_cache,
        deterministic=deterministic,
    )
    return given.turned(o), None if cache is None else given.turned(cache)


def path_attention_step(
    q: Tensor,
    k: Tensor,
    w: Tensor,
    beta: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    position: int | UOp | Tensor,
    g: Tensor | None = None,
    scale: float | None = None,
    *,
    head_first: bool = True,
) -> tuple[Tensor, Tensor]:
    """Attends from one new token at `position`: an int, a bound Variable, or an int Tensor of one entry or B. It has no gradient.

    q, k, w and beta are that token's, with a time axis of 1. `key_cache` [B, Hk, capacity, K] holds the carried keys before `position`.
    `value_cache` [B, Hk, capacity, V] and g [B, H, capacity] hold every token's up to and including it; what follows is never read.
    Returns the output [B, H, 1, V], and the next key cache in float32.
    """
    check_flags(head_first=head_first)
    given = _Arguments(head_first, g, q=q, k=k, w=w, beta=beta, key_cache=key_cache, value_cache=value_cache)
    (batch, heads, _, dim), key_heads, capacity = shape_of(given["q"]), given.key_heads, shape_of(given["key_cache"])[2]
    given.require("q", batch, heads, 1, dim)
    given.require("k", batch, key_heads, 1, dim)
    given.require("w", batch, key_heads, 1, dim)
    given.require("beta", batch, key_heads, 1)
    given.require("key_cache", batch, key_heads, max(capacity, 1), dim)
    given.require("value_cache", batch, key_heads, capacity, given.value_dim("value_cache"))
    given.require("g", batch, heads, capacity)
    o, cache = step(
        given["q"],
        given["k"],
        given["w"],
        given["beta"],
        given["key_cache"],
        given["value_cache"],
        given.get("g"),
        _position(position, batch, capacity, q),
        scale=scale_or_default(scale, dim),
    )
    return given.turned(o), given.turned(cache)


class _Arguments(dict[str, Tensor]):
    """A call's tensors by name, with heads before time."""

    def __init__(self, head_first: bool, g: Tensor | None, **tensors: Any) -> None:
        self._head_first = head_first
        tensors |= {} if g is None else {"g": g}
        check_tensors(**tensors)
        for name, tensor in tensors.items():
            if tensor.ndim != (rank := 3 if name in ("beta", "g") else 4):
                raise ValueError(f"{name} must have {rank} axes, {self._axes(rank)}, got shape {tensor.shape}")
            self[name] = self.turned(concrete(tensor))
        (_, heads, _, dim), self.key_heads = shape_of(self["q"]), shape_of(self["k"])[1]
        if self.key_heads == 0 or heads % self.key_heads or heads == 0:
            raise ValueError(
                f"k's heads must divide q's; got q {tensors['q'].shape} and k {tensors['k'].shape}, read as {self._axes(4)}"
            )
        check_head_dim("q", dim, LARGEST_DIM)

    def turned(self, tensor: Tensor) -> Tensor:
        return tensor if self._head_first else tensor.transpose(1, 2)

    def value_dim(self, name: str) -> int:
        check_head_dim(name, dim := shape_of(self[name])[3], LARGEST_DIM)
        return dim

    def require(self, name: str, *shape: int) -> None:
        if name in self and self[name].shape != shape:
            needed = shape if self._head_first else (shape[0], shape[2], shape[1], *shape[3:])
            raise ValueError(
                f"{name} must have shape {needed}, as {self._axes(len(shape))}, got {self.turned(self[name]).shape}"
            )

    def _axes(self, rank: int) -> str:
        return f"[batch, {'heads, time' if self._head_first else 'time, heads'}{', dim' * (rank == 4)}]"


def _position(position: Any, batch: int, capacity: int, like: Tensor) -> Tensor:
    """As an int32 Tensor, so that a new value never recompiles. A Tensor's contents are clamped in the kernel."""
    if isinstance(position, UOp):
        position = Tensor(position)
    elif isinstance(position, numbers.Integral) and not isinstance(position, bool):
        if not 0 <= int(position) < capacity:
            raise ValueError(f"position must be from 0 to {capacity - 1}, the cache's last place, got {position}")
        position = int_tensor([int(position)], like)
    if not isinstance(position, Tensor) or not dtypes.is_int(position.dtype):
        raise TypeError(f"position must be an int, a bound Variable or an int Tensor, got {position!r}")
    if position.shape not in ((), (1,), (batch,)):
        raise ValueError(
            f"position must have one entry, or one for each of the {batch} rows of the batch, got shape {position.shape}"
        )
    return as_int32(position).reshape(-1)
