"""Sort: a block takes a run of rows."""

from dataclasses import dataclass
from typing import Self

from atb_py.tiling.base.platform import Platform, scratch_bytes
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.struct import RangeTiling


@dataclass(frozen=True, kw_only=True)
class SortTiling(RangeTiling):
    x: TensorSpec  # [rows, width]
    values: TensorSpec  # [rows, count]
    indices: TensorSpec  # int32, like values

    def tile(self, platform: Platform) -> Self:
        (rows, width), count = self.x.shape, self.values.shape[1]
        return self.split(platform, rows, width + 256 * count, scratch=scratch_bytes(width, 2 * width, count))
