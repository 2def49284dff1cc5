"""GatedDeltaRule: an item is one head of one sequence or, where heads are too few for the cores, some of its columns.

The columns of a head's state never meet, so how they are divided changes no bit.
"""

from dataclasses import dataclass
from typing import Self

from atb_py.tiling.accelerator import alignment, capacity
from atb_py.tiling.base.platform import Platform, ceil_div, even_pieces, power_of_two, round_up
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.struct import Indices, RangeTiling, Scratch

_STRIP = 64  # columns: the most that any processor's kernel holds in registers
_CHUNK = 32  # tokens, which are prepared together and then run over each strip while it is in L1
_LEAST_SIDE = 16  # of a tile on an accelerator


@dataclass(frozen=True, kw_only=True)
class GatedDeltaRuleTiling(RangeTiling):
    q: TensorSpec  # [tokens, key heads, depth], like k
    k: TensorSpec
    v: TensorSpec  # [tokens, heads, width], like out
    a: TensorSpec  # [tokens, heads], like b
    b: TensorSpec
    a_log: TensorSpec  # [heads], like dt_bias
    dt_bias: TensorSpec
    state: TensorSpec  # [rows, heads, depth, width]
    query_start_loc: Indices
    seq_lens: Indices
    state_ids: Indices
    out: TensorSpec
    scale: float
    max_beta: float
    eps: float
    part: int = 0  # an item's columns
    chunk: int = 0
    queries: Scratch.Float = 0  # these five hold a chunk
    keys: Scratch.Float = 0
    values: Scratch.Float = 0
    decays: Scratch.Float = 0
    betas: Scratch.Float = 0
    strip: Scratch.Float = 0
    sorted_ids: Scratch.Int64 = 0  # for the check

    def tile(self, platform: Platform) -> Self:
        (tokens, heads, width), depth, count = self.v.shape, self.k.shape[2], max(self.seq_lens.shape[0], 1)
        part = even_pieces(width, width // ceil_div(platform.cores, max(heads, 1)), multiple=_STRIP // 2)
        scratch = {
            **dict.fromkeys(["queries", "keys"], _CHUNK * depth),
            **dict.fromkeys(["decays", "betas"], _CHUNK),
            "values": _CHUNK * round_up(part, _STRIP),
            "strip": depth * _STRIP,
            "sorted_ids": count,
        }
        items, item_work = heads * ceil_div(width, part) * count, ceil_div(tokens, count) * depth * part
        return self.split(platform, items, item_work, part=part, chunk=_CHUNK, **scratch)

    def tile_accelerator(self, platform: Platform) -> Self:
        """A block holds its columns through all tokens. One more sequence stands for the tokens that belong to none."""
        heads, width = self.v.shape[1:]
        depth = max(power_of_two(self.k.shape[2]), _LEAST_SIDE)
        columns = max(min(capacity(platform, arrays=6) // depth, power_of_two(width)), _LEAST_SIDE)
        blocks = (self.seq_lens.shape[0] + 1) * heads * ceil_div(width, columns)
        align = alignment(platform, self.q, self.k, self.v, self.state, self.out)
        # In one warp, the sums down the columns need no shared memory and no barrier.
        return self.with_variant(blocks, DEPTH=depth, COLUMNS=columns, ALIGN=align, num_warps=max(depth // 128, 1))
