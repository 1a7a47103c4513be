"""The last pass, as far as all targets share it: from tile-level statements to the steps of one thread."""
