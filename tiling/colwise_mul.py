"""ColwiseMul: a block takes a run of elements wherever rows end, so one long row is shared too."""

from dataclasses import dataclass
from typing import Self

from atb_py.tiling.base.platform import Platform
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.struct import RangeTiling


@dataclass(frozen=True, kw_only=True)
class ColwiseMulTiling(RangeTiling):
    mat: TensorSpec  # [rows, columns]
    vec: TensorSpec  # [rows]
    out: TensorSpec  # [rows, columns]

    def tile(self, platform: Platform) -> Self:
        return self.split(platform, self.mat.numel, 1, multiple=8)
