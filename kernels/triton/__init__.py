"""The kernels of CUDA and Ascend, one source for both. A module is named after its tiling, and holds a `KERNEL`.

A kernel takes a pointer for each tensor of its tiling, `t` for the tiling's words, and its variant in capitals.
Ascend reads a whole tile unless the mask is made of `offsets < n` and `offsets >= n`, joined by `&`, so no mask here
has another form: an index that comes from data is clamped, or else it shortens `n`.
"""

from functools import cache
from pathlib import Path

from atb_py.extensions import Extension, with_their_kernels


def _modules_in(folder: Path, package: str) -> dict[str, str]:
    """The path of a kernel's module here is that of its tiling. Importing one would need Triton."""
    return {
        path.stem: ".".join([package, *path.relative_to(folder).with_suffix("").parts])
        for path in folder.rglob("*.py")
        if "\nKERNEL = " in path.read_text("utf-8")
    }


def _extension_modules(extension: Extension) -> dict[str, str]:
    found = (_modules_in(folder / "triton", f"{extension.package}.triton") for folder in extension.folders())
    return {name: module for modules in found for name, module in modules.items()}


_OWN = _modules_in(Path(__file__).parent, __name__)
NAMES = frozenset(_OWN)


@cache
def modules() -> dict[str, str]:
    """The module of each kernel, those of extensions too."""
    return with_their_kernels(_OWN, _extension_modules)
