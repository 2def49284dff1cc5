"""Element-wise chains. The tiling carries a small program, which the kernel runs on one tile at a time."""

from dataclasses import dataclass, replace
from enum import IntEnum, auto
from typing import Annotated, Self

from atb_py.tiling.accelerator import strided_tiles
from atb_py.tiling.base.platform import Platform
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.strided import merge_axes
from atb_py.tiling.base.struct import RangeTiling, Scratch

MAX_INPUTS = 16
MAX_INSTRUCTIONS = 128

_L1_WORDS = 4096  # half of a small L1, for all registers together


class Opcode(IntEnum):
    """What one instruction of an Elementwise op computes.

    >>> Opcode.SIGMOID.arity, Opcode.MUL.arity
    (1, 2)
    """

    CONSTANT = 0
    COPY = auto()
    ROUND_FLOAT16 = auto()
    ROUND_BFLOAT16 = auto()
    NEG = auto()
    ABS = auto()
    SQRT = auto()
    RSQRT = auto()
    EXP = auto()
    LOG = auto()
    SIN = auto()
    COS = auto()
    TAN = auto()
    TANH = auto()
    SIGMOID = auto()
    SILU = auto()
    RELU = auto()
    GELU = auto()
    GELU_TANH = auto()
    ERF = auto()
    LOG1P = auto()
    FLOOR = auto()
    CEIL = auto()
    NOT = auto()
    # From here on, opcodes read b too.
    ADD = auto()
    SUB = auto()
    MUL = auto()
    DIV = auto()
    LESS = auto()
    GREATER = auto()
    EQUAL = auto()
    AND = auto()
    OR = auto()
    MAXIMUM = auto()
    MINIMUM = auto()
    # These take integers alone.
    FLOOR_DIVIDE = auto()  # by a positive number
    BITWISE_AND = auto()
    BITWISE_OR = auto()
    BITWISE_XOR = auto()
    # b where a is not zero, else c.
    SELECT = auto()

    @property
    def arity(self) -> int:
        return sum(self >= first for first in (Opcode.COPY, Opcode.ADD, Opcode.SELECT))


@dataclass(frozen=True)
class Instruction:
    """Registers are numbered: first the inputs, then one for each instruction's result."""

    opcode: Opcode
    a: int = 0
    b: int = 0
    c: int = 0
    constant: float = 0.0
    integer: int = 0  # the constant, in an integer program

    @property
    def operands(self) -> tuple[int, ...]:
        return (self.a, self.b, self.c)[: self.opcode.arity]


SWIGLU = (Instruction(Opcode.SILU), Instruction(Opcode.MUL, 2, 1))  # of a gate and an up


@dataclass(frozen=True, kw_only=True)
class ElementwiseTiling(RangeTiling):
    out: TensorSpec  # the last register
    inputs: Annotated[tuple[TensorSpec, ...], MAX_INPUTS]  # broadcast to the shape of out
    program: Annotated[tuple[Instruction, ...], MAX_INSTRUCTIONS]
    integers: bool  # registers are int64, not fp32
    tile_size: int = 0
    register_buffer: Scratch.Byte = 0  # a tile for each register
    gathered: Scratch.Byte = 0  # a tile of a strided input, before it is widened

    def tile(self, platform: Platform) -> Self:
        out, *inputs = merge_axes(self.out, *self.inputs)
        registers = len(inputs) + len(self.program)
        size = max(_L1_WORDS // registers // 64, 1) * 64
        return self.split(
            platform,
            out.numel,
            len(self.program),
            multiple=64,
            out=out,
            inputs=tuple(inputs),
            tile_size=size,
            register_buffer=registers * size * (8 if self.integers else 4),
            gathered=8 * size,
        )

    def tile_accelerator(self, platform: Platform) -> Self:
        # The compiler reuses a dead register's buffer, so few but the inputs are live. Integers are twice as wide.
        arrays = (12 + 3 * len(self.inputs)) * (2 if self.integers else 1)
        (out, *inputs), blocks, variant = strided_tiles(platform, [self.out, *self.inputs], arrays)
        if len(inputs) > 8:  # CUDA loads them all at once, which four warps have too few registers for
            variant["num_warps"] = 8
        return replace(self, out=out, inputs=tuple(inputs)).with_variant(blocks, **variant)
