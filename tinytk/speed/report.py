"""Runs the measurements, and prints them as Markdown. It opens no device, since some allow only one process."""

from __future__ import annotations

import json
import subprocess
import sys
import time
from collections.abc import Sequence
from statistics import geometric_mean
from typing import Any

from ..kernels.selfcheck import LIMIT

_PATIENCE = 3  # an untried target counts as hung after this many times what the usual one took
_WORTHWHILE = 1.02


def main() -> int:
    print("Timing each op, which takes about a minute.", file=sys.stderr, flush=True)
    start = time.perf_counter()
    try:
        own = _measured()
    except subprocess.CalledProcessError as problem:  # it has said why
        return problem.returncode
    rate = own["copy_bytes_per_ms"]
    print(f"Device {own['device']}, target {own['target']}, {own['compiler']}. A copy moves {rate / 1e6:.1f} GB/s.\n")
    print("| op | float16 input | forward, ms | with backward, ms | plain forward, ms | speedup | of copy | error |")
    print("| --- " * 8 + "|")
    for row in own["rows"]:
        times = " | ".join(f"{row[name]:.3f}" for name in ("forward", "both", "plain"))
        shares = f"{row['plain'] / row['forward']:.1f} | {row['bytes'] / row['forward'] / rate:.0%}"
        print(f"| {row['op']} | {row['shape']} | {times} | {shares} | {row['error']:.0e} |")
    if wrong := _wrong(own["rows"]):
        print(f"\nWRONG: {wrong} disagreed with plain tinygrad.")
        return 1
    for name in own["untried"]:
        print(flush=True)  # so that a hang cannot lose the table
        print(_verdict(name, own["rows"], patience=_PATIENCE * (time.perf_counter() - start)))
    return 0


def _verdict(name: str, own: Sequence[dict[str, Any]], patience: float) -> str:
    try:
        rows = _measured(name, timeout=patience)["rows"]
    except subprocess.SubprocessError as problem:
        failure = "hung" if isinstance(problem, subprocess.TimeoutExpired) else "failed"
        return f"The untried target {name} {failure} on this card. Leave it off."
    if wrong := _wrong(rows):
        return f"The untried target {name} is WRONG on this card, in {wrong}. Leave it off."
    gains = {row["op"]: usual["both"] / row["both"] for row, usual in zip(rows, own, strict=True)}
    listed, mean = ", ".join(f"{op} {gain:.2f}" for op, gain in gains.items()), geometric_mean(gains.values())
    advice = f"To keep it, set TINYTK_TARGET={name}" if mean >= _WORTHWHILE else "Leave it off."
    return f"The untried target {name} is correct, and {mean:.2f} times as fast with backward: {listed}.\n{advice}"


def _wrong(rows: Sequence[dict[str, Any]]) -> str:
    return ", ".join(row["op"] for row in rows if not row["error"] <= LIMIT)


def _measured(*untried: str, timeout: float | None = None) -> dict[str, Any]:
    command = [sys.executable, "-m", "tinytk.speed.measure", *untried]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=timeout, check=True).stdout
    found: dict[str, Any] = json.loads(output.splitlines()[-1])
    return found
