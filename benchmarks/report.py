"""Turns a run's JSON into a table and a plot. A ratio is the fastest peer's time over ours."""
from __future__ import annotations

import itertools
import statistics
from pathlib import Path
from typing import Any, NamedTuple

from .cases import Case, all_cases

PASSES = {"forward": "forward", "both": "forward + backward"}
ERROR_LIMIT = 2e-2


class Comparison(NamedTuple):
    case: Case
    ours: dict[str, Any]
    peers: list[dict[str, Any]]

    def fastest(self, name: str) -> dict[str, Any]:
        return min(self.peers, key=lambda row: row[name]["ms"])

    def ratio(self, name: str) -> float:
        return float(self.fastest(name)[name]["ms"] / self.ours[name]["ms"])

    def cells(self, bandwidth: float) -> list[list[str]]:
        times, compared = [self.ours[name]["ms"] for name in self.case.passes], self.case.passes if self.peers else ()
        both = [self.ours, *([self.fastest("both")] if self.peers else [])]
        return [[self.case.name], [f"{ms:.3f}" for ms in times], [f"{self.fastest(name)[name]['ms']:.3f}" for name in compared],
                list(dict.fromkeys(self.fastest(name)["who"] for name in compared)), [f"{self.ratio(name):.2f}" for name in compared],
                [f"{flops / ms / 1e9:.0f}" for flops, ms in zip(self.case.flops, times, strict=False) if flops],
                [f"{size / ms * 1e3 / bandwidth:.0%}" for size, ms in zip(self.case.bytes, times, strict=False)],
                [", ".join(f"{row['error']:.1e}" for row in both)], [", ".join(f"{row['peak_bytes'] / 1e6:.0f}" for row in both)]]


def comparisons(run: dict[str, Any]) -> list[Comparison]:
    found = []
    for case in all_cases():
        if rows := [row for row in run["rows"] if row["case"] == case.name]:
            peers = [row for row in rows if row["who"] != "tinytk"]
            peers += [row | {"who": "our causal 16k"} for row in run["rows"] if row["case"] == case.against]
            found.append(Comparison(case, next(row for row in rows if row["who"] == "tinytk"), peers))
    return found


def wrong_results(run: dict[str, Any]) -> list[str]:
    return run["failures"] + [f"{row['who']} on {row['case']}: error {row['error']:.1e}" for row in run["rows"] if not row["error"] <= ERROR_LIMIT]


def table(run: dict[str, Any]) -> str:
    bandwidth = run["machine"]["copy_bytes_per_s"]
    lines = [f"{run['machine']['gpu']}, copy {bandwidth / 1e12:.2f} TB/s. Each cell is forward / forward + backward.", "",
             "| case | tinytk, ms | peer, ms | fastest peer | ratio | TFLOP/s | of copy | error: ours, peer | peak MB: ours, peer |",
             "| --- " * 9 + "|"]
    for group, members in itertools.groupby(comparisons(run), lambda comparison: comparison.case.group):
        rows = list(members)
        lines += [f"| {' | '.join(' / '.join(cell) for cell in row.cells(bandwidth))} |" for row in rows]
        if all(row.peers for row in rows):
            means = " / ".join(f"{statistics.geometric_mean(row.ratio(name) for row in rows):.2f}" for name in PASSES)
            lines.append(f"| **{group}, geometric mean** | | | | **{means}** | | | | |")
    return "\n".join(lines)


def plot(run: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure
    rows = [row for row in comparisons(run) if row.peers]
    figure = Figure(figsize=(9, 1.4 + 0.36 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for shift, (name, label) in zip((-0.2, 0.2), PASSES.items(), strict=True):
        ratios = [row.ratio(name) for row in rows]
        bars = axes.barh([i + shift for i in range(len(rows))], [ratio - 1 for ratio in ratios], 0.4, left=1, label=label)
        axes.bar_label(bars, [f"{ratio:.2f}" for ratio in ratios], padding=2, fontsize=8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xlim(min(0.5, axes.get_xlim()[0] / 1.2), max(2.0, axes.get_xlim()[1] * 1.2))
    axes.set_yticks(range(len(rows)), [f"{row.case.name} vs {row.fastest('both')['who']}" for row in rows], fontsize=8)
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xlabel="the peer's time over tinytk's (right of 1 is faster)", title=f"tinytk on {run['machine']['gpu']}, bfloat16")
    axes.legend()
    figure.savefig(path, dpi=110)
