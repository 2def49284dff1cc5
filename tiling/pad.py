"""Pad: a block copies the last rows of a run of sequences."""

from dataclasses import dataclass
from typing import Self

from atb_py.tiling.base.platform import Platform
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.struct import Indices, RangeTiling


@dataclass(frozen=True, kw_only=True)
class PadTiling(RangeTiling):
    x: TensorSpec  # [tokens, hidden]
    seq_len: Indices  # [batch]
    out: TensorSpec  # [batch, hidden]

    def tile(self, platform: Platform) -> Self:
        batch, hidden = self.out.shape
        return self.split(platform, batch, hidden // 8)
