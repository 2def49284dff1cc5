"""Rope, with the QK-norm before it and the cache write after it: a block takes a run of tokens."""

from dataclasses import dataclass
from typing import Self

from atb_py.tiling.accelerator import alignment, head_tile, rotation_variant
from atb_py.tiling.base.platform import Platform
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.struct import OptionalIndices, RangeTiling, Scratch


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
    buffer: Scratch.Float = 0  # the heads of one token
    rotated_keys: Scratch.Float = 0  # on their way into an int8 cache
    cos_buffer: Scratch.Float = 0
    sin_buffer: Scratch.Float = 0
    q_gamma_buffer: Scratch.Float = 0
    k_gamma_buffer: Scratch.Float = 0
    sorted_slots: Scratch.Int64 = 0  # for the check

    def tile(self, platform: Platform) -> Self:
        tokens, heads, width = self.q.shape
        heads += self.k.shape[1] if self.k else 0
        return self.split(
            platform,
            tokens,
            heads * width,
            buffer=max(heads * width, self.v.shape[2] if self.v else 0),
            rotated_keys=self.k.shape[1] * width if self.k and self.key_cache else 0,
            cos_buffer=width,
            sin_buffer=width,
            q_gamma_buffer=width,
            k_gamma_buffer=width,
            sorted_slots=tokens if self.slots else 0,
        )

    def tile_accelerator(self, platform: Platform) -> Self:
        """A block is one token, which it walks in tiles of whole heads."""
        shape = head_tile(platform, self.q, self.k, self.v)
        tensors = (self.q, self.k, self.v, self.cos, self.sin, self.key_cache, self.value_cache)
        rotation = rotation_variant(platform, self.rotary_chunk)
        return self.with_variant(self.q.shape[0], **shape, ALIGN=alignment(platform, *tensors), **rotation)
