"""What the other layers agree on: scalars, tiles, statements and layouts. It knows no target."""
