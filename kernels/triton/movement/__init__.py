"""The Triton kernels for views, copies and gathers."""
