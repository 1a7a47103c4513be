"""Each pass takes a record and returns one in which more is decided: grid, layouts, shared memory, waits, roles."""
