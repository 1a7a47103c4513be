"""swiglu's entry points."""

from __future__ import annotations

import math
from collections.abc import Mapping

from tinygrad import Tensor

import tinytk as tk

from ..checks import check_flags, check_shape, check_tensors, concrete, shape_of
from .passes import swiglu_forward, swiglu_gradients


def swiglu(x: Tensor, y: Tensor | None = None) -> Tensor:
    """silu(x) * y, in x's dtype. Without `y`, x is [..., 2N] with the gate first, and both halves are read in place."""
    shape = _output_shape(x, y)
    axes = {t.uop.axis for t in (x, y) if t is not None and isinstance(t.device, tuple)} - {None}
    if len(axes) > 1:
        raise ValueError(f"x and y must be sharded along one axis, got {sorted(map(str, axes))}")
    if axis := next(iter(axes), None):  # the kernel divides rows, so the sharded axis goes first
        if axis == x.ndim - 1 and y is None:
            raise ValueError(
                f"without y, x holds both halves in its last axis, so it must not be sharded there; got {x.shape} along {axis}"
            )
        return swiglu(x.transpose(0, axis), None if y is None else y.transpose(0, axis)).transpose(0, axis)
    gate, value = _as_matrix(x), None if y is None else _as_matrix(y)
    return swiglu_forward(tk.Output.like(gate, shape=(gate.shape[0], shape[-1])), gate, value)[0].reshape(shape)


def swiglu_backward(
    grad: Tensor, x: Tensor, y: Tensor | None = None, *, with_output: bool = False
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """(dx, dy or None, swiglu(x, y) or None) from one kernel. A hand-written MLP backward can take the output from here, not keep it."""
    check_tensors(grad=grad)
    check_flags(with_output=with_output)
    check_shape("grad", grad, shape := _output_shape(x, y), "of the output")
    gate, value, upstream = _as_matrix(x), None if y is None else _as_matrix(y), _as_matrix(grad)
    results = iter(
        swiglu_gradients(
            tk.Output.like(gate),
            None if value is None else tk.Output.like(value),
            tk.Output.like(gate, shape=upstream.shape) if with_output else None,
            upstream,
            gate,
            value,
        )
    )
    return (
        next(results).reshape(x.shape),
        None if y is None else next(results).reshape(shape),
        next(results).reshape(shape) if with_output else None,
    )


@swiglu_forward.gradient
def _gradients(grads: Mapping[str, Tensor], out: Tensor, x: Tensor, y: Tensor | None) -> dict[str, Tensor | None]:
    return dict(zip("xy", swiglu_backward(grads["out"], x, y), strict=False))


def _output_shape(x: Tensor, y: Tensor | None) -> tuple[int, ...]:
    check_tensors(x=x)
    if x.ndim == 0:
        raise ValueError("x must have at least one axis, got a scalar")
    *outer, width = shape_of(x)
    if y is not None:
        check_tensors(y=y)
        check_shape("y", y, shape_of(x), "of x")
    elif width % 2:
        raise ValueError(f"without y, x holds both halves, so its last axis must be even; got {x.shape}")
    return *outer, width // 2 if y is None else width


def _as_matrix(x: Tensor) -> Tensor:
    return concrete(x).reshape(math.prod(shape_of(x)[:-1]), x.shape[-1])
