"""A run's two pictures."""

from __future__ import annotations

from pathlib import Path
from statistics import geometric_mean
from typing import Any

from .report import PASSES, SMOOTHING, comparisons, smoothed, training_peers


def _figure(width: float, height: float) -> Any:
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")


def ratios(run: dict[str, Any], path: Path) -> None:
    """A bar for each group's geometric mean, and a dot for each of its shapes."""
    groups: dict[str, dict[str, list[float]]] = {}
    for row in (row for row in comparisons(run) if row.peers and not row.case.like and not row.case.against):
        group = f"attention, {row.case.target} path" if row.case.target else row.case.group
        label = f"{group} vs {row.fastest(row.case.passes[-1])['who'].split()[0]}"
        for name in row.case.passes:
            groups.setdefault(label, {}).setdefault(name, []).append(row.ratio(name))
    for who, peer in training_peers(run).items():
        groups[f"training step vs {who}"] = {"both": [peer["ms"] / run["training"]["tinytk"]["ms"]]}
    figure = _figure(8.5, 1.2 + 0.38 * len(groups))
    axes = figure.subplots()
    for shift, color, (name, label) in zip((-0.2, 0.2), ("#9ecae1", "#3182bd"), PASSES.items(), strict=True):
        for index, found in ((index, each[name]) for index, each in enumerate(groups.values()) if name in each):
            mean = geometric_mean(found)
            axes.barh(index + shift, mean - 1, 0.4, left=1, color=color, label=None if index else label)
            axes.plot(found, [index + shift] * len(found), ".", color="black", markersize=3)
            axes.text(max(1, *found) * 1.04, index + shift, f"{mean:.2f}", va="center", fontsize=8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xlim(min(0.7, axes.get_xlim()[0]), max(2.0, axes.get_xlim()[1] * 1.2))
    axes.set_yticks(range(len(groups)), list(groups), fontsize=9)
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=1)
    axes.set(
        xlabel="the peer's time over tinytk's: right of 1 is faster, and a dot is one shape",
        title=f"tinytk on {run['machine']['gpu']}, bfloat16",
    )
    if groups:
        axes.legend(loc="upper right")
    figure.savefig(path, dpi=110)


def curves(run: dict[str, Any], path: Path) -> None:
    figure, mixers = _figure(8.5, 4), list(dict.fromkeys(curve["mixer"] for curve in run["curves"]))
    axes = figure.subplots()
    for curve in run["curves"]:
        losses, color = smoothed(curve["losses"]), f"C{mixers.index(curve['mixer'])}"
        style = {"color": color, "linewidth": 3, "alpha": 0.6, "label": f"{curve['mixer']}, rate {curve['rate']:g}"}
        if curve["who"] != "tinytk":
            style = {"color": "black", "linewidth": 0.8, "linestyle": "--"}
            style["label"] = "each on plain tinygrad" if curve["mixer"] == mixers[-1] else None
        axes.plot(range(SMOOTHING, SMOOTHING + len(losses)), losses, **style)
    axes.set(
        xlabel="step",
        ylabel=f"training loss, mean of {SMOOTHING} steps",
        title=f"The mixers on {run['machine']['gpu']}",
    )
    axes.legend()
    figure.savefig(path, dpi=110)
