"""The two pictures."""

from __future__ import annotations

from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

from .report import PASSES, SMOOTHING, Comparison, Run, by_op, last_with, smoothed, training_peers

_LABELS = {"rows": "matmul of 1 or 16 rows"}
_FARTHEST_DOT = 12  # a larger ratio is drawn here, or it would squeeze the others together


class _Spread(NamedTuple):
    mean: float
    ratios: list[float]


def _spread(rows: list[Comparison], name: str) -> _Spread:
    main = [row for row in rows if not row.case.like] or rows
    return _Spread(geometric_mean(row.ratio(name) for row in main), [row.ratio(name) for row in rows])


def _figure(width: float, height: float) -> Any:
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")


def ratios(runs: list[Run], path: Path) -> None:
    """A bar for each op's mean, as in the table. Every shape has a dot, those of the mixed groups too."""
    groups: dict[str, dict[str, _Spread]] = {}
    for group, rows in by_op(*runs).items():
        first = rows[0]
        op = f"attention, {group} path" if first.case.target else _LABELS.get(group, group)
        label = f"{op} vs {first.fastest(first.case.passes[-1])['who'].split()[0]}"
        groups[label] = {name: _spread(rows, name) for name in first.case.passes}
    run = last_with("training", *runs)
    for who, peer in training_peers(run).items():
        ratio = peer["ms"] / run["training"]["tinytk"]["ms"]
        groups[f"training step vs {who}{', without BEAM' * (who == 'tinygrad')}"] = {"both": _Spread(ratio, [ratio])}
    figure = _figure(8.5, 1.2 + 0.38 * len(groups))
    axes = figure.subplots()
    for shift, color, (name, label) in zip((-0.2, 0.2), ("#9ecae1", "#3182bd"), PASSES.items(), strict=True):
        for index, (mean, found) in ((index, each[name]) for index, each in enumerate(groups.values()) if name in each):
            axes.barh(index + shift, mean - 1, 0.4, left=1, color=color, label=None if index else label)
            axes.plot(
                [min(ratio, _FARTHEST_DOT) for ratio in found],
                [index + shift] * len(found),
                ".",
                color="black",
                markersize=3,
            )
            axes.plot(min(found), index + shift, "o", color="#de2d26", markersize=4)
            figures = f"{mean:.2f}, worst {min(found):.2f}" if len(found) > 1 else f"{mean:.2f}"
            axes.text(min(max(1, *found), _FARTHEST_DOT) * 1.04, index + shift, figures, va="center", fontsize=8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xlim(min(0.7, axes.get_xlim()[0]), 3 * min(axes.get_xlim()[1], _FARTHEST_DOT))
    axes.set_yticks(range(len(groups)), list(groups), fontsize=9)
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=1)
    axes.set(
        xlabel="the peer's time over tinytk's: right of 1 is faster\n"
        "A bar is the main shapes' mean, a dot is any shape, and red is the worst",
        title=f"tinytk on {run['machine']['gpu']}, bfloat16",
    )
    if groups:
        axes.legend(loc="upper right")
    figure.savefig(path, dpi=110)


def curves(run: Run, path: Path) -> None:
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
