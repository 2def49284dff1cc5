"""The Triton kernels for operations that carry a state from token to token."""
