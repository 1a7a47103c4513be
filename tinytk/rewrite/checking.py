"""The checking mode: tinygrad computes each piece too, from the same inputs, and the host compares the two."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from tinygrad import UOp, dtypes

from ..adapter.deferred import Swapped
from ..adapter.probes import probe
from ..errors import Disagreement
from .launches import Launch
from .report import attention, describe
from .stores import stored_part, stored_value
from .traversal import inputs_first, sources, with_sources
from .views import HALVES

# Of the difference, over the largest magnitude. Each is several times what rounding alone gives.
_ROUNDED, _UNROUNDED = 2**-4, 2**-9


def _comparison(ours: UOp, tinygrads: UOp, what: str, tolerance: float) -> UOp:
    dtype = dtypes.float32 if dtypes.is_float(ours.dtype) else ours.dtype
    return probe([ours.cast(dtype), tinygrads.cast(dtype)], functools.partial(_disagreement, what, tolerance))


def comparisons(launch: Launch, values: Mapping[UOp, UOp]) -> Iterator[UOp]:
    for piece in launch.pieces:
        plain = _by_tinygrad(piece.members, values)
        has_halves = any(u.dtype in HALVES for u in (*launch.tensors, *piece.members))
        tolerance = _ROUNDED if has_halves or piece.kind == "products" else _UNROUNDED
        for u in piece.members:
            if u in values and stored_part(u):
                written = u.src[1].src[0].substitute({u.src[0]: values[u]}, walk=True)
                yield _comparison(
                    written, plain[u].shrink_to(written.shape), f"{piece.kind}: {describe(piece)}", tolerance
                )
            elif u in values:
                ours, tinygrads = (
                    x if (extent := launch.extents.get(u)) is None else extent.masked(x) for x in (values[u], plain[u])
                )
                yield _comparison(ours, tinygrads, f"{piece.kind}: {describe(piece)}", tolerance)


def of_attention(swapped: Swapped) -> UOp:
    assert swapped.value is not None
    return _comparison(swapped.value, swapped.plain, f"attention: {attention(swapped).what}", _ROUNDED)


def _by_tinygrad(members: Sequence[UOp], values: Mapping[UOp, UOp]) -> dict[UOp, UOp]:
    def inputs(u: UOp) -> Sequence[UOp]:
        if u in members and (value := stored_value(u)) is not None:
            return [value]
        return sources(u) if u in members or u not in values else ()

    plain: dict[UOp, UOp] = {}
    for u in inputs_first(members, inputs):
        if u in members and (value := stored_value(u)) is not None:
            plain[u] = plain[value].reshape(value.shape if stored_part(u) else u.shape)
        else:
            plain[u] = with_sources(u, plain.__getitem__) if u in members or u not in values else values[u]
    return plain


def _disagreement(what: str, tolerance: float, ours: np.ndarray, tinygrads: np.ndarray) -> Disagreement | None:
    agrees = ours == tinygrads
    if ours.dtype == np.float32:
        scale = np.abs(tinygrads[np.isfinite(tinygrads)]).max(initial=0)
        agrees = np.isclose(ours, tinygrads, rtol=0, atol=tolerance * scale, equal_nan=True)
    if agrees.all():
        return None
    first = int(agrees.argmin())
    return Disagreement(
        f"{what} differs from tinygrad's in {agrees.size - agrees.sum()} of {agrees.size} elements. "
        f"Element {first} is {ours[first]}, not {tinygrads[first]}. accelerate(without=...) leaves out a kind of work"
    )
