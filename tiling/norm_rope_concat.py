"""NormRopeConcat: an item is one token of the query, key or value output, with all of its heads."""

from dataclasses import dataclass
from typing import Annotated, Self

from atb_py.extend.tiling import (
    HeadNorm,
    Platform,
    RangeTiling,
    Scratch,
    TensorSpec,
    alignment,
    head_tile,
    rotation_variant,
)

_TILE_TOKENS = 8  # whose tables stay in L1 from head to head


@dataclass(frozen=True, kw_only=True)
class NormRopeConcatTiling(RangeTiling):
    # Query, key and value, then the encoder's three: [batch, length, heads, width].
    streams: Annotated[tuple[TensorSpec | None, ...], 6]
    # These four run query, key, encoder query, encoder key.
    weights: Annotated[tuple[TensorSpec | None, ...], 4]
    biases: Annotated[tuple[TensorSpec | None, ...], 4]
    means: Annotated[tuple[TensorSpec | None, ...], 4]
    rstds: Annotated[tuple[TensorSpec | None, ...], 4]
    sin: TensorSpec | None  # [rotated positions, rotary width]
    cos: TensorSpec | None
    outputs: Annotated[tuple[TensorSpec, ...], 3]  # [batch, heads, total length, width]
    norm: HeadNorm
    encoder_norm: HeadNorm
    rotary_chunk: int  # values in each half of a rotated pair of chunks: 1 interleaves
    encoder_first: bool
    tile_tokens: int = 0
    statistics_buffer: Scratch.Float = 0  # a mean and an rstd for each token of a tile
    token_buffer: Scratch.Float = 0
    weight_buffer: Scratch.Float = 0
    bias_buffer: Scratch.Float = 0
    sin_buffer: Scratch.Float = 0
    cos_buffer: Scratch.Float = 0

    def tile(self, platform: Platform) -> Self:
        tokens = sum(out.shape[0] * out.shape[2] for out in self.outputs)
        size = max(out.shape[1] * out.shape[3] for out in self.outputs)
        buffers = dict.fromkeys(["token_buffer", "weight_buffer", "bias_buffer"], size)
        buffers |= dict.fromkeys(["sin_buffer", "cos_buffer"], _TILE_TOKENS * self.cos.shape[1] if self.cos else 0)
        return self.split(
            platform, tokens, size, tile_tokens=_TILE_TOKENS, statistics_buffer=2 * _TILE_TOKENS, **buffers
        )

    def tile_accelerator(self, platform: Platform) -> Self:
        """A block is one token, which it walks in tiles of whole heads."""
        return self.with_variant(
            max(stream.shape[0] * stream.shape[1] for stream in self.streams if stream),
            **head_tile(platform, *self.streams),
            ALIGN=alignment(platform, *self.streams, self.sin, self.cos),
            **rotation_variant(platform, self.rotary_chunk),
            **_norm_variant("", self.norm),
            **_norm_variant("ENCODER_", self.encoder_norm),
        )


def _norm_variant(prefix: str, norm: HeadNorm) -> dict[str, object]:
    return {f"{prefix}NORM": norm.kind.name, f"{prefix}ACROSS": norm.across_heads}
