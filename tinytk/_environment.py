"""Checks tinygrad's version and finds the compilers, on import."""
from importlib import metadata

SERIES = "0.14"


def _check_tinygrad() -> None:
    try:
        found = metadata.version("tinygrad")
    except metadata.PackageNotFoundError:
        return  # a checkout on the path has no version to check
    if not found.startswith(f"{SERIES}."):
        raise ImportError(f"tinytk builds on internals of tinygrad {SERIES}, and {found} is installed. Run: pip install 'tinygrad=={SERIES}.*'")


def _prepare() -> None:
    _check_tinygrad()
    from .targets import toolchain
    toolchain.use_wheels()


_prepare()
