"""TopkToppSampling: a block takes a run of rows."""

from dataclasses import dataclass
from typing import Self

from atb_py.tiling.base.platform import Platform
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.struct import OptionalIndices, RangeTiling, Scratch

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
    buffer: Scratch.Float = 0
    rank_keys: Scratch.Int64 = 0
    noise_buffer: Scratch.Float = 0

    def tile(self, platform: Platform) -> Self:
        batch, width = self.probs.shape
        return self.split(platform, batch, width, buffer=width, rank_keys=width, noise_buffer=width)
