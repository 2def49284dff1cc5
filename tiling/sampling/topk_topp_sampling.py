"""TopkToppSampling: a block takes a run of rows."""

from dataclasses import dataclass
from typing import Self

from atb_py.tiling.base.platform import Platform, scratch_bytes
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.struct import OptionalIndices, RangeTiling

OUTSIDE = -9999.0  # ATB's log-probability for a token that was not kept


@dataclass(frozen=True, kw_only=True)
class TopkToppSamplingTiling(RangeTiling):
    probs: TensorSpec  # [batch, vocabulary], like noise
    k: OptionalIndices  # [batch], like p, uniform, token and prob
    p: TensorSpec
    uniform: TensorSpec | None
    noise: TensorSpec | None
    token: TensorSpec
    prob: TensorSpec
    log_probs: TensorSpec | None  # fp32 [batch, any width]
    topk: int  # without k
    outside: float = OUTSIDE

    def tile(self, platform: Platform) -> Self:
        batch, width = self.probs.shape
        return self.split(platform, batch, width, scratch=scratch_bytes(width, 2 * width, width))
