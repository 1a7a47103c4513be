"""What a family of targets supplies."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ..adapter.programs import Binary
from ..errors import TargetError
from ..ir.record import Record
from ..ir.statements import Product
from ..ir.target import Target
from ..lowering.emitter import Emitter, Rules
from ..passes.hardware import Hardware
from ..passes.shared_memory import Plan
from .render import Renderer


class Compiler:
    def compile(self, source: str, target: Target) -> bytes:
        raise NotImplementedError

    def name(self, target: Target) -> str:
        """For people."""
        raise NotImplementedError

    def usage(self, source: str, target: Target) -> tuple[int | None, int | None]:
        """The registers of one thread and the bytes that it spills, if the compiler tells."""
        return None, None

    def assembly(self, source: str, target: Target) -> str:
        raise TargetError(f"only a GPU target has assembly to count, and this is {target.name}. Try a sim: target")

    def binary(self, source: str, shared_bytes: int, target: Target, device: str) -> bytes:
        """What tinygrad is handed. It may stand for a compilation that `load` will wait for."""
        return self.compile(source, target)

    def load(self, built: Binary, shared_bytes: int, target: Target, device: str) -> object | None:
        """The loaded program, if tinygrad's own way of loading it would not do."""
        return None


def _nothing_more(record: Record, plan: Plan) -> Record:
    return record


@dataclass(frozen=True)
class Family:
    targets: tuple[Target, ...]
    hardware: Hardware
    emitter: type[Emitter]
    rules: Rules
    renderer: type[Renderer]
    compiler: Compiler
    # Adds what the family itself keeps in shared memory.
    reserve: Callable[[Record, Plan], Record] = _nothing_more
    # Says which products can run in the background, where any can.
    in_background: Callable[[Record, Product], bool] | None = None
