"""The kernels of CUDA and Ascend, one source for both. A module is named after its tiling, and holds a `KERNEL`.

A kernel takes a pointer for each tensor of its tiling, `t` for the tiling's words, and its variant in capitals.
Ascend reads a whole tile unless the mask is made of `offsets < n` and `offsets >= n`, joined by `&`, so no mask here
has another form: an index that comes from data is clamped, or else it shortens `n`.
"""

import pkgutil

NAMES = frozenset(module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_"))
