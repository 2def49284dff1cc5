"""The kernels of CUDA and Ascend, one source for both. A module is named after its tiling, and holds a `KERNEL`.

A kernel takes a pointer for each tensor of its tiling, `t` for the tiling's words, and its variant in capitals.
Ascend reads a whole tile unless the mask is made of `offsets < n` and `offsets >= n`, joined by `&`, so no mask here
has another form: an index that comes from data is clamped, or else it shortens `n`.
"""

from pathlib import Path

_HERE = Path(__file__).parent
# The path of a kernel's module here is that of its tiling. Importing one would need Triton.
MODULES = {
    path.stem: ".".join([__name__, *path.relative_to(_HERE).with_suffix("").parts])
    for path in _HERE.rglob("*.py")
    if "\nKERNEL = " in path.read_text("utf-8")
}
NAMES = frozenset(MODULES)
