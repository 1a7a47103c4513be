"""Runs each op once on the default device, against its reference."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from tinygrad import Tensor

from . import flash_attention, hgrn, linear_attention, matmul, path_attention, swiglu
from .attention import reference as attention_reference
from .hgrn import reference as hgrn_reference
from .linear_attention import reference as linear_reference
from .matmul import reference as matmul_reference
from .path import reference as path_reference
from .swiglu import reference as swiglu_reference

LIMIT = 1e-2


def errors() -> Iterator[tuple[str, float]]:
    """Each op's name, and the relative error of its output."""
    q, k, v, w = np.random.default_rng(0).standard_normal((4, 1, 2, 100, 64)).astype(np.float16)
    calls: list[tuple[Callable[..., Any], Any, tuple[Any, ...]]] = [
        (flash_attention, attention_reference, (q, k, v)),
        (hgrn, hgrn_reference, (q[0], -np.abs(w[0]))),
        (linear_attention, linear_reference, (q, k, v)),
        (swiglu, swiglu_reference, (q, k)),
        (matmul, matmul_reference, (q[0], k[0, 0].T.copy())),
        (
            path_attention,
            path_reference,
            (q, k, v, w / np.linalg.norm(w, axis=-1, keepdims=True), 1 + np.tanh(w[..., 0])),
        ),
    ]
    for op, reference, inputs in calls:
        results = op(*map(Tensor, inputs)), getattr(reference, op.__name__)(np, *(x.astype(np.float64) for x in inputs))
        got, want = (result[0] if isinstance(result, tuple) else result for result in results)
        yield op.__name__, float(np.linalg.norm(got.numpy() - want) / np.linalg.norm(want))
