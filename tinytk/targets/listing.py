"""Finds a compiled kernel's main loop in its assembly, and counts what is in it. It reads AMD's assembly and PTX."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

# The first pattern that matches an instruction's name gives its kind.
_KINDS = {
    "matrix": r"v_wmma|v_mfma|mma\.|wgmma\.mma",
    "spill": r"scratch_|(ld|st)\.local",
    "lane exchange": r"ds_b?permute|ds_swizzle|v_permlane|.*_dpp|shfl",
    "narrow shared read": r"ds_(read|load)_[uib](8|16)|ld\.shared\.[usb](8|16)$",
    "shared read": r"ds_(read|load)|ld\.shared|ldmatrix",
    "shared write": r"ds_|st\.shared|stmatrix",
    "global load": r"(global|buffer|flat)_load|ld\.global|cp\.async\.(cg|ca|bulk\.tensor)",
    "global store": r"(global|buffer|flat)_(store|atomic)|(st|red|atom)\.",
    "barrier": r"s_barrier|bar(rier)?\.|mbarrier",
    "wait": r"s_wait|s_nop|s_delay|s_clause|wgmma\.|cp\.async\.wait",
    "branch": r"s_c?branch|bra",
    "scalar": r"s_",
    "arithmetic": r"",
}
_LABEL = re.compile(r"([.$\w]+):")
_FRAGMENT_WORK = 16**3
_SHAPE = re.compile(r"(\d+)x(\d+)x(\d+)|m(\d+)n(\d+)k(\d+)")
_COUNTER = re.compile(r"vmcnt\((\d+)\)|s_wait_loadcnt (\w+)|s_wait_loadcnt_dscnt (\w+)")


class Line(NamedTuple):
    name: str
    text: str
    jumps_to: str | None
    falls_through: bool

    @property
    def kind(self) -> str:
        return next(kind for kind, pattern in _KINDS.items() if re.match(pattern, self.name))

    @property
    def products(self) -> float:
        """A warp's part of its arithmetic, in products of 16 x 16 x 16."""
        if self.kind != "matrix" or (shape := _SHAPE.search(self.name)) is None:
            return 0
        warps = 4 if self.name.startswith("wgmma") else 1
        return math.prod(int(size) for size in shape.groups() if size) / (_FRAGMENT_WORK * warps)


def main_loop(assembly: str) -> list[Line]:
    """The loop with the most matrix arithmetic outside its inner loops, or else with the most instructions there.

    It has all of that loop's instructions, those of its branches and inner loops too. Without a loop it is empty.
    """
    blocks, successors = _blocks(assembly)

    def rank(found: tuple[set[int], set[int]]) -> tuple[float, int]:
        own = [line for block in found[1] for line in blocks[block]]
        return sum(line.products for line in own), len(own)

    loop, _ = max(_loops(set(successors), successors), key=rank, default=(set[int](), set[int]()))
    return [line for block in _in_order(loop, successors) for line in blocks[block]]


def mix(loop: Sequence[Line]) -> dict[str, int]:
    return dict(Counter(line.kind for line in loop).most_common())


def load_lead(loop: Sequence[Line]) -> float | None:
    """The least share of a step's products that run between a global load and the wait for it. Only AMD's say."""
    total = sum(line.products for line in loop)
    started: list[float] = []  # the products done when each load in flight began, the oldest first
    leads, done = [], 0.0
    for line in [*loop] * 3:
        done += line.products
        if line.kind == "global load":
            started.append(done)
        elif (allowed := _loads_allowed(line)) is not None and len(started) > allowed:
            leads.append(done - started[-allowed - 1])
            del started[: len(started) - allowed]
    return min(leads) / total if leads and total else None


def _loads_allowed(line: Line) -> int | None:
    """How many may still be in flight after a wait."""
    if (found := _COUNTER.search(line.text)) is None:
        return None
    return int(found[3], 0) >> 8 if found[3] else int(found[1] or found[2], 0)


def _blocks(assembly: str) -> tuple[list[list[Line]], dict[int, set[int]]]:
    blocks: list[list[Line]] = [[]]
    labels = {}
    for text in _statements(assembly):
        if label := _LABEL.fullmatch(text):
            labels[label[1]] = len(blocks)
            blocks.append([])
        else:
            blocks[-1].append(line := _parsed(text))
            if line.jumps_to or not line.falls_through:
                blocks.append([])
    successors = {number: {number + 1} - {len(blocks)} for number in range(len(blocks))}
    for number, block in enumerate(blocks):
        if block and not block[-1].falls_through:
            successors[number] = set()
        if block and block[-1].jumps_to in labels:
            successors[number].add(labels[block[-1].jumps_to])
    return blocks, successors


def _statements(assembly: str) -> Iterator[str]:
    is_ptx = ".entry" in assembly
    code = re.sub(r"//.*" if is_ptx else r";.*", "", assembly.split(".amdgpu_metadata")[0])
    for part in re.split(r"[;\n]|(?<=\w:)\s", code):
        text = part.strip("{} \t")
        if _LABEL.fullmatch(text) or re.match(r"(@\S+\s+)?[a-z]", text):
            yield text


def _parsed(text: str) -> Line:
    is_guarded = text.startswith("@")
    name, *operands = text.split()[is_guarded:]
    jumps = re.match(_KINDS["branch"], name) is not None
    leaves = name.split(".")[0] in ("s_branch", "s_endpgm", "bra", "ret", "exit") and not is_guarded
    return Line(name, text, operands[-1] if jumps else None, not leaves)


def _loops(region: set[int], successors: dict[int, set[int]]) -> Iterator[tuple[set[int], set[int]]]:
    """Each loop's blocks, and those of them that are in no inner loop."""
    reach = {block: _reachable(block, region, successors) for block in region}
    cycles = {frozenset(other for other in reach[block] if block in reach[other]) for block in region}
    for cycle in filter(None, cycles):
        entries = {to for block, targets in successors.items() if block not in cycle for to in targets & cycle}
        inner = list(_loops(set(cycle) - (entries or {min(cycle)}), successors))
        yield set(cycle), set(cycle).difference(*(loop for loop, _ in inner))
        yield from inner


def _in_order(loop: set[int], successors: dict[int, set[int]]) -> list[int]:
    """As they run in one step, which is not how the compiler lays them out."""
    entries = [to for block in sorted(successors.keys() - loop) for to in successors[block] & loop]
    start = entries[0] if entries else min(loop, default=None)
    seen, finished = set(), []

    def visit(block: int) -> None:
        seen.add(block)
        for to in sorted(successors[block] & loop):
            if to not in seen:
                visit(to)
        finished.append(block)

    if start is not None:
        visit(start)
    return finished[::-1]


def _reachable(start: int, region: set[int], successors: dict[int, set[int]]) -> set[int]:
    found: set[int] = set()
    waiting = [start]
    while waiting:
        new = successors[waiting.pop()] & region - found
        found |= new
        waiting += new
    return found
