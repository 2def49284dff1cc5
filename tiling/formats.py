"""Weight formats: how the right-hand side of a matrix product lies in memory.

A packed weight is a run of panels. A panel holds PANEL rows of the weight, which are output columns, as a run of
steps along the reduction. A step is made of lines, and a line holds up to four bytes of each column: as many
neighbouring values as one lane of a dot product takes. Zeros fill the last panel and the last step.
"""

from enum import Enum, IntEnum, auto
from typing import Self

from atb_py.tiling.base.spec import DType

PANEL = 32
"""The output columns in one panel of a packed weight, as in `padded = round_up(width, PANEL)`."""
MIN_BFLOAT12_LANES = 16  # narrower vectors spend more on unpacking it than memory saves
GROUP = 32  # values along the reduction that share a scale, in activations and in grouped weights
PANEL_HEADER_BYTES = 64
ESCAPE_BYTES = 4 + 4 * PANEL


class Scales(Enum):
    NONE = auto()
    BY_COLUMN = auto()  # fp32, in a tensor of their own
    BY_GROUP = auto()  # with offsets, from the factors that factors.py describes
    BY_HALF_GROUP = auto()


class Format(IntEnum):
    """Each row gives the dtype of the values, their bits, the values of a column in a step, and the scales.

    >>> Format.holding(DType.BFLOAT16).bits
    16
    """

    dtype: DType
    bits: int
    step: int
    scales: Scales

    NONE = DType.NONE, 0, 1  # not packed
    FLOAT32 = DType.FLOAT32, 32, 1
    FLOAT16 = DType.FLOAT16, 16, 1
    BFLOAT16 = DType.BFLOAT16, 16, 2
    # bf16 without loss. A value keeps its low byte. Its high byte, the sign and most of the exponent, becomes a
    # nibble: the sign, and which of eight neighbouring exponents, the lowest of which the panel's header names.
    # A step is a line of nibbles and two of low bytes. In the rare step with a value outside those exponents, the
    # nibbles are the low halves of the high bytes, and the other halves are in an escape, after all the panels.
    BFLOAT12 = DType.BFLOAT16, 12, 8
    INT8 = DType.INT8, 8, GROUP, Scales.BY_COLUMN
    # Codes, each of which stands for itself less half of their range, in planes of 4, 2 and 1 bits, the lowest first.
    # A line of a plane has one code of a quad in each byte, with the next quads above it. Those of 8 bits are signed.
    CODES2 = DType.INT8, 2, GROUP, Scales.BY_HALF_GROUP
    CODES3 = DType.INT8, 3, GROUP, Scales.BY_HALF_GROUP
    CODES4 = DType.INT8, 4, GROUP, Scales.BY_GROUP
    CODES5 = DType.INT8, 5, GROUP, Scales.BY_GROUP
    CODES6 = DType.INT8, 6, GROUP, Scales.BY_HALF_GROUP
    CODES8 = DType.INT8, 8, GROUP, Scales.BY_GROUP
    TABLE4 = DType.INT8, 4, GROUP, Scales.BY_GROUP  # a code chooses one of 16 int8 numbers
    SMALL_TABLE4 = DType.INT8, 4, GROUP, Scales.BY_GROUP  # or of 5-bit ones, whose products cannot saturate
    # e4m3. The first half of a line has the even codes of each column's quad, and the second half the odd ones.
    FLOAT8 = DType.FLOAT32, 8, GROUP, Scales.BY_GROUP
    # These are never stored: the rows of a KV cache as they lie, and what kernels unpack integers to.
    BFLOAT16_ROWS = DType.BFLOAT16, 16, 1
    INT16 = DType.INT16, 16, GROUP
    HALVES8 = DType.INT8, 8, GROUP, Scales.BY_HALF_GROUP

    def __new__(cls, dtype: DType, bits: int, step: int, scales: Scales = Scales.NONE) -> Self:
        number = len(cls.__members__)
        member = int.__new__(cls, number)
        member._value_, member.dtype, member.bits, member.step, member.scales = number, dtype, bits, step, scales
        return member

    @classmethod
    def holding(cls, dtype: DType) -> "Format":
        """The one that holds values of this dtype as they are."""
        return cls[dtype.name]

    @property
    def span(self) -> int:
        """The codes that share a scale, or 0 if it does not hold codes."""
        return {Scales.BY_GROUP: GROUP, Scales.BY_HALF_GROUP: GROUP // 2}.get(self.scales, 0)

    @property
    def has_escapes(self) -> bool:
        return self is Format.BFLOAT12

    @property
    def header_bytes(self) -> int:
        return PANEL_HEADER_BYTES * self.has_escapes

    @property
    def step_bytes(self) -> int:
        return PANEL * self.step * self.bits // 8

    def steps(self, depth: int) -> int:
        return -(-depth // self.step)

    def factor_floats(self, depth: int) -> int:
        """Of a panel's scales and offsets, once they are multiplied out."""
        return self.span and 2 * PANEL * self.steps(depth) * (GROUP // self.span)

    def panel_bytes(self, depth: int) -> int:
        return self.header_bytes + self.steps(depth) * self.step_bytes


# For the kernels, by the number of a format.
FORMAT_BITS = tuple(row.bits for row in Format)
FORMAT_STEPS = tuple(row.step for row in Format)
FORMAT_SPANS = tuple(row.span for row in Format)
FORMAT_STEP_BYTES = tuple(row.step_bytes for row in Format)
FORMAT_HEADER_BYTES = tuple(row.header_bytes for row in Format)
