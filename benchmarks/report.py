"""Turns the JSON of one run or more into a table. A ratio is the fastest peer's time over ours."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .cases import GPT2, Case, all_cases

Run = dict[str, Any]

PASSES = {"forward": "forward", "both": "forward + backward"}
ERROR_LIMIT = 2e-2
SMOOTHING = 10  # steps that a loss is averaged over
GAP_LIMIT = 0.05  # how far from its peer's it may be
LEAST_FALL = 1.0  # what it must lose
COLUMNS = (
    "case",
    "tinytk, ms",
    "peer, ms",
    "fastest peer",
    "ratio",
    "floor, ms",
    "of floor",
    "error: ours, peer",
    "peak MB: ours, peer",
)


class Comparison(NamedTuple):
    case: Case
    ours: dict[str, Any]
    peers: list[dict[str, Any]]
    machine: dict[str, Any]

    def fastest(self, name: str) -> dict[str, Any]:
        return min(self.peers, key=lambda row: row[name]["ms"])

    def ratio(self, name: str) -> float:
        return float(self.fastest(name)[name]["ms"] / self.ours[name]["ms"])

    def floors(self) -> list[float]:
        """The longer of the times that the products and the fewest bytes would take, in milliseconds."""
        return [
            max(flops / self.machine["flops_per_s"], size / self.machine["copy_bytes_per_s"]) * 1e3
            for flops, size, _ in zip(self.case.flops, self.case.bytes, self.case.passes, strict=False)
        ]

    def cells(self) -> list[list[str]]:
        times, compared = [self.ours[name]["ms"] for name in self.case.passes], self.case.passes if self.peers else ()
        both, floors = [self.ours, *([self.fastest(self.case.passes[-1])] if self.peers else [])], self.floors()
        return [
            [self.case.name],
            [f"{ms:.3f}" for ms in times],
            [f"{self.fastest(name)[name]['ms']:.3f}" for name in compared],
            list(dict.fromkeys(self.fastest(name)["who"] for name in compared)),
            [f"{self.ratio(name):.2f}" for name in compared],
            [f"{floor:.3f}" for floor in floors],
            [f"{floor / ms:.0%}" for floor, ms in zip(floors, times, strict=True)],
            [", ".join(f"{row['error']:.1e}" for row in both)],
            [", ".join(f"{row['peak_bytes'] / 1e6:.0f}" for row in both)],
        ]


def comparisons(*runs: Run) -> list[Comparison]:
    """Each case's is from the last run that has it: a ratio never mixes two cards."""
    found = []
    for case in all_cases():
        if having := [run for run in runs if _rows_of(case.name, run)]:
            found.append(_compared(case, having[-1]))
    return found


def _rows_of(name: str | None, run: Run) -> dict[str, dict[str, Any]]:
    return {row["who"]: row for row in run["rows"] if row["case"] == name}


def _compared(case: Case, run: Run) -> Comparison:
    rows = _rows_of(case.name, run)
    ours, peers = rows.pop("tinytk"), list(rows.values())
    if own := _rows_of(case.against, run).get("tinytk"):
        peers.append(own | {"who": f"our {case.against}"})
    return Comparison(case, ours, peers, run["machine"])


def last_with(part: str, *runs: Run) -> Run:
    return next((run for run in reversed(runs) if run[part]), runs[-1])


def smoothed(losses: list[float]) -> NDArray[np.float64]:
    return np.convolve(losses, np.ones(SMOOTHING) / SMOOTHING, "valid")


def curve_pairs(run: Run) -> dict[str, tuple[list[float], list[float]]]:
    """Each mixer's losses and its baseline's, from the same weights and batches."""
    curves = {(curve["mixer"], curve["who"]): curve["losses"] for curve in run["curves"]}
    return {
        f"loss curve, {mixer}": (losses, curves[mixer, "tinygrad"])
        for (mixer, who), losses in curves.items()
        if who == "tinytk"
    }


def training_peers(run: Run) -> dict[str, dict[str, Any]]:
    return {who: row for who, row in run["training"].items() if who != "tinytk"}


def gap(ours: list[float], theirs: list[float]) -> float:
    return float(np.abs(smoothed(ours) - smoothed(theirs)).max())


