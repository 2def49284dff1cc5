"""All that an operation outside this library needs, in one module for each of its parts.

`tiling`, `op`, `calls`, `triton`, `fusion` and `testing` are public, and so is the C++ header `extend.h`.
They are apart because a build has no torch, and a CPU no Triton. `atb new-op` writes a package that uses them all.
"""
