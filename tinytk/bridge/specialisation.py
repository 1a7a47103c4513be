"""Everything that a compiled kernel depends on."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..ir.target import Target
from .groups import Structure
from .numbers import Argument, Number
from .options import Options, thawed


@dataclass(frozen=True)
class Specialisation:
    function: Callable[..., None]
    arguments: tuple[Argument | None, ...]  # None where the caller passed no tensor
    options: Options
    target: Target
    scalars: tuple[tuple[str, Number], ...] = ()  # the numbers among the positional arguments, by path
    structures: tuple[Structure, ...] = ()  # of the positional arguments, unless each is one tensor
    revision: int = 0  # of the Python state that the function can reach

    @property
    def tensors(self) -> list[Argument]:
        return [argument for argument in self.arguments if argument is not None]

    @property
    def keywords(self) -> dict[str, Any]:
        return thawed(self.options)

    @property
    def is_shipped(self) -> bool:
        """Our own kernels depend on nothing but their arguments. An author's may on anything that Python can reach."""
        return (self.function.__module__ or "").startswith("tinytk.")
