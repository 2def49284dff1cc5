"""The kinds of CPU: their vectors and dot products, and from those the tile and the form of the activations."""

from dataclasses import dataclass
from enum import IntEnum

from atb_py.tiling.base.spec import DType
from atb_py.tiling.formats import GROUP, MIN_BFLOAT12_LANES, PANEL, Format


class Dot(IntEnum):
    """What a register tile is made of, named after the activations that it takes."""

    FLOAT32 = 0  # a multiply-add
    BFLOAT16 = 1  # vdpbf16ps, bfdot
    INT16 = 2  # vpmaddwd or smull, and an addition
    INT16_FUSED = 3  # vpdpwssd
    INT8 = 4  # vpdpbusd, sdot
    INT8_MATRIX = 5  # smmla
    BFLOAT16_MATRIX = 6  # tdpbf16ps
    INT8_TILES = 7  # tdpbssd, and vpdpbusd for a few rows
    INT8_PAIRS = 8  # vpmaddubsw, or plain arithmetic


# The bytes of GROUP activations, by the number of a Dot. Integers come with a scale and with sums.
_SHORTS, _BYTES = 8 + 2 * GROUP, 32 + GROUP
DOT_GROUP_BYTES = (4 * GROUP, 2 * GROUP, _SHORTS, _SHORTS, _BYTES, _BYTES, 2 * GROUP, _BYTES, _BYTES)

ON_BFLOAT16 = (Dot.BFLOAT16_MATRIX, Dot.BFLOAT16)  # the best first
_ON_BYTES = (Dot.INT8_MATRIX, Dot.INT8)
_ON_SHORTS = (Dot.INT16_FUSED, Dot.INT16)
_MATRIX_TILE_ROWS = 32


@dataclass(frozen=True)
class Multiplier:
    """How one launch multiplies.

    >>> Platform("cpu", 2, 1 << 20).processor.multiplier(DType.FLOAT32, Format.FLOAT32).dot.name
    'FLOAT32'
    """

    dot: Dot = Dot.FLOAT32
    tile_rows: int = 1
    plain: bool = False  # by the primitives' twins in plain C++

    def row_bytes(self, depth: int) -> int:
        """Of activations. An odd number of cache lines keeps rows out of one another's cache sets."""
        return 64 * (-(-(-(-depth // GROUP) * DOT_GROUP_BYTES[self.dot]) // 64) | 1)


@dataclass(frozen=True)
class Processor:
    name: str
    library: str  # the build of the kernels that it runs
    lanes: int  # fp32 values in a vector
    registers: int
    features: tuple[str, ...] = ()  # that it needs beyond those of its library
    extra_dots: tuple[Dot, ...] = ()
    plain: bool = False

    @property
    def dots(self) -> tuple[Dot, ...]:
        """The twin of INT8_MATRIX is INT8, which gives the same sums."""
        extra = (dot for dot in self.extra_dots if not self.plain or dot != Dot.INT8_MATRIX)
        return Dot.FLOAT32, Dot.INT16, Dot.INT8_PAIRS, *extra

    @property
    def tile_rows(self) -> int:
        """Three quarters of the registers hold sums."""
        vectors = min(PANEL // self.lanes, self.registers // 8)
        return self.registers * 3 // 4 // vectors

    def weight_format(
        self, dtype: DType, *, bits: int = 0, least_bits: int = 0, fast: bool = False, compress: bool = False
    ) -> Format:
        """Activations in int8 spend the accuracy that scales for each group of the weight win back."""
        if bits == 4:
            return Format.CODES8 if least_bits > 4 else Format.CODES4
        if bits:
            on_bytes = fast and Dot.INT8 in self.dots and Dot.BFLOAT16_MATRIX not in self.dots
            return Format.CODES8 if on_bytes else Format.INT8
        if compress and dtype == DType.BFLOAT16 and self.lanes >= MIN_BFLOAT12_LANES:
            return Format.BFLOAT12
        if fast and dtype == DType.FLOAT32 and Dot.BFLOAT16 in self.dots:
            return Format.BFLOAT16
        return Format.holding(dtype)

    def multiplier(self, x: DType, weights: Format, *, fast: bool = False) -> Multiplier:
        """`fast` allows rounding x to bf16, or for codes to int8. The rows never count, lest they change its bits."""
        narrow = x == DType.BFLOAT16 or (fast and x != DType.INT8)
        wanted: tuple[Dot, ...] = (Dot.FLOAT32,)
        if weights.span:
            wanted = (Dot.INT8_TILES, *_ON_BYTES, Dot.INT8_PAIRS) if fast and weights.dtype == DType.INT8 else wanted
        elif weights.dtype == DType.BFLOAT16 and narrow:
            wanted = (*ON_BFLOAT16, Dot.FLOAT32)
        elif weights.dtype == DType.INT8 and x == DType.INT8:
            wanted = _ON_BYTES + _ON_SHORTS
        elif weights.dtype == DType.INT8:
            wanted = (Dot.BFLOAT16_MATRIX,) * narrow + _ON_SHORTS
        dot = next(dot for dot in wanted if dot in self.dots)
        return Multiplier(dot, _MATRIX_TILE_ROWS if dot == Dot.BFLOAT16_MATRIX else self.tile_rows, self.plain)


_VNNI = (Dot.INT16_FUSED, Dot.INT8)
_BF16 = (*_VNNI, Dot.BFLOAT16)
_AMX = (*_BF16, Dot.BFLOAT16_MATRIX, Dot.INT8_TILES)

# Of those that a machine can run, it takes the last.
PROCESSORS = (
    Processor("baseline", "baseline", 4, 16),
    Processor("avx2", "avx2", 8, 16),
    Processor("avx2-vnni", "avx2", 8, 16, ("avxvnni",), _VNNI),
    Processor("avx512", "avx512", 16, 32),
    Processor("avx512-vnni", "avx512", 16, 32, ("avx512vnni",), _VNNI),
    Processor("avx512-bf16", "avx512", 16, 32, ("avx512vnni", "avx512bf16"), _BF16),
    Processor("amx", "avx512", 16, 32, ("avx512vnni", "avx512bf16", "amx"), _AMX),
    Processor("neon", "neon", 4, 32),
    Processor("neon-dotprod", "neon", 4, 32, ("dotprod",), (Dot.INT8,)),
    Processor("neon-i8mm", "neon", 4, 32, ("dotprod", "i8mm", "bf16"), (Dot.INT8, Dot.INT8_MATRIX, Dot.BFLOAT16)),
)


def plain_processors(library: str) -> list[Processor]:
    """The arithmetic of avx512-bf16 and of amx on any machine, slowly. Every library has them."""
    return [Processor(name, library, 16, 32, (), dots, True) for name, dots in (("plain", _BF16), ("plain-amx", _AMX))]
