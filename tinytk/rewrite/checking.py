"""The checking mode: tinygrad computes each piece too, from the same inputs, and the host compares the two."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from tinygrad import UOp, dtypes, tensor
from tinygrad.device import MultiBuffer
from tinygrad.uop.ops import KernelInfo, Ops

from ..adapter.deferred import Swapped
from ..errors import Disagreement
from .graph import inputs_first, sources, with_sources
from .launches import Launch
from .report import attention, describe
from .roots import stored_value
from .views import HALVES

# Of the difference, over the largest magnitude. Each is several times what rounding alone gives.
_ROUNDED, _UNROUNDED = 2**-4, 2**-9


class Check(NamedTuple):
    what: str
    tolerance: float


_checks: dict[str, Check] = {}  # by the name of the empty kernel that stands for it in a schedule
_numbers = itertools.count()
_run_linear = tensor.run_linear


def comparison(ours: UOp, tinygrads: UOp, check: Check) -> UOp:
    """A value to add to the graph's SINK."""
    name = f"tk_check{next(_numbers)}"
    _checks[name] = check
    tensor.run_linear = _run_checked
    both = [u.pad_to(u.max_shape).cast(_compared_as(u)).clone(ours.device) for u in (ours, tinygrads)]
    return UOp.custom_kernel(*both, fxn=lambda *_: UOp.sink(arg=KernelInfo(name)))[0]


def comparisons(launch: Launch, values: Mapping[UOp, UOp]) -> Iterator[UOp]:
    for piece in launch.pieces:
        plain = _by_tinygrad(piece.members, values)
        has_halves = any(u.dtype in HALVES for u in (*launch.tensors, *piece.members))
        tolerance = _ROUNDED if has_halves or piece.kind == "products" else _UNROUNDED
        for u in piece.members:
            if u in values:
                yield comparison(values[u], plain[u], Check(f"{piece.kind}: {describe(piece)}", tolerance))


def of_attention(swapped: Swapped) -> UOp:
    return comparison(swapped.value, swapped.plain, Check(f"attention: {attention(swapped).what}", _ROUNDED))


def _by_tinygrad(members: Sequence[UOp], values: Mapping[UOp, UOp]) -> dict[UOp, UOp]:
    def inputs(u: UOp) -> Sequence[UOp]:
        if u in members and (value := stored_value(u)) is not None:
            return [value]
        return sources(u) if u in members or u not in values else ()

    plain: dict[UOp, UOp] = {}
    for u in inputs_first(members, inputs):
        if u in members and (value := stored_value(u)) is not None:
            plain[u] = plain[value].reshape(u.shape)
        else:
            plain[u] = with_sources(u, plain.__getitem__) if u in members or u not in values else values[u]
    return plain


def _compared_as(u: UOp) -> Any:
    return dtypes.float32 if dtypes.is_float(u.dtype) else u.dtype


def _run_checked(linear: UOp, *arguments: Any, **options: Any) -> None:
    """The whole schedule runs before the error is raised, so that no Tensor is left without its value."""
    problems = []
    for check, calls in itertools.groupby(linear.src, _check_of):
        if check is None:
            _run_linear(linear.replace(src=tuple(calls)), *arguments, **options)
        else:
            problems += [problem for call in calls if (problem := _problem(call, check))]
    if problems:
        raise Disagreement(f"{problems[0]}. accelerate(without=...) leaves a kind of work to tinygrad")


def _check_of(call: UOp) -> Check | None:
    info = call.src[0].arg
    return _checks.get(info.name) if call.src[0].op is Ops.SINK and isinstance(info, KernelInfo) else None


def _problem(call: UOp, check: Check) -> str | None:
    ours, tinygrads = map(_fetched, call.src[1:])
    is_float = ours.dtype == np.float32
    scale = np.abs(tinygrads[np.isfinite(tinygrads)]).max(initial=0) if is_float else 0
    agrees = np.isclose(ours, tinygrads, 0, check.tolerance * scale, equal_nan=True) if is_float else ours == tinygrads
    if agrees.all():
        return None
    first = int(agrees.argmin())
    counts = f"{agrees.size - agrees.sum()} of {agrees.size} elements"
    return f"{check.what} differs from tinygrad's in {counts}; element {first} is {ours[first]}, not {tinygrads[first]}"


def _fetched(u: UOp) -> np.ndarray:
    buffers = u.buffer.bufs if isinstance(u.buffer, MultiBuffer) else [u.buffer]
    return np.concatenate([buffer.ensure_allocated().numpy() for buffer in buffers])
