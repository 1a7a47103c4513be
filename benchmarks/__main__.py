"""Times tinytk and its peers on an NVIDIA GPU, checks the results, and writes results.json, results.md and plots."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from .cases import EXAMPLES, FIRST_CALLS, all_cases, chosen
from .results import add_out_flag, publish

OTHERS = "training", "curves", "first call"
# Each mixer's rate and steps. Further on, the linear mixer's loss spikes, with any kernels, at steps that rounding
# decides.
MIXERS = {
    "attention": (1e-3, 300),
    "delta": (1e-3, 300),
    "hgrn": (1e-3, 300),
    "linear": (2e-4, 200),
    "path": (1e-3, 300),
}
CURVE_FLAGS = "--batch 32 --length 256 --layers 2 --width 128 --heads 2 --generate 0"


class Failed(Exception):
    pass


def python(*arguments: object, **environment: str) -> str:
    """The two frameworks do not share a GPU context, so everything runs in a process of its own."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {"DEV": "CUDA"} | environment,
        stdout=subprocess.PIPE,
        text=True,
    )
    if done.returncode:
        raise Failed(f"python {' '.join(map(str, arguments[:3]))} failed")
    return done.stdout


def curve(folder: str, mixer: str, who: str) -> dict[str, Any]:
    path = Path(folder, f"{mixer} {who}.json")
    rate, steps = MIXERS[mixer]
    flags = f"--mixer {mixer} --rate {rate} --steps {steps} {CURVE_FLAGS}".split()
    if who == "tinygrad":
        flags.append("--baseline")
    python(EXAMPLES / "train.py", *flags, "--losses", path, PARALLEL="2")
    return {"mixer": mixer, "who": who, "rate": rate, "losses": json.loads(path.read_text())}


def first_calls(case: str) -> list[float]:
    """With an empty cache, and then with what that call left in it."""
    with tempfile.TemporaryDirectory() as cache:
        return [
            float(python("-m", "benchmarks.first_call", case, CACHEDB=f"{cache}/cache.db", CUDA_CACHE_DISABLE="1"))
            for _ in range(2)
        ]


@contextlib.contextmanager
def kept(run: dict[str, Any], results: Path) -> Iterator[None]:
    """A late failure should not cost what has been measured."""
    try:
        yield
    except Failed as problem:
        run["failures"].append(str(problem))
    finally:
        results.write_text(json.dumps(run, indent=1))


def measure(patterns: list[str], results: Path) -> dict[str, Any]:
    others = [name for name in OTHERS if not patterns or any(map(name.startswith, patterns))]
    with tempfile.TemporaryDirectory() as folder:
        with ThreadPoolExecutor(2 * len(MIXERS) + 1) as pool:  # nothing here is timed, so it all runs at once
            pool.submit(python, "-m", "benchmarks.ours", "--compile", *patterns)  # a failure shows when it is timed
            curves = [
                pool.submit(curve, folder, mixer, who)
                for mixer in MIXERS
                for who in ("tinytk", "tinygrad")
                if "curves" in others
            ]
            if not os.environ.get("PEERS_ARE_COMPILED"):
                python("-m", "benchmarks.peers", "--compile", *patterns)
        python("-m", "benchmarks.ours", ours := Path(folder, "ours.pickle"), *patterns)
        python("-m", "benchmarks.peers", results, ours, *patterns)
        run: dict[str, Any] = json.loads(results.read_text())
        with kept(run, results):
            run["curves"] = [each.result() for each in curves]
        for op, case in FIRST_CALLS.items() if "first call" in others else ():
            with kept(run, results):
                run["first_calls"][op] = first_calls(case)
        for who in ("tinytk", "torch.compile", "tinygrad") if "training" in others else ():
            with kept(run, results):
                run["training"][who] = json.loads(python("-m", "benchmarks.training", who, Path(folder, "weights.npz")))
            if not run["training"]:  # the others are compared with ours
                break
    return run


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    groups = ", ".join([*dict.fromkeys(case.group for case in all_cases()), *OTHERS])
    parser.add_argument("cases", nargs="*", help=f"how the cases' names start; all by default. The groups: {groups}")
    add_out_flag(parser)
    args = parser.parse_args()
    for pattern in args.cases:
        if not chosen([pattern]) and not any(name.startswith(pattern) for name in OTHERS):
            parser.error(f"no case's name starts with {pattern!r}")
    args.out.mkdir(parents=True, exist_ok=True)
    try:
        run = measure(args.cases, args.out / "results.json")
    except Failed as problem:
        sys.exit(f"{problem}. It needs an NVIDIA GPU, and: pip install '.[cuda,bench]'")
    publish([run], args.out)


if __name__ == "__main__":
    main()
