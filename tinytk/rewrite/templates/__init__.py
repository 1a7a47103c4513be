"""The kernels into which a piece of a graph is inlined."""
