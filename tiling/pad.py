"""Pad: a block copies the last rows of a run of sequences."""

from dataclasses import dataclass
from typing import Self

from atb_py.extend.tiling import Indices, Platform, RangeTiling, TensorSpec, alignment, ceil_div, tile_shape


@dataclass(frozen=True, kw_only=True)
class PadTiling(RangeTiling):
    x: TensorSpec  # [tokens, hidden]
    seq_len: Indices  # [batch]
    out: TensorSpec  # [batch, hidden]

    def tile(self, platform: Platform) -> Self:
        batch, hidden = self.out.shape
        return self.split(platform, batch, hidden // 8)

    def tile_accelerator(self, platform: Platform) -> Self:
        batch, hidden = self.out.shape
        _, columns = tile_shape(platform, hidden, arrays=12, itemsize=1)
        blocks = batch * ceil_div(hidden, columns)
        return self.with_variant(blocks, COLUMNS=columns, ALIGN=alignment(platform, self.x))
