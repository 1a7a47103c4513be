"""Each family of hardware: its targets, its rules for lowering statements, its dialect of C and its compiler."""
