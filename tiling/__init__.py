"""Host tiling, one module a kernel. Private, and standard library only: the C++ build imports it."""
