"""The entry points of PaTH attention, and their gradients."""

from __future__ import annotations

from typing import NoReturn

from tinygrad import Tensor
from tinygrad.uop.ops import UOp

import tinytk as tk

from ..checks import check_flags, scale_or_default, warn_if_swapped
from ..packing import check_cu_seqlens
from ..sizes import is_one, largest, smallest
from .arguments import Arguments, check_position
from .backward import backward
from .extend import extend
from .forward import Results, Saved, forward, plan_for
from .groups import Inputs, Tokens
from .step import Cache, step
from .tree import LONGEST, Plan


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

    H_t is I - beta_t w_t w_t^T. q is [B, H, T, K]; k and w are [B, Hk, T, K], where Hk divides H; v is [B, Hk, T, V];
    beta is [B, Hk, T]; g is [B, H, T]. `head_first=False` swaps heads and time throughout.

    Returns the output, [B, H, T, V] in q's dtype, and with `use_cache` each key carried to its sequence's last
    position, in float32 and without a gradient.
    """
    check_flags(use_cache=use_cache, deterministic=deterministic, head_first=head_first)
    given = Arguments(head_first, g, q=q, k=k, v=v, w=w, beta=beta)
    batch, heads, longest, dim = given["q"].max_shape
    length = given["q"].shape[2]
    _check_length(longest)
    given.require("k", batch, given.key_heads, length, dim)
    given.require("v", batch, given.key_heads, length, given.value_dim("v"))
    given.require("w", batch, given.key_heads, length, dim)
    given.require("beta", batch, given.key_heads, length)
    given.require("g", batch, heads, length)
    warn_if_swapped(heads, longest, head_first)
    bounds = check_cu_seqlens(cu_seqlens, batch, longest, q)

    inputs = Inputs(given["q"], given["k"], given["v"], given["w"], given["beta"], given.get("g"))
    plan = plan_for(inputs.q, inputs.v, scale_or_default(scale, dim))
    o, key_cache = _attention(inputs, bounds, plan=plan, use_cache=use_cache, deterministic=deterministic)
    return given.turned(o), None if key_cache is None else given.turned(key_cache)


def _check_length(longest: int) -> None:
    if longest > LONGEST:
        raise ValueError(f"q may have at most {LONGEST} tokens, got {longest}")


@tk.op
def _attention(
    inputs: Inputs, cu_seqlens: Tensor | None, *, plan: Plan, use_cache: bool, deterministic: bool
) -> tuple[Results, Saved]:
    return forward(inputs, cu_seqlens, plan, use_cache)


@_attention.gradient
def _attention_gradient(
    grads: Results, saved: Saved, *, plan: Plan, use_cache: bool, deterministic: bool
) -> dict[str, Inputs]:
    if grads.key_cache is not None:
        raise RuntimeError("path_attention's key cache has no gradient. detach() it before it reaches a loss")
    return {"inputs": backward(grads.o, saved, plan, deterministic)}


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
    """Attends from T new tokens that start at `position`: an int, a bound Variable, or an int Tensor of one entry or B.

    q, k, w and beta are those tokens', with a time axis of T. `key_cache` [B, Hk, capacity, K] holds the carried keys
    before `position`. `value_cache` [B, Hk, capacity, V] and g [B, H, capacity] hold every token's before
    `position + T`; what follows is never read.

    Returns the output [B, H, T, V], and the next key cache in float32. Neither has a gradient.
    """
    check_flags(head_first=head_first)
    given = Arguments(head_first, g, q=q, k=k, w=w, beta=beta, key_cache=key_cache, value_cache=value_cache)
    batch, heads, longest, dim = given["q"].max_shape
    length = given["q"].shape[2]
    capacity = given["key_cache"].shape[2]
    _check_length(longest)
    given.require("k", batch, given.key_heads, length, dim)
    given.require("w", batch, given.key_heads, length, dim)
    given.require("beta", batch, given.key_heads, length)
    given.require("key_cache", batch, given.key_heads, 1 if largest(capacity) == 0 else capacity, dim)
    given.require("value_cache", batch, given.key_heads, capacity, given.value_dim("value_cache"))
    given.require("g", batch, heads, capacity)
    if smallest(length) > largest(capacity):
        raise ValueError(f"q's {smallest(length)} tokens must fit in key_cache, whose capacity is {largest(capacity)}")
    position = check_position(position, batch, largest(capacity), smallest(length), q)

    tokens = Tokens(given["q"], given["k"], given["w"], given["beta"])
    cache = Cache(given["key_cache"], given["value_cache"], given.get("g"))
    o, new_keys = _step(tokens, cache, position, scale=scale_or_default(scale, dim))
    return given.turned(o), given.turned(new_keys)


@tk.op
def _step(
    tokens: Tokens[Tensor], cache: Cache[Tensor], position: Tensor, *, scale: float
) -> tuple[tuple[Tensor, Tensor], None]:
    advance = step if is_one(tokens.q.shape[2]) else extend
    return advance(tokens, cache, position, scale), None


@_step.gradient
def _step_gradient(grads: object, saved: None, *, scale: float) -> NoReturn:
    raise RuntimeError("path_attention_step has no gradient. Train with path_attention, or detach() the step's results")
