"""causal_conv1d's entry point, and its gradient."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from tinygrad import Tensor, dtypes
from tinygrad.helpers import all_int

import tinytk as tk

from ..checks import check_flags, check_only_time_varies, check_shape, check_tensors, concrete
from ..packing import check_cu_seqlens, slot_count
from .passes import Coefficients, Gradients, Inputs, Results, conv_backward, conv_filter_gradients, conv_forward
from .tiles import BACKWARD_STEPS

MOST_TAPS = 8

_Saved: TypeAlias = tuple[Inputs[Tensor], Coefficients[Tensor], Tensor | None]


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    *,
    silu: bool = False,
    cu_seqlens: Tensor | Sequence[int] | None = None,
) -> tuple[Tensor, Tensor | None]:
    """A depthwise convolution over each token and the W - 1 before it. Returns o, and the last state or None.

    x and o are [B, T, D], weight is [D, W] with W at most 8, and bias is [D]. The last tap meets the newest token.
    A state holds the last W - 1 inputs, oldest first: [B, W - 1, D], or [sequences, W - 1, D] with `cu_seqlens`.
    Both results have x's dtype.
    """
    check_tensors(x=x, weight=weight)
    check_flags(output_final_state=output_final_state, silu=silu)
    if x.ndim != 3:
        raise ValueError(f"x must be [batch, time, width], got {x.shape}")
    check_only_time_varies("x", x, 1)
    batch, length, width = x.max_shape
    if weight.ndim != 2 or not all_int(weight.shape) or weight.shape[0] != width:
        raise ValueError(f"weight must be [width, taps] with x's width {width}, got {weight.shape}")
    taps = weight.max_shape[1]
    if not 1 <= taps <= MOST_TAPS:
        raise ValueError(f"weight must have from 1 to {MOST_TAPS} taps, got {taps}")
    if bias is not None:
        check_tensors(bias=bias)
        check_shape("bias", bias, (width,), "[width]")
        bias = concrete(bias)
    bounds = check_cu_seqlens(cu_seqlens, batch, length, x, initial_state)
    sequences = batch if bounds is None else bounds.max_shape[0] - 1
    state_shape = sequences, taps - 1, width
    if initial_state is not None:
        check_tensors(initial_state=initial_state)
        check_shape("initial_state", initial_state, state_shape, "[sequences, taps - 1, width]")
        initial_state = concrete(initial_state)

    inputs = Inputs(concrete(x), initial_state)
    coefficients = Coefficients(concrete(weight), bias)
    final_shape = state_shape if output_final_state else None
    o, final = _convolve(inputs, coefficients, bounds, silu=silu, final_shape=final_shape)
    return o, final


@tk.op
def _convolve(
    inputs: Inputs[Tensor],
    coefficients: Coefficients[Tensor],
    cu_seqlens: Tensor | None,
    *,
    silu: bool,
    final_shape: tuple[int, ...] | None,
) -> tuple[Results[Tensor], _Saved]:
    outputs = Results(
        o=tk.Output.like(inputs.x, zeroed=cu_seqlens is not None),  # no job visits the padding
        final=None if final_shape is None else tk.Output(final_shape, inputs.x.dtype),
    )
    (results,) = conv_forward(outputs, inputs, coefficients, cu_seqlens, silu=silu)
    return results, (inputs, coefficients, cu_seqlens)


@_convolve.gradient
def _convolve_gradient(
    given: Results[Tensor | None],
    saved: _Saved,
    *,
    silu: bool,
    final_shape: tuple[int, ...] | None,
) -> dict[str, Inputs[Tensor] | Coefficients[Tensor]]:
    inputs, coefficients, cu_seqlens = saved
    x, initial = inputs
    weight, bias = coefficients
    batch, length, width = x.shape
    do = x.const_like(0) if given.o is None else given.o
    slots = slot_count(length, BACKWARD_STEPS, cu_seqlens)
    outputs = Gradients(
        x=tk.Output.like(x, zeroed=cu_seqlens is not None),
        initial=None if initial is None else tk.Output(initial.shape, initial.dtype),
        sums=tk.Output((batch, slots, weight.shape[1] + 1, width), dtypes.float32),
    )
    (grads,) = conv_backward(outputs, Results(do, given.final), inputs, coefficients, cu_seqlens, silu=silu)
    bias_output = None if bias is None else tk.Output((1, width), bias.dtype)
    dweight, *dbias = conv_filter_gradients(tk.Output((1, *weight.shape), weight.dtype), bias_output, grads.sums)
    return {
        "inputs": Inputs(grads.x, grads.initial),
        "coefficients": Coefficients(dweight[0], dbias[0][0] if dbias else None),
    }
