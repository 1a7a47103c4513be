"""Makes `tinygrad.llm.model` importable. It wants a module of AMD kernels that tinygrad's wheel lacks."""

from __future__ import annotations

import importlib.util
import sys
import types

from tinygrad import nn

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
