"""Embedding: a block reads a run of rows out of a packed weight."""

from dataclasses import dataclass
from typing import Self

from atb_py.tiling.base.platform import Platform
from atb_py.tiling.base.spec import DType, TensorSpec
from atb_py.tiling.base.struct import Indices, RangeTiling, Scratch
from atb_py.tiling.factors import Decoding
from atb_py.tiling.formats import Format
from atb_py.tiling.processors import Multiplier


@dataclass(frozen=True, kw_only=True)
class EmbeddingTiling(RangeTiling):
    panels: TensorSpec
    indices: Indices  # [tokens]
    out: TensorSpec  # fp32 [tokens, width]
    rows: int
    format: Format
    decoding: Decoding
    factor_buffer: Scratch.Float = 0
    multiplier: Multiplier = Multiplier()  # noqa: RUF009 (it is frozen)

    def tile(self, platform: Platform) -> Self:
        tokens, width = self.out.shape
        multiplier = platform.processor.multiplier(DType.FLOAT32, self.format)
        return self.split(
            platform, tokens, 8 * width, multiplier=multiplier, factor_buffer=self.format.factor_floats(width)
        )
