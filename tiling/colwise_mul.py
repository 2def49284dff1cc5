"""ColwiseMul: a block takes a run of elements wherever rows end, so one long row is shared too."""

from dataclasses import dataclass
from typing import Self

from ._platform import Platform, scratch_bytes
from ._spec import TensorSpec
from ._struct import RangeTiling


@dataclass(frozen=True, kw_only=True)
class ColwiseMulTiling(RangeTiling):
    mat: TensorSpec  # [rows, columns]
    vec: TensorSpec  # [rows]
    out: TensorSpec  # [rows, columns]
    streamed: int = 0  # elements that are written past the caches at a time, if any

    def tile(self, platform: Platform) -> Self:
        streamed = 32 if platform.streams(self.out.nbytes) else 0
        return self.split(
            platform, self.mat.numel, 1, multiple=8, streamed=streamed, scratch=scratch_bytes(2 * streamed)
        )
