"""`python -m tinytk` says what it found, and checks each op once."""

import argparse
import sqlite3
import sys

from tinygrad import Device

from . import TargetError, target_for
from .adapter import compilers
from .kernels import selfcheck
from .speed import report
from .targets.choose import family_of


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tinytk", description="Says what it found, and checks each op.")
    parser.add_argument("--speed", action="store_true", help="time each op, and try the paths that are off by default")
    args = parser.parse_args()
    if (trouble := compilers.cache_problem()) is not None:
        sys.exit(f"error: {trouble}")
    try:
        if args.speed:
            return report.main()
        _describe()
        return int(not _check_ops())
    except TargetError as problem:
        sys.exit(f"error: {problem}")
    except sqlite3.Error as problem:  # damage deeper in the file
        sys.exit(f"error: {compilers.cache_advice(problem)}")


def _describe() -> None:
    target = target_for(None)
    print(f"device    {Device.DEFAULT}")
    print(f"target    {'sim:' * target.simulated}{target.name}, {target.shared_bytes // 1024} KB of shared memory")
    compiler = "none: the simulator runs the program" if target.simulated else family_of(target).compiler.name(target)
    print(f"compiler  {compiler}")


def _check_ops() -> bool:
    passed = True
    for name, error in selfcheck.errors():
        good = error <= selfcheck.LIMIT
        print(f"{'ok' if good else 'WRONG':9} {name}, relative error {error:.1e}", flush=True)
        passed &= good
    return passed


if __name__ == "__main__":
    sys.exit(main())
