"""`python -m tinytk` says what it found, and checks each op once."""
import sys

from tinygrad import Device

from . import TargetError, target_for
from .kernels import selfcheck


def main() -> int:
    try:
        target = target_for(None)
        print(f"device    {Device.DEFAULT}\ntarget    {'sim:' * target.simulated}{target.name}, {target.shared_bytes // 1024} KB of shared memory")
        print(f"compiler  {'none: the simulator runs the statements' if target.simulated else target._backend.compiler(target)}")
        passed = True
        for name, error in selfcheck.errors():
            passed &= (good := error <= selfcheck.LIMIT)
            print(f"{'ok' if good else 'WRONG':9} {name}, relative error {error:.1e}", flush=True)
    except TargetError as problem:
        sys.exit(f"error: {problem}")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
