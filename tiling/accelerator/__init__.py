"""How the tiling structs divide their work on CUDA and Ascend.

`blocks` counts tiles of work, and `variant` holds what is compiled into the kernel. A variant follows from widths,
dtypes and modes, never from a count of tokens or sequences.
"""

from . import _attention, _heads, _rows, _strided  # noqa: F401 (they register their tilings)
from ._tiles import ASCEND_910B, H100, programs, tile

__all__ = ["ASCEND_910B", "H100", "programs", "tile"]
