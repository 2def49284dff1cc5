"""How a weight lies on CUDA, for the kernels that unpack it in registers."""

import math
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from atb_py.tiling.base.platform import ceil_div, round_up
from atb_py.tiling.base.spec import FLOATS, DType, TensorSpec
from atb_py.tiling.factors import Decoding
from atb_py.tiling.formats import GROUP, Format

# How a kernel reads each format of codes. Here a row's codes lie in order, from the low end of each byte.
CODES = {
    Format.CODES4: "nibbles",
    Format.TABLE4: "table",
    Format.SMALL_TABLE4: "table",
    Format.CODES8: "bytes",
    Format.FLOAT8: "e4m3",
}

_VECTOR_BYTES = 16


def planes(rows: int, depth: int, format: Format, decoding: Decoding) -> list[tuple[TensorSpec, int] | None]:
    """Where a coded weight's bytes hold its codes and each of its factors: a matrix, and its offset."""
    specs = [TensorSpec((rows, round_up(depth, GROUP) * format.bits // 8), DType.INT8)]
    specs += [TensorSpec((rows, factor.count(depth)), factor.dtype or DType.INT8) for factor in decoding.factors.all]
    starts = accumulate((round_up(spec.nbytes, _VECTOR_BYTES) for spec in specs), initial=0)
    return [(spec, start) if spec.numel else None for spec, start in zip(specs, starts, strict=False)]


@dataclass(frozen=True, kw_only=True)
class WeightFields:
    """A tiling begins with these, so that they lie in the same words in each."""

    weight: TensorSpec  # [matrices, weight rows, depth or bytes of codes]; or panels, with a format of values
    scales: TensorSpec | None = None  # this and the next three: the factors of codes, [all weight rows, spans]
    fine_scales: TensorSpec | None = None
    mins: TensorSpec | None = None
    fine_mins: TensorSpec | None = None
    format: Format = Format.NONE
    decoding: Decoding = Decoding()  # noqa: RUF009 (it is frozen)

    def unpacking(self, depth: int, tile_depth: int) -> dict[str, Any]:
        """Their part of a variant. SPANS_ALIGN divides each factor's count, and is 0 unless all change by SPAN."""
        spans = {factor.span for factor in self.decoding.factors.all if factor}
        span = math.gcd(tile_depth, *(span for span in spans if span < depth))
        return {
            "KIND": self._kind,
            "STEP": self.format.step,
            "SPAN": span,
            "SPANS_ALIGN": math.gcd(8, ceil_div(depth, span)) if spans == {span} else 0,
            "WEIGHT_ALIGN": math.gcd(_VECTOR_BYTES, self.weight.shape[2], *self.weight.strides[:2]),
        }

    @property
    def _kind(self) -> str:
        if self.format:
            return CODES.get(self.format, "panels")
        return "floats" if self.weight.dtype in FLOATS else "bytes"
