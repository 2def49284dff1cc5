"""The C++ kernels, and their backend."""
