"""`python tiling_headers.py PACKAGE TILINGS OUTPUT` writes the C++ side of the structs in a package's tiling folder."""

import importlib
import sys
from pathlib import Path
from types import ModuleType


def stand_in(package: str, *folders: Path) -> None:
    """A package's real `__init__.py` needs torch and the kernels, and a build has neither."""
    module = sys.modules.setdefault(package, ModuleType(package))
    vars(module).setdefault("__path__", [str(folder) for folder in folders])


package, tilings, output = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
root = Path(__file__).parents[1]  # the checkout, or the installed atb_py
stand_in("atb_py", root, root / "atb_py")
stand_in(package, tilings.parent)
importlib.import_module("atb_py.tiling.base.headers").main(f"{package}.{tilings.name}", output)
