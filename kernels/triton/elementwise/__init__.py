"""The Triton kernels for arithmetic on each element, and plain reductions."""
