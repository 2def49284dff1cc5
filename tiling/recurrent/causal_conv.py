"""CausalConv: an item is a strip of one sequence's channels, which it takes through all of its tokens."""

from dataclasses import dataclass
from typing import Self

from atb_py.tiling.accelerator import alignment, capacity
from atb_py.tiling.base.platform import Platform, ceil_div, even_pieces
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.struct import Indices, RangeTiling, Scratch

_LINE = 32  # 16-bit values in a cache line, which two cores should not share
_STRIP_VALUES = 4096  # of a strip's weights, and as many of its inputs: both stay in L1
_ELEMENT_WORK = 4
TILE_ROWS = 16  # tokens, on an accelerator


@dataclass(frozen=True, kw_only=True)
class CausalConvTiling(RangeTiling):
    x: TensorSpec  # [tokens, channels], like out
    weight: TensorSpec  # [taps, channels]
    bias: TensorSpec | None  # [channels]
    state: TensorSpec  # [rows, taps - 1, channels]
    query_start_loc: Indices
    seq_lens: Indices
    state_ids: Indices
    out: TensorSpec
    silu: bool
    strip: int = 0  # channels
    weights: Scratch.Float = 0  # the bias, and then each tap
    window: Scratch.Float = 0
    sorted_ids: Scratch.Int64 = 0  # for the check

    def tile(self, platform: Platform) -> Self:
        (tokens, channels), taps, count = self.x.shape, self.weight.shape[0], self.seq_lens.shape[0]
        share = platform.share(channels, tokens * _ELEMENT_WORK, multiple=_LINE)
        strip = even_pieces(share, _STRIP_VALUES // taps, multiple=_LINE)
        count = max(count, 1)
        scratch = {"weights": (1 + taps) * strip, "window": taps * strip, "sorted_ids": count}
        item_work = ceil_div(tokens, count) * strip * _ELEMENT_WORK
        return self.split(platform, ceil_div(channels, strip) * count, item_work, strip=strip, **scratch)

    def tile_accelerator(self, platform: Platform) -> Self:
        """A block walks its tokens in tiles. One more sequence stands for the tokens that belong to none."""
        columns = capacity(platform, arrays=24) // TILE_ROWS
        blocks = (self.seq_lens.shape[0] + 1) * ceil_div(self.x.shape[1], columns)
        align = alignment(platform, self.x, self.weight, self.state, self.out)
        taps = self.weight.shape[0]
        return self.with_variant(blocks, ROWS=TILE_ROWS, COLUMNS=columns, TAPS=taps, SILU=self.silu, ALIGN=align)
