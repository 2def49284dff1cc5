"""The Triton kernels for attention, and the rope and the caches that feed it."""
