"""On CUDA, the product by experts or by a quantized weight. A block takes a tile of rows and one of columns.

A product is launched twice, for few rows and for many, and one of the two has no blocks. So each has the tile that
suits it, and no count of tokens compiles anything.
"""

import math
from dataclasses import dataclass
from itertools import accumulate
from typing import Annotated, Any, Self

from atb_py.tiling.accelerator import alignment
from atb_py.tiling.base.platform import Platform, ceil_div, round_up
from atb_py.tiling.base.spec import FLOATS, DType, TensorSpec
from atb_py.tiling.base.struct import Tiling
from atb_py.tiling.elementwise.elementwise import Instruction
from atb_py.tiling.experts.expert_tiles import FEW_ROWS, MANY_ROWS, tile_count, tile_rows
from atb_py.tiling.factors import Decoding
from atb_py.tiling.formats import GROUP, Format
from atb_py.tiling.linear.linear import MAX_ACTIVATION

# How the kernel reads each format of codes. Here a row's codes lie in order, from the low end of each byte.
CODES = {
    Format.CODES4: "nibbles",
    Format.TABLE4: "table",
    Format.SMALL_TABLE4: "table",
    Format.CODES8: "bytes",
    Format.FLOAT8: "e4m3",
}

_VECTOR_BYTES = 16
_MOST_FEW_ROWS = 4 * FEW_ROWS  # of a dense product, whose small tiles then find the weight in L2


def planes(rows: int, depth: int, format: Format, decoding: Decoding) -> list[tuple[TensorSpec, int] | None]:
    """Where a coded weight's bytes hold its codes and each of its factors: a matrix, and its offset."""
    specs = [TensorSpec((rows, round_up(depth, GROUP) * format.bits // 8), DType.INT8)]
    specs += [TensorSpec((rows, factor.count(depth)), factor.dtype or DType.INT8) for factor in decoding.factors.all]
    starts = accumulate((round_up(spec.nbytes, _VECTOR_BYTES) for spec in specs), initial=0)
    return [(spec, start) if spec.numel else None for spec, start in zip(specs, starts, strict=False)]


@dataclass(frozen=True, kw_only=True)
class ProductTiling(Tiling):
    """out = activation(x @ weight^T * column_scales + bias) + residual, with the fields of LinearTiling."""

    x: TensorSpec  # [batch, rows, depth]
    weight: TensorSpec  # [matrices, weight rows, depth or bytes of codes]; or panels, with a format of values
    scales: TensorSpec | None = None  # this and the next three: the factors of codes, [all weight rows, spans]
    fine_scales: TensorSpec | None = None
    mins: TensorSpec | None = None
    fine_mins: TensorSpec | None = None
    column_scales: TensorSpec | None = None  # [matrices, weight rows]
    bias: TensorSpec | None = None
    residual: TensorSpec | None = None
    order: TensorSpec | None = None  # this and the next, as ExpertTilesTiling gives them
    tiles: TensorSpec | None = None
    out: TensorSpec
    format: Format = Format.NONE
    decoding: Decoding = Decoding()  # noqa: RUF009 (it is frozen)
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
            KIND=self._kind,
            STEP=self.format.step,
            **self._spans(tile["DEPTH"]),
            GATED=self.gated,
            WIDE=self._is_wide,
            ALIGN=alignment(platform, self.x, self.out, self.residual),
            WEIGHT_ALIGN=math.gcd(_VECTOR_BYTES, self.weight.shape[2], *self.weight.strides[:2]),
        )

    def _spans(self, tile_depth: int) -> dict[str, int]:
        """SPANS_ALIGN divides each factor's count, and is 0 unless all change with every SPAN."""
        spans, depth = {factor.span for factor in self.decoding.factors.all if factor}, self.x.shape[2]
        span = math.gcd(tile_depth, *(span for span in spans if span < depth))
        return {"SPAN": span, "SPANS_ALIGN": math.gcd(8, ceil_div(depth, span)) if spans == {span} else 0}

    @property
    def _kind(self) -> str:
        if self.format:
            return CODES.get(self.format, "panels")
        return "floats" if self.weight.dtype in FLOATS else "bytes"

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
