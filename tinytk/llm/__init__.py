"""`python -m tinytk.llm`: tinygrad's own chat program, benchmark and server, on our kernels."""
