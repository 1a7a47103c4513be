"""What the other layers agree on: scalars, tiles, statements and layouts. It knows no target."""

from . import arithmetic  # noqa: F401  (it gives scalars their operators)
