"""Makes an update in place reach every Tensor that shares the memory, and happen once."""

from __future__ import annotations

import sys
from typing import NoReturn

from tinygrad import UOp
from tinygrad.tensor import all_tensors
from tinygrad.uop.ops import Ops, PatternMatcher, UPat


def replace_under_views(old: UOp, new: UOp) -> None:
    """Every Tensor that is `old`, or a view of it, becomes the same view of `new`. What was computed from it stays."""
    for reference in list(all_tensors):
        if (tensor := reference()) is not None and tensor.uop.base is old:
            tensor.uop = tensor.uop.substitute({old: new}, walk=True)


def refuse_gradient(*_: object, **__: object) -> NoReturn:
    """The grad_fxn of a launch that updates in place, by which such a launch is also known."""
    raise RuntimeError("a Tensor that a kernel has updated in place has no gradient. detach() it, or use an Output")


def _is_update(after: UOp) -> bool:
    call = after.src[-1]
    if after.op is not Ops.AFTER or call.op is not Ops.CALL:
        return False
    return _is_update(after.src[0]) if call.src[0].op is Ops.LINEAR else call.arg.grad_fxn is refuse_gradient


def _leave_outside(ctx: tuple[list[UOp], object], after: UOp) -> UOp | None:
    """The caller's Tensor holds the update too, so a copy in a @function's body would repeat it. Make it an input."""
    if not _is_update(after):
        return None
    inputs, _ = ctx
    inputs.append(after.substitute({x.param_like(slot): x for slot, x in enumerate(inputs)}, walk=True))
    return inputs[-1].param_like(len(inputs) - 1)


_function = sys.modules["tinygrad.function"]  # tinygrad's attribute of that name is the decorator
_function.pm_ctx = PatternMatcher([(UPat(Ops.AFTER, name="after"), _leave_outside)]) + _function.pm_ctx  # type: ignore[attr-defined]
