"""Times tinytk and its peers on an NVIDIA GPU, checks the results, and writes results.json, results.md and results.png."""
from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from . import report
from .cases import all_cases, chosen


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"how the cases' names start; all by default. The groups: {sorted({c.group for c in all_cases()})}")
    parser.add_argument("--out", type=Path, default=Path("benchmark-results"), help="the folder to write (default: %(default)s)")
    args = parser.parse_args()
    if unknown := [pattern for pattern in args.cases if not chosen([pattern])]:
        parser.error(f"no case's name starts with {unknown[0]!r}")
    args.out.mkdir(parents=True, exist_ok=True)
    results = args.out / "results.json"
    with tempfile.TemporaryDirectory() as folder:
        ours = Path(folder, "ours.pickle")
        for module, files in (("ours", [ours]), ("peers", [results, ours])):  # the two frameworks do not share a GPU context
            if subprocess.run([sys.executable, "-m", f"benchmarks.{module}", *files, *args.cases], env=os.environ | {"DEV": "CUDA"}).returncode:
                sys.exit(f"benchmarks.{module} failed. It needs an NVIDIA GPU, and: pip install '.[cuda,bench]'")
    run = json.loads(results.read_text())
    print(table := report.table(run))
    (args.out / "results.md").write_text(table + "\n")
    report.plot(run, args.out / "results.png")
    if wrong := report.wrong_results(run):
        sys.exit("failed or wrong:\n" + "\n".join(wrong))


if __name__ == "__main__":
    main()
