"""What is timed: each op at a size that fills a GPU, and that plain tinygrad can hold in 2 GB."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tinygrad import Tensor

import tinytk as tk


class Workload(NamedTuple):
    op: str
    inputs: dict[str, Tensor]
    options: dict[str, Any]

    @property
    def shape(self) -> str:
        return ",".join(map(str, next(iter(self.inputs.values())).shape))

    def output(self, op: Callable[..., Any], *inputs: Tensor) -> Tensor:
        result = op(**dict(zip(self.inputs, inputs, strict=True)), **self.options)
        found: Tensor = result[0] if isinstance(result, tuple) else result
        return found


def workloads(target: tk.Target) -> Iterator[Workload]:
    """Without a GPU they are tiny."""
    is_real = target.is_gpu and not target.simulated
    batch, heads, length, dim, width = (8, 16, 512, 64, 4096) if is_real else (1, 1, 16, 32, 32)
    random = np.random.default_rng(0)

    def normal(*shape: int) -> NDArray[np.float32]:
        return random.standard_normal(shape, np.float32)

    def given(op: str, options: dict[str, Any], **inputs: NDArray[Any]) -> Workload:
        return Workload(op, {name: Tensor(x.astype(np.float16)).realize() for name, x in inputs.items()}, options)

    q, k, v = normal(3, batch, heads, length, dim)
    unit, beta = k / np.linalg.norm(k, axis=-1, keepdims=True), 1 + np.tanh(q[..., 0])
    x, y = normal(2, batch, length, width)
    yield given("matmul", {}, a=normal(width, width), b=normal(width, width) / width**0.5)
    wide_q, wide_k, wide_v = normal(3, batch // 4 or 1, heads, 4 * length, 2 * dim)
    yield given("flash_attention", {"is_causal": True}, q=wide_q, k=wide_k, v=wide_v)
    yield given("linear_attention", {}, q=q, k=k, v=v, g=-np.abs(v[..., 0]) / 8)
    yield given("delta_rule", {"normalize_qk": True}, q=q, k=k, v=v, beta=beta, g=-np.abs(v[..., 0]) / 8)
    yield given("path_attention", {}, q=q, k=k, v=v, w=unit[:, :, ::-1], beta=beta)
    yield given("hgrn", {}, x=x, g=-np.abs(y))
    yield given("causal_conv1d", {"silu": True}, x=x, weight=normal(width, 4))
    yield given("swiglu", {}, x=x, y=y)