def wrong_results(run: Run) -> list[str]:
    wrong = [
        f"{row['who']} on {row['case']}: error {row['error']:.1e}"
        for row in run["rows"]
        if not row["error"] <= ERROR_LIMIT
    ]
    steps = {
        f"training step, {who}": (run["training"]["tinytk"]["losses"], peer["losses"])
        for who, peer in training_peers(run).items()
    }
    for name, (ours, theirs) in (curve_pairs(run) | steps).items():
        if not (gap(ours, theirs) <= GAP_LIMIT and ours[-1] < ours[0] - LEAST_FALL):
            wrong.append(
                f"{name}: the loss went from {ours[0]:.3f} to {ours[-1]:.3f}, "
                f"up to {gap(ours, theirs):.3f} from the peer's"
            )
    return [*run["failures"], *wrong]


def _line(*cells: str) -> str:
    return f"| {' | '.join(cells + ('',) * (len(COLUMNS) - len(cells)))} |"


def _op_lines(*runs: Run) -> Iterator[str]:
    for group, members in itertools.groupby(comparisons(*runs), lambda comparison: comparison.case.group):
        rows = list(members)
        yield from (_line(*map(" / ".join, row.cells())) for row in rows)
        if all(row.peers and not row.case.like for row in rows):
            ratios = [[row.ratio(name) for row in rows] for name in rows[0].case.passes]
            means = " / ".join(f"{statistics.geometric_mean(each):.2f}" for each in ratios)
            yield _line(f"**{group}, geometric mean**", "", "", "", f"**{means}**")
        for row in rows:
            if slower := [peer for peer in row.peers if peer["who"] == "tinygrad"]:
                yield _line(*map(" / ".join, row._replace(peers=slower).cells()))


def by_op(*runs: Run) -> dict[str, list[Comparison]]:
    """The cases that have a peer, with those of `between`, `models` and `ragged` among their own op's."""
    found: dict[str, list[Comparison]] = {}
    for row in comparisons(*runs):
        if row.peers and not row.case.against:
            found.setdefault(row.case.like or row.case.group, []).append(row)
    return found


def _worst_lines(*runs: Run) -> Iterator[str]:
    for group, rows in by_op(*runs).items():
        if len(rows) > 1:
            worst = " / ".join(f"{min(row.ratio(name) for row in rows):.2f}" for name in rows[0].case.passes)
            yield _line(f"**{group}, worst of {len(rows)} shapes**", "", "", "", f"**{worst}**")


def _training_lines(run: Run) -> Iterator[str]:
    floor, ours = GPT2.flops / run["machine"]["flops_per_s"] * 1e3, run["training"].get("tinytk")
    for who, peer in training_peers(run).items():
        yield _line(
            "training step",
            f"{ours['ms']:.1f}",
            f"{peer['ms']:.1f}",
            who,
            f"**{peer['ms'] / ours['ms']:.2f}**",
            f"{floor:.1f}",
            f"{floor / ours['ms']:.0%}",
            f"loss within {gap(ours['losses'], peer['losses']):.4f}",
            f"{ours['peak_bytes'] / 1e6:.0f}, {peer['peak_bytes'] / 1e6:.0f}",
        )


def _curve_lines(run: Run) -> Iterator[str]:
    for name, (losses, theirs) in curve_pairs(run).items():
        yield _line(
            f"{name}: {losses[0]:.2f} to {smoothed(losses)[-1]:.2f}",
            "",
            "",
            "tinygrad",
            "",
            "",
            "",
            f"loss within {gap(losses, theirs):.4f}",
        )


def _title(machine: dict[str, Any]) -> str:
    return (
        f"{machine['gpu']}: a copy moves {machine['copy_bytes_per_s'] / 1e12:.2f} TB/s, "
        f"and a product runs at {machine['flops_per_s'] / 1e12:.0f} TFLOP/s."
    )


def table(*runs: Run) -> str:
    first_calls = {op: seconds for run in runs for op, seconds in run["first_calls"].items()}
    return "\n".join(
        [
            *(_title(run["machine"]) for run in runs),
            "",
            _line(*COLUMNS),
            _line(*["---"] * len(COLUMNS)),
            *_op_lines(*runs),
            *_worst_lines(*runs),
            *_training_lines(last_with("training", *runs)),
            *_curve_lines(last_with("curves", *runs)),
            *(
                _line(f"first call, {op}", f"{cold:.1f} s; cached, {warm:.2f} s")
                for op, (cold, warm) in first_calls.items()
            ),
        ]
    )
