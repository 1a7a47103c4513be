"""`accelerate()`: finds work in the graphs that tinygrad is about to schedule, and gives it to tile kernels."""
