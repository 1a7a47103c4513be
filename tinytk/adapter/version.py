"""The tinygrad whose internals this package knows."""

from importlib import metadata

SERIES = "0.14"


def check() -> None:
    try:
        found = metadata.version("tinygrad")
    except metadata.PackageNotFoundError:
        return  # a checkout on the path has no version to check
    if not found.startswith(f"{SERIES}."):
        raise ImportError(
            f"tinytk builds on internals of tinygrad {SERIES}, and {found} is installed. "
            f"Run: pip install 'tinygrad=={SERIES}.*'"
        )
