"""The passes in order, from a record to source code."""

from __future__ import annotations

from ..ir.layout import Layout
from ..ir.program import Program
from ..ir.record import Record
from ..ir.target import Target
from ..ir.tiles import Registers
from ..passes import layouts
from ..passes.clusters import plan_clusters
from ..passes.exits import remove_exits
from ..passes.grid import plan_grid
from ..passes.roles import split_roles
from ..passes.shared_memory import plan_shared_memory
from ..passes.waits import place_waits
from .choose import family_of


def run_passes(record: Record) -> dict[str, Record]:
    """The record as it was written, and after each pass. A pass that the target does not need changes nothing."""
    family = family_of(record.target)
    after = {"record": record}
    after["exits"] = record = remove_exits(record)
    after["grid"] = record = plan_grid(plan_clusters(record), family.hardware)
    after["layouts"] = record = layouts.assign_layouts(record, family.hardware)
    after["shared memory"] = record = plan_shared_memory(record, family.hardware, family.reserve)
    after["waits"] = record = place_waits(record, family.in_background) if family.in_background else record
    after["roles"] = split_roles(record) if family.hardware.has_loader else record
    return after


def lower(record: Record) -> Program:
    """Of a record that has been through the passes."""
    family = family_of(record.target)
    return family.emitter(record, family.rules).program()


def source(program: Program, target: Target) -> str:
    return family_of(target).renderer(program, target).source()


def find_layout(record: Record, tile: Registers) -> Layout:
    return layouts.find_layout(record, tile, family_of(record.target).hardware)
