"""What turns the codes of a quantized weight into its values: value = scale * code's number - offset.

The scale is `scales * fine_scales`. The offset is `mins * fine_mins`, or the scale times `fine_mins`, which are then
zero points. Each factor holds one number for a span of a row, and all but `scales` may be absent.
"""

from dataclasses import dataclass

from atb_py.tiling.base.spec import DType
from atb_py.tiling.formats import PANEL


@dataclass(frozen=True)
class Factor:
    dtype: DType = DType.NONE  # fp32, fp16, bf16, int8 or uint8
    span: int = 0

    def __bool__(self) -> bool:
        return self.dtype != DType.NONE

    def count(self, depth: int) -> int:
        return -(-depth // self.span) if self else 0


@dataclass(frozen=True)
class Factors:
    scales: Factor = Factor()
    fine_scales: Factor = Factor()
    mins: Factor = Factor()
    fine_mins: Factor = Factor()

    @property
    def all(self) -> tuple[Factor, ...]:
        return self.scales, self.fine_scales, self.mins, self.fine_mins

    def panel_bytes(self, depth: int) -> int:
        """Packed, a panel has each factor in turn, as a line of PANEL numbers for each span."""
        return PANEL * sum(factor.count(depth) * factor.dtype.itemsize for factor in self.all)


@dataclass(frozen=True)
class Decoding:
    """What a kernel needs beside a format of codes. The factors of all panels follow the codes of all."""

    factors: Factors = Factors()
    factor_bytes: int = 0  # of each panel
    shift: int = 0  # a code's number, less what the format takes it for
    table_low: int = 0  # the 16 numbers of a table, as two little-endian words
    table_high: int = 0
