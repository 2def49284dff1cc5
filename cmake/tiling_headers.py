"""`python cmake/tiling_headers.py FOLDER` writes the C++ side of the library's own tilings."""

import importlib
import sys
from pathlib import Path
from types import ModuleType

# The real `atb_py/__init__.py` needs torch and the kernels, and a build has neither.
root = Path(__file__).parents[1]
package = sys.modules["atb_py"] = ModuleType("atb_py")
package.__path__ = [str(root), str(root / "atb_py")]
importlib.import_module("atb_py.tiling.base.headers").main(Path(sys.argv[1]))
