"""Runs schedules on CUDA and Ascend: Triton kernels and the vendor's matrix products, on the current stream."""
