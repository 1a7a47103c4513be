"""Shortens what the host does around a TinyJit's replay, since a small model's GPU idles meanwhile."""

from __future__ import annotations

import contextlib
import functools
import struct
import weakref
from collections.abc import Hashable
from typing import Any

from tinygrad import Tensor, UOp, dtypes
from tinygrad.device import Buffer
from tinygrad.dtype import DType
from tinygrad.engine import jit, realize
from tinygrad.helpers import PROFILE
from tinygrad.uop.ops import Ops

from .scheduling import is_rewriting

_tinygrads_inputs, _tinygrads_copy = jit._prepare_jit_inputs, jit._copy_input
_tinygrads_simplify, _tinygrads_from_list = UOp.simplify, UOp._frompy
_tinygrads_read = Buffer.as_memoryview
_MOST_FORMS = 256
_MOST_SPARE_BYTES = 4096
_SIZES = (dtypes.weakint, dtypes.int32, dtypes.bool)
_descriptions: dict[Hashable, tuple[Any, Any]] = {}  # tinygrad's names for a call's Tensors, and their views
_spares: weakref.WeakKeyDictionary[UOp, UOp] = weakref.WeakKeyDictionary()  # where each small input was last copied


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
    if (copy := _spares.get(u)) is None:
        copy = UOp.new_buffer(u.device, u.max_numel(), u.dtype)
        if u.max_numel() * u.dtype.itemsize <= _MOST_SPARE_BYTES and isinstance(u.device, str):
            _spares[u] = copy
    realize.exec_copy(realize.ExecContext(), UOp(Ops.CALL, src=(u, copy, u)), u)
    return copy


def _read(buffer: Buffer, allow_zero_copy: bool = False, force_zero_copy: bool = False, no_sync: bool = False) -> Any:
    """Such as the next token. tinygrad would build and compile a schedule for the one copy."""
    if not is_rewriting() or allow_zero_copy or force_zero_copy or PROFILE or not buffer.is_initialized():
        return _tinygrads_read(buffer, allow_zero_copy, force_zero_copy, no_sync)
    contents = memoryview(bytearray(buffer.nbytes))
    buffer.allocator._copyout(contents, buffer._buf)
    return contents


def _simplify(u: UOp, tracked: bool = False) -> UOp:
    """Slicing a prompt at Variables simplifies the same few sizes dozens of times."""
    if tracked or not is_rewriting():
        return _tinygrads_simplify(u, tracked)
    are_sizes = all(x.dtype in _SIZES and x.device is None for x in (u.src if u.op is Ops.SINK else (u,)))
    return _simplified(u) if are_sizes else _tinygrads_simplify(u, tracked)


@functools.lru_cache(maxsize=512)
def _simplified(u: UOp) -> UOp:
    """tinygrad never looks at what a Variable is bound to, so prompts of all lengths can share one answer."""
    bindings = [x for x in u.toposort() if x.op is Ops.AFTER]
    standard = {x: _standard_binding(x.src[0]) for x in bindings if x.is_bound_var}
    original = {new: old for old, new in standard.items()}
    can_swap_back = len(original) == len(bindings)  # each Variable is bound once, and to a number
    if not can_swap_back or original == standard:
        return _tinygrads_simplify(u)
    return _swapped(_simplified(_swapped(u, standard)), original)


@functools.lru_cache(maxsize=64)
def _standard_binding(variable: UOp) -> UOp:
    return variable.after(variable.store(variable.const_like(0)))


def _swapped(u: UOp, swaps: dict[UOp, UOp]) -> UOp:
    """`substitute` would take as long as simplifying does."""
    new = dict(swaps)
    for x in u.toposort(lambda x: x not in swaps):
        new[x] = x.replace(src=tuple(new[source] for source in x.src))
    return new[u]


def _from_list(values: Any, dtype: DType, device: Any = None) -> UOp:
    """tinygrad converts a list one number at a time, and a prompt's list is as long as the whole context."""
    if is_rewriting() and dtype == dtypes.int32 and type(values) is list and set(map(type, values)) == {int}:
        with contextlib.suppress(struct.error):  # a number that must wrap
            values = struct.pack(f"{len(values)}i", *values)
    return _tinygrads_from_list(values, dtype, device)


jit._prepare_jit_inputs, jit._copy_input = _inputs, _copy
Buffer.as_memoryview = _read  # type: ignore[method-assign, assignment]
UOp.simplify, UOp._frompy = _simplify, staticmethod(_from_list)  # type: ignore[method-assign, assignment]
