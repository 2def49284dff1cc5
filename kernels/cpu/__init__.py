"""The C++ kernels, and their launcher. Private."""
