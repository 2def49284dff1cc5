"""What a tiling needs. It imports the standard library alone, as a build must run it."""

from atb_py.tiling.accelerator import alignment, capacity, flat_variant, head_tile, rotation_variant, tile_shape
from atb_py.tiling.base.heads import HeadNorm, NormKind
from atb_py.tiling.base.platform import Platform, ceil_div, power_of_two, round_up
from atb_py.tiling.base.spec import DType, TensorSpec
from atb_py.tiling.base.struct import Indices, RangeTiling, Scratch, Tiling
from atb_py.tiling.formats import PANEL, Format
from atb_py.tiling.processors import Multiplier

__all__ = [
    "PANEL",
    "DType",
    "Format",
    "HeadNorm",
    "Indices",
    "Multiplier",
    "NormKind",
    "Platform",
    "RangeTiling",
    "Scratch",
    "TensorSpec",
    "Tiling",
    "alignment",
    "capacity",
    "ceil_div",
    "flat_variant",
    "head_tile",
    "power_of_two",
    "rotation_variant",
    "round_up",
    "tile_shape",
]
