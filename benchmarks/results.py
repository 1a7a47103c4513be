"""Makes one table and chart of several runs' results.json, without a GPU. The last run that has a case counts."""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path

from . import plots, report


def add_out_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", type=Path, default=Path("benchmark-results"), help="the folder to write (default: %(default)s)"
    )


def publish(runs: list[report.Run], folder: Path) -> None:
    """Writes the table and the plots, and then exits with whatever failed or was wrong in any run."""
    print(table := report.table(*runs))
    (folder / "results.md").write_text(table + "\n")
    plots.ratios(runs, folder / "results.png")
    if (trained := report.last_with("curves", *runs))["curves"]:
        plots.curves(trained, folder / "training.png")
    if wrong := [line for run in runs for line in report.wrong_results(run)]:
        sys.exit("failed or wrong:\n" + "\n".join(wrong))


def _read(files: list[Path]) -> list[report.Run]:
    runs, kinds = [], {}
    for file in files:
        try:
            runs.append(run := json.loads(file.read_bytes()))
            kinds[file] = f"{run['machine']['gpu']} with source {run['source'][:12]}"
        except (OSError, ValueError, LookupError, TypeError) as problem:
            sys.exit(f"{file} is not a results.json that records its GPU and source: {problem!r}")
    if len(set(kinds.values())) > 1:
        listed = "".join(f"\n  {file}: {kind}" for file, kind in kinds.items())
        sys.exit(f"the runs must be of one kind of GPU and one version of tinytk:{listed}")
    return runs


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.results", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="each run's results.json, oldest first")
    add_out_flag(parser)
    args = parser.parse_args()
    runs = _read(args.files)
    args.out.mkdir(parents=True, exist_ok=True)
    publish(runs, args.out)


if __name__ == "__main__":
    main()
