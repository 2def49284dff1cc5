"""Choose: a block takes a row. On CPU, `LLM` has the logits at hand, and needs no kernel."""

from dataclasses import dataclass
from typing import Self

from atb_py.tiling.accelerator import alignment, capacity
from atb_py.tiling.base.platform import Platform, power_of_two
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.struct import Tiling

_CUDA_COLUMNS, _CUDA_WARPS = 8192, 16  # a row has a whole SM, and many loads in flight hide their latency


@dataclass(frozen=True, kw_only=True)
class ChooseTiling(Tiling):
    logits: TensorSpec  # [batch, vocabulary]
    draws: TensorSpec  # fp32 [batch, 5]: temperature, min-p, top-k, top-p and a uniform number
    out: TensorSpec  # int32 [batch]

    def tile_accelerator(self, platform: Platform) -> Self:
        batch, width = self.logits.shape
        on_cuda = platform.kind == "cuda"
        columns = min(max(power_of_two(width), 16), _CUDA_COLUMNS if on_cuda else capacity(platform, arrays=24))
        warps = {"num_warps": _CUDA_WARPS} if on_cuda else {}
        return self.with_variant(batch, COLUMNS=columns, ALIGN=alignment(platform, self.logits), **warps)
