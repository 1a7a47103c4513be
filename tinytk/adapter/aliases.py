"""Finds the Tensors that share memory."""

from __future__ import annotations

from tinygrad import UOp
from tinygrad.tensor import all_tensors


def replace_under_views(old: UOp, new: UOp) -> None:
    """Every Tensor that is `old`, or a view of it, becomes the same view of `new`. What was computed from it stays."""
    for reference in list(all_tensors):
        if (tensor := reference()) is not None and tensor.uop.base is old:
            tensor.uop = tensor.uop.substitute({old: new}, walk=True)
