"""Prepares tinygrad's LLM code, which wants a module of AMD kernels that its wheel lacks."""

from __future__ import annotations

import importlib.util
import sys
import types

from tinygrad import Tensor, UOp, nn
from tinygrad.uop.ops import Ops

_PACKAGE = "tinygrad.llm.kernels"


def supply_missing_kernels() -> None:
    """The stand-in says that no device has those kernels, so the model is plain tinygrad."""
    if f"{_PACKAGE}.amd" in sys.modules or importlib.util.find_spec(_PACKAGE) is not None:
        return
    module = types.ModuleType(f"{_PACKAGE}.amd")
    vars(module).update(
        Linear=nn.Linear, gated_delta_prefill=None, flash_attention=None, amd_custom_kernels_supported=lambda _: False
    )
    sys.modules[module.__name__] = module


def realize_tables(model: object) -> None:
    """Some packed types look values up in a table, which each layer would copy from the host again at every token."""
    weights = UOp.sink(*(weight.uop for weight in nn.state.get_parameters(model)))
    if tables := [Tensor(u) for u in weights.toposort() if u.op is Ops.COPY]:
        Tensor.realize(*tables)
