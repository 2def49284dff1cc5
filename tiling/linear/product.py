"""On CUDA, the product by experts or by a quantized weight. A block takes a tile of rows and one of columns.

A product is launched twice, for few rows and for many, and one of the two has no blocks. So each has the tile that
suits it, and no count of tokens compiles anything.
"""

import math
from dataclasses import dataclass
from typing import Annotated, Any, Self

from atb_py.tiling.accelerator import alignment, without_spills
from atb_py.tiling.base.platform import Platform, ceil_div
from atb_py.tiling.base.spec import FLOATS, DType, TensorSpec
from atb_py.tiling.base.struct import Tiling
from atb_py.tiling.elementwise.elementwise import Instruction
from atb_py.tiling.experts.expert_tiles import FEW_ROWS, MANY_ROWS, tile_count, tile_rows
from atb_py.tiling.formats import Format
from atb_py.tiling.linear.linear import MAX_ACTIVATION
from atb_py.tiling.linear.weight_fields import WeightFields

_MOST_FEW_ROWS = 4 * FEW_ROWS  # of a dense product, whose small tiles then find the weight in L2


@dataclass(frozen=True, kw_only=True)
class ProductTiling(WeightFields, Tiling):
    """out = activation(x @ weight^T * column_scales + bias) + residual, with the fields of LinearTiling."""

    x: TensorSpec  # [batch, rows, depth]
    column_scales: TensorSpec | None = None  # [matrices, weight rows]
    bias: TensorSpec | None = None
    residual: TensorSpec | None = None
    order: TensorSpec | None = None  # this and the next, as ExpertTilesTiling gives them
    tiles: TensorSpec | None = None
    out: TensorSpec
    activation: Annotated[tuple[Instruction, ...], MAX_ACTIVATION] = ()
    gated: bool = False
    few: bool = False  # which of the two launches this is

    def tile_accelerator(self, platform: Platform) -> Self:
        rows, matrices, tile = math.prod(self.x.shape[:2]), self.weight.shape[0], self._tile()
        few = tile_rows(rows, matrices) == FEW_ROWS if self.tiles else rows <= _MOST_FEW_ROWS
        down = tile_count(rows, matrices) if self.tiles else ceil_div(rows, tile["ROWS"])
        return self.with_variant(
            down * ceil_div(self.out.shape[2], tile["COLUMNS"]) if few == self.few else 0,
            **tile,
            **self.unpacking(self.x.shape[2], tile["DEPTH"]),
            GATED=self.gated,
            WIDE=self._is_wide,
            ALIGN=alignment(platform, self.x, self.out, self.residual),
            **without_spills(platform) if self.format == Format.FLOAT8 and not self.few else {},
        )

    @property
    def _is_wide(self) -> bool:
        """Whether it multiplies in fp32, without tensor cores."""
        return self.x.dtype == DType.FLOAT32 or (self.weight.dtype in FLOATS and self.weight.dtype != self.x.dtype)

    def _tile(self) -> dict[str, Any]:
        """Few rows are bound by memory, and want many blocks with many bytes under way."""
        rows = FEW_ROWS if self.few else MANY_ROWS * (1 if self.tiles or self._is_wide else 2)
        if self._is_wide:
            return {"ROWS": rows, "COLUMNS": 32, "DEPTH": 32, "num_warps": 4 if self.few else 8, "num_stages": 2}
        if self.few:
            return {"ROWS": rows, "COLUMNS": 32, "DEPTH": 128 if self.gated else 256, "num_warps": 4, "num_stages": 4}
        return {"ROWS": rows, "COLUMNS": 64 if self.gated else 128, "DEPTH": 64, "num_warps": 8, "num_stages": 3}
