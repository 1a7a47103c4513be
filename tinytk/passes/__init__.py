"""Each pass returns a record in which more is decided: exits, grid, layouts, shared memory, waits, roles."""
