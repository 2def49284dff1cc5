"""On CUDA, TopkToppSampling's draw from a shortlist. A block takes a row."""

from dataclasses import dataclass
from typing import Self

from atb_py.tiling.accelerator import without_spills
from atb_py.tiling.base.platform import Platform
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.struct import Tiling


@dataclass(frozen=True, kw_only=True)
class RankedDrawTiling(Tiling):
    values: TensorSpec  # these three as ShortlistTiling gives them
    tokens: TensorSpec
    counts: TensorSpec
    keeps_ties: bool  # with the last of top-k
    p: TensorSpec  # the rest as in TopkToppSamplingTiling
    uniform: TensorSpec | None
    noise: TensorSpec | None
    token: TensorSpec
    prob: TensorSpec
    log_probs: TensorSpec | None
    outside: float

    def tile_accelerator(self, platform: Platform) -> Self:
        return self.with_variant(
            self.values.shape[0], COLUMNS=256, KEEPS_TIES=self.keeps_ties, **without_spills(platform)
        )
