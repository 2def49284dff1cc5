"""On CUDA, rows of a quantized weight, as an embedding reads them. A block unpacks a piece of one row."""

from dataclasses import dataclass
from typing import Self

from atb_py.tiling.accelerator import alignment
from atb_py.tiling.base.platform import Platform, ceil_div
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.struct import Indices, Tiling
from atb_py.tiling.linear.weight_fields import WeightFields

_DEPTH = 1024  # in 4 bits, one vector for each thread of a warp


@dataclass(frozen=True, kw_only=True)
class CodedRowsTiling(WeightFields, Tiling):
    indices: Indices  # [tokens]
    out: TensorSpec  # [tokens, depth]

    def tile_accelerator(self, platform: Platform) -> Self:
        tokens, depth = self.out.shape
        variant = {"DEPTH": _DEPTH, **self.unpacking(depth, _DEPTH), "ALIGN": alignment(platform, self.out)}
        return self.with_variant(tokens * ceil_div(depth, _DEPTH), **variant, num_warps=1)
