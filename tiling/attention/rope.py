"""Rope, with the QK-norm before it and the cache write after it: a block takes a run of tokens."""

from dataclasses import dataclass
from typing import Self

from atb_py.tiling.base.platform import Platform, scratch_bytes
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.struct import OptionalIndices, RangeTiling


@dataclass(frozen=True, kw_only=True)
class RopeTiling(RangeTiling):
    q: TensorSpec  # [tokens, heads, width], like k, v, q_out and k_out
    k: TensorSpec | None
    cos: TensorSpec  # [rows, rotary width]; token t reads row t % rows
    sin: TensorSpec
    q_out: TensorSpec
    k_out: TensorSpec | None = None
    q_gamma: TensorSpec | None = None  # [width]
    k_gamma: TensorSpec | None = None
    v: TensorSpec | None = None
    key_cache: TensorSpec | None = None  # [blocks, block size, heads, width]; takes the place of k_out
    value_cache: TensorSpec | None = None
    slots: OptionalIndices = None  # [tokens]
    rotary_chunk: int  # values in each half of a rotated pair of chunks: 1 interleaves
    eps: float = 0.0

    def tile(self, platform: Platform) -> Self:
        tokens, heads, width = self.q.shape
        heads += self.k.shape[1] if self.k else 0
        value_width = self.v.shape[2] if self.v else 0
        # The check sorts the slots there too.
        scratch = max(scratch_bytes(max(width, value_width), *[width] * 4), scratch_bytes(2 * tokens))
        return self.split(platform, tokens, heads * width, scratch=scratch)
