"""Shortens what the host does before a TinyJit's replay starts, which the GPU waits through at every token."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from tinygrad import Tensor, UOp
from tinygrad.engine import jit, realize
from tinygrad.uop.ops import Ops

from .scheduling import is_rewriting

_tinygrads_inputs, _tinygrads_copy = jit._prepare_jit_inputs, jit._copy_input
_MOST_FORMS = 256
_descriptions: dict[Hashable, tuple[Any, Any]] = {}  # tinygrad's names for a call's Tensors, and their views


def _form(argument: object) -> Hashable | None:
    """All that tinygrad's description of an argument depends on, if it is a whole buffer or a bound Variable."""
    if isinstance(argument, UOp):
        return argument.src[0] if argument.is_bound_var else None
    if type(argument) is not Tensor or not isinstance((u := argument.uop).device, str):
        return None
    buffer = u.src[0] if u.op is Ops.RESHAPE else u
    return (u.op, u.shape, u.dtype, u.device) if buffer.op is Ops.BUFFER and buffer.realized is not None else None


def _inputs(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[list[UOp], dict[str, int], Any, Any]:
    """tinygrad rewrites each argument's graph to describe it, and equal forms get equal descriptions."""
    forms = tuple(map(_form, arguments)) if is_rewriting() and not keywords else (None,)
    if any(form is None for form in forms):
        return _tinygrads_inputs(arguments, keywords)
    buffers = [x.uop.base for x in arguments if isinstance(x, Tensor)]
    values = {x.src[0].expr: x.unbind()[1] for x in arguments if isinstance(x, UOp)}
    if forms not in _descriptions or len({*buffers, *values}) < len(arguments):
        buffers, values, names, views = _tinygrads_inputs(arguments, keywords)
        if len(_descriptions) >= _MOST_FORMS:
            _descriptions.clear()
        _descriptions[forms] = names, views
    return buffers, values, *_descriptions[forms]


def _copy(u: UOp) -> UOp:
    """Of the last token, which the replay overwrites with the next. tinygrad would compile a schedule for it."""
    if not is_rewriting():
        return _tinygrads_copy(u)
    copy = UOp.new_buffer(u.device, u.max_numel(), u.dtype)
    realize.exec_copy(realize.ExecContext(), UOp(Ops.CALL, src=(u, copy, u)), u)
    return copy


jit._prepare_jit_inputs, jit._copy_input = _inputs, _copy
