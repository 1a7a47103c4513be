"""Copies a new batch or prompt to its device without scheduling it, which would idle the GPU for milliseconds."""

from __future__ import annotations

from typing import cast

from tinygrad import Tensor, UOp, tensor
from tinygrad.device import Buffer
from tinygrad.engine import realize
from tinygrad.uop.ops import Ops

from .scheduling import HOLD_DATA_ONLY, is_rewriting

_tinygrads = Tensor.linear_with_vars


def _unshaped(u: UOp) -> UOp:
    return _unshaped(u.src[0]) if u.op is Ops.RESHAPE else u


def _whole(u: UOp) -> UOp | None:
    """The host's buffer, if `u` is an array or a list that is copied to one device."""
    if u.op is not Ops.COPY or not isinstance(u.device, str) or u.device.startswith(HOLD_DATA_ONLY):
        return None
    source = _unshaped(u.src[0])
    is_filled = source.op is Ops.BUFFER and source.device in ("NPY", "PYTHON") and source.realized is not None
    return source if is_filled and source.max_numel() else None


def _chunk(u: UOp) -> UOp | None:
    """A host buffer for `u`, if it is `row[:, start : start + length].contiguous()` with a Variable's length.

    The row must be from a list. It is left on the host, where an array could change before it is copied.
    """
    if u.op is not Ops.CONTIGUOUS or (cut := u.src[0]).op is not Ops.SHRINK:
        return None
    if (row := _whole(_unshaped(cut.src[0]))) is None or row.device != "PYTHON":
        return None
    *others, (start, length) = cut.marg
    first, count = _value(start), _value(length)
    if first is None or count is None or isinstance(length, int):
        return None
    is_one_row = all(size == 1 for size in cut.src[0].max_shape[:-1])
    if not is_one_row or any(span != (0, 1) for span in others) or not 0 <= first < first + count <= row.max_numel():
        return None
    size, stored = u.dtype.itemsize, cast(Buffer, row.buffer)._buf
    data = bytearray(stored[first * size : (first + count) * size])
    chunk = UOp.new_buffer("PYTHON", u.max_numel(), u.dtype)
    chunk.buffer.allocate(memoryview(data.ljust(u.max_numel() * size, b"\0")))
    return chunk


def _value(size: int | UOp) -> int | None:
    return size if isinstance(size, int) else size.unbind()[1] if size.is_bound_var else None


def _linear_with_vars(*tensors: Tensor) -> tuple[UOp, dict[str, int]]:
    """TinyJit records schedules, so what it captures still gets one."""
    if not is_rewriting() or realize.capturing:
        return _tinygrads(*tensors)
    sources: dict[UOp, UOp] = {}
    for u in (x.uop.base for x in tensors):
        if (source := _whole(u)) is None and (source := _chunk(u)) is None:
            return _tinygrads(*tensors)
        sources[u] = source
    filled = {u: u.empty_like() for u in sources}
    tensor._apply_map_to_tensors(filled, name="buffers")
    return UOp(Ops.LINEAR, src=tuple(_copy(filled[u].base, source) for u, source in sources.items())), {}


def _copy(buffer: UOp, source: UOp) -> UOp:
    return UOp(Ops.COPY, src=(source.param_like(1),), arg=buffer.device).call(buffer, source)


Tensor.linear_with_vars = _linear_with_vars  # type: ignore[method-assign, assignment]
