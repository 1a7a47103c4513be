"""Runs each op once on the default device, against its reference."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray
from tinygrad import Tensor

from . import causal_conv1d, delta_rule, flash_attention, hgrn, linear_attention, matmul, path_attention, swiglu
from .attention import reference as attention_reference
from .conv import reference as conv_reference
from .delta import reference as delta_reference
from .hgrn import reference as hgrn_reference
from .linear_attention import reference as linear_reference
from .matmul import reference as matmul_reference
from .path import reference as path_reference
from .swiglu import reference as swiglu_reference

LIMIT = 1e-2


def errors() -> Iterator[tuple[str, float]]:
    """Each op's name, and the relative error of its output."""
    q, k, v, w = np.random.default_rng(0).standard_normal((4, 1, 2, 100, 64)).astype(np.float16)
    log_gate = -np.abs(w[0])
    unit_w = w / np.linalg.norm(w, axis=-1, keepdims=True)
    beta = 1 + np.tanh(w[..., 0])
    yield _compared(flash_attention, attention_reference.flash_attention, q, k, v)
    yield _compared(hgrn, hgrn_reference.hgrn, q[0], log_gate)
    yield _compared(linear_attention, linear_reference.linear_attention, q, k, v)
    yield _compared(swiglu, swiglu_reference.swiglu, q, k)
    yield _compared(matmul, matmul_reference.matmul, q[0], k[0, 0].T.copy())
    yield _compared(path_attention, path_reference.path_attention, q, k, v, unit_w, beta)
    yield _compared(delta_rule, delta_reference.delta_rule, q, unit_w, v, beta)
    yield _compared(causal_conv1d, conv_reference.causal_conv1d, q[0], k[0, 0, :64, :4].copy())


def _compared(
    op: Callable[..., object], reference: Callable[..., object], *inputs: NDArray[np.floating]
) -> tuple[str, float]:
    got = _output(op(*(Tensor(x) for x in inputs)))
    want = _output(reference(np, *(x.astype(np.float64) for x in inputs)))
    return op.__name__, float(np.linalg.norm(got - want) / np.linalg.norm(want))


def _output(results: object) -> NDArray[np.floating]:
    first = results[0] if isinstance(results, tuple) else results
    return first.numpy() if isinstance(first, Tensor) else np.asarray(first)
