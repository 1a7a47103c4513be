"""Runs a hybrid model's gated delta layers through `delta_rule`, in the place that tinygrad keeps for AMD's kernels."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any
from unittest import mock

from tinygrad import Tensor, UOp
from tinygrad.uop.ops import resolve

import tinytk as tk

from ..kernels import delta_rule


@contextlib.contextmanager
def delta_layers(model: Any) -> Iterator[None]:
    """A gate per channel keeps tinygrad's loop, which decays the state's values where `delta_rule` decays its keys."""
    from tinygrad.llm import model as module

    layers: list[Any] = [block.config.ssm for block in model.blk if isinstance(block, module.GatedDeltaNetBlock)]
    if not layers or any(layer.kda or not _suits(layer) for layer in layers) or not _has_target(model):
        yield
        return
    with mock.patch.multiple(
        module, amd_custom_kernels_supported=lambda _: True, gated_delta_prefill=_scan, flash_attention=_attention
    ):
        yield


def _suits(layer: Any) -> bool:
    """Otherwise tinygrad would write its loop out for a whole chunk, or `delta_rule` would refuse."""
    keys, values = layer.state_size, layer.inner_size // layer.time_step_rank
    return bool(keys % 32 == 0 and values % 4 == 0 and max(keys, values) <= 256)


def _has_target(model: Any) -> bool:
    try:
        tk.target_for(model.token_embd.weight.device)
    except tk.TargetError:
        return False
    return True


def _scan(q: Tensor, k: Tensor, v: Tensor, beta: Tensor, decay: Tensor, state: Tensor, start: Tensor) -> Tensor:
    """`state` is [batch, heads, values, keys], and is updated in place. Position 0 starts from zeros."""
    initial = start.eq(0).where(0, state).transpose(2, 3)
    out, final = delta_rule(
        q, k, v, beta, decay.squeeze(-1).log(), scale=1, initial_state=initial, output_final_state=True
    )
    assert final is not None
    return Tensor(out.contiguous().uop.after(state.uop.store(final.transpose(2, 3).cast(state.dtype).uop)))


def _attention(q: Tensor, cache: Tensor, length: int | UOp) -> Tensor:
    """The queries are the last of `length` tokens."""
    queries = q.shape[2]
    mask = (
        Tensor.full((1, 1, queries, length), -math.inf, dtype=q.dtype, buffer=False).triu(length - queries + 1)
        if resolve(queries != 1)
        else None
    )
    return q.scaled_dot_product_attention(
        cache[0, :, :, :length], cache[1, :, :, :length], attn_mask=mask, enable_gqa=True
    )
