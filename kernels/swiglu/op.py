"""swiglu's entry points."""

from __future__ import annotations

import math

from tinygrad import Tensor
from tinygrad.helpers import all_int

import tinytk as tk

from ..checks import check_flags, check_shape, check_tensors, concrete
from ..sizes import Size, last_symbolic_axis
from .passes import Gradients, swiglu_forward, swiglu_gradients


def swiglu(x: Tensor, y: Tensor | None = None) -> Tensor:
    """silu(x) * y, in x's dtype. Without `y`, x is [..., 2N] with the gate first, and both halves are read in place."""
    shape = _output_shape(x, y)
    axis = _sharded_axis(x, y)
    if axis:  # the kernel divides rows, so the sharded axis goes first
        x = x.transpose(0, axis)
        y = None if y is None else y.transpose(0, axis)
        return swiglu(x, y).transpose(0, axis)
    return _from_rows(_swiglu(_as_rows(x), None if y is None else _as_rows(y)), shape)


def swiglu_backward(
    grad: Tensor, x: Tensor, y: Tensor | None = None, *, with_output: bool = False
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """(dx, dy or None, swiglu(x, y) or None) from one kernel.

    A hand-written MLP backward can take the output from here, not keep it.
    """
    check_tensors(grad=grad)
    check_flags(with_output=with_output)
    shape = _output_shape(x, y)
    check_shape("grad", grad, shape, "of the output")
    grad_rows = _as_rows(grad)
    x_rows = _as_rows(x)
    y_rows = None if y is None else _as_rows(y)
    outputs = Gradients(
        dx=tk.Output.like(x_rows),
        dy=None if y_rows is None else tk.Output.like(y_rows),
        out=tk.Output.like(x_rows, shape=grad_rows.shape) if with_output else None,
    )
    (found,) = swiglu_gradients(outputs, grad_rows, x_rows, y_rows)
    dx = _from_rows(found.dx, x.shape)
    dy = None if found.dy is None else _from_rows(found.dy, shape)
    out = None if found.out is None else _from_rows(found.out, shape)
    return dx, dy, out


@tk.op
def _swiglu(x: Tensor, y: Tensor | None) -> tuple[Tensor, tuple[Tensor, Tensor | None]]:
    (out,) = swiglu_forward(tk.Output.like(x, shape=_output_shape(x, y)), x, y)
    return out, (x, y)


@_swiglu.gradient
def _gradients(grad: Tensor, inputs: tuple[Tensor, Tensor | None]) -> dict[str, Tensor | None]:
    dx, dy, _ = swiglu_backward(grad, *inputs)
    return {"x": dx, "y": dy}


def _output_shape(x: Tensor, y: Tensor | None) -> tuple[Size, ...]:
    check_tensors(x=x)
    if x.ndim == 0:
        raise ValueError("x must have at least one axis, got a scalar")
    if y is not None:
        check_tensors(y=y)
        check_shape("y", y, x.shape, "of x")
        return x.shape
    *outer, width = x.shape
    if not isinstance(width, int) or width % 2:
        raise ValueError(
            f"without y, x holds both halves, so its last axis must be even, and not symbolic; got {x.shape}"
        )
    return *outer, width // 2


def _sharded_axis(x: Tensor, y: Tensor | None) -> int | None:
    inputs = [x] if y is None else [x, y]
    axes = {each.uop.axis for each in inputs if isinstance(each.device, tuple)} - {None}
    if len(axes) > 1:
        raise ValueError(f"x and y must be sharded along one axis, got {sorted(map(str, axes))}")
    axis = axes.pop() if axes else None
    if y is None and axis and axis == x.ndim - 1:
        raise ValueError(
            "without y, x holds both halves in its last axis, so it must not be sharded there; "
            f"got {x.shape} along {axis}"
        )
    return axis


def _as_rows(x: Tensor) -> Tensor:
    """A matrix. A symbolic axis cannot be merged with others in place, so it becomes the rows of several."""
    *outer, width = x.shape
    return (
        concrete(x).reshape(math.prod(outer), width)
        if all_int(outer)
        else concrete(x).transpose(last_symbolic_axis(outer), -2)
    )


def _from_rows(x: Tensor, shape: tuple[Size, ...]) -> Tensor:
    return x.reshape(shape) if all_int(shape[:-1]) else x.transpose(last_symbolic_axis(shape[:-1]), -2)
