"""Unpad: a block joins the ids of a run of sequences, and zeroes their share of the tail."""

from dataclasses import dataclass
from typing import Self

from atb_py.tiling.accelerator import flat_variant, without_spills
from atb_py.tiling.base.platform import Platform
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.struct import Indices, RangeTiling


@dataclass(frozen=True, kw_only=True)
class UnpadTiling(RangeTiling):
    input_ids: TensorSpec  # [batch, length]
    cum_offsets: Indices  # [batch]
    token_num: Indices  # [1]
    seq_len: Indices  # [batch]
    joined: TensorSpec  # [batch * length]
    offsets_before: TensorSpec  # [batch]
    padding_offset: TensorSpec  # [batch * length]

    def tile(self, platform: Platform) -> Self:
        batch, length = self.input_ids.shape
        return self.split(platform, batch, length)

    def tile_accelerator(self, platform: Platform) -> Self:
        return self.with_variant(
            self.input_ids.shape[0], COLUMNS=512, **flat_variant(platform), **without_spills(platform)
        )
