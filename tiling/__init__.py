"""Host tiling, one module a kernel. It uses only the standard library, as the C++ build imports it."""
