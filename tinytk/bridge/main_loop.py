"""What a kernel's compiled main loop is made of."""

from __future__ import annotations

from dataclasses import dataclass

from ..sim import banks
from ..targets import listing
from ..targets.choose import family_of
from . import program
from .specialisation import Specialisation


@dataclass(frozen=True)
class MainLoop:
    """One warp's step of the loop that has the most matrix arithmetic. AMD's is machine code, and NVIDIA's is PTX."""

    instructions: dict[str, int]  # by kind, with every branch counted as if it were taken
    products: float  # its matrix arithmetic, in products of 16 x 16 x 16
    load_lead: float | None  # on AMD, the least share of those between a global load and the wait for it
    bank_conflicts: list[banks.Conflict]  # of the whole kernel
    assembly: str

    def __str__(self) -> str:
        total = sum(self.instructions.values())
        rate = f", {total / self.products:.1f} for each 16 x 16 x 16 product" if self.products else ""
        lines = [f"{total} instructions{rate}", *(f"{count:6} {kind}" for kind, count in self.instructions.items())]
        if self.load_lead is not None:
            lines.append(f"global loads run at least {self.load_lead:.0%} of a step ahead")
        for line, is_write, lane_bytes, ways in self.bank_conflicts:
            lines.append(f"{ways}-way bank conflict, {'writing' if is_write else 'reading'} {lane_bytes} bytes: {line}")
        return "\n".join(lines)


def main_loop_of(kernel: Specialisation) -> MainLoop:
    family = family_of(kernel.target)
    loop = listing.main_loop(family.compiler.assembly(program.render(kernel), kernel.target))
    return MainLoop(
        listing.mix(loop),
        sum(line.products for line in loop),
        listing.load_lead(loop),
        banks.conflicts(program.trace(kernel), kernel.target.lanes, family.hardware.banks),
        "\n".join(line.text for line in loop),
    )
