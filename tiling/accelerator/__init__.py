"""How the tiling structs divide their work on CUDA and Ascend.

`blocks` counts tiles of work, and `variant` holds what is compiled into the kernel. A variant follows from widths,
dtypes and modes, never from a count of tokens or sequences.
"""

from atb_py.tiling.accelerator import (
    attention,  # noqa: F401 (they register their tilings)
    heads,  # noqa: F401 (they register their tilings)
    rows,  # noqa: F401 (they register their tilings)
    strided,  # noqa: F401 (they register their tilings)
)
from atb_py.tiling.accelerator.tiles import ASCEND_910B, H100, programs, tile

__all__ = ["ASCEND_910B", "H100", "programs", "tile"]
