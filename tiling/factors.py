"""What turns the codes of a quantized weight into its values: value = scale * code's number - offset.

The scale is `scales * fine_scales`. The offset is `mins * fine_mins`, or the scale times `fine_mins`, which are then
zero points. Each factor holds one number for a span of a row, and all but `scales` may be absent.
"""

from dataclasses import dataclass

from atb_py.tiling.base.spec import DType

SMALLEST_SPAN = 16  # every span is a multiple of this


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
