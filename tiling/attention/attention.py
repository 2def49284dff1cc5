"""Attention: a block takes a run of query tokens and one KV head, with all the query heads that share it.

Keys are visited in chunks fixed by absolute position. Each chunk is reduced on its own, and chunks are
merged in order, so the bits of a result do not depend on how this tiling divides the work.
"""

from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Self

from atb_py.tiling.base.panels import PANEL
from atb_py.tiling.base.platform import Platform, ceil_div, even_pieces, round_up
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.struct import OptionalIndices, Scratch, Tiling

_CHUNK = 128
_MAX_ROWS = 96  # tokens times query heads in one block: enough to repay the transposing of a chunk's keys
_MIN_SPLIT_CHUNKS = 2


class MaskKind(IntEnum):
    ADDED = 0
    ZERO_HIDES = 1
    ONE_HIDES = 2


@dataclass(frozen=True, kw_only=True)
class AttentionTiling(Tiling):
    """One kernel, three layouts.

    dense:  q [batch, queries, heads, width], k and v [batch, keys, KV heads, width], no lengths
    ragged: q [1, tokens, heads, width], k and v [1, tokens, KV heads, width], q_lens and kv_lens
    paged:  q as ragged, k and v [blocks, block size, KV heads, width], block_table and kv_lens, and
            q_lens or query_start_loc unless each sequence has one query
    """

    q: TensorSpec
    k: TensorSpec
    v: TensorSpec
    mask: TensorSpec | None  # [sequences, heads, queries, keys]
    q_lens: OptionalIndices = None
    query_start_loc: OptionalIndices = None
    kv_lens: OptionalIndices = None
    block_table: OptionalIndices = None
    out: TensorSpec  # [batch, queries, heads, value width]
    scale: float
    causal: bool
    window: int  # 0 for none
    mask_kind: MaskKind
    mask_by_token: bool = False  # the mask's rows go by the batch's tokens, and not by a sequence's queries
    slopes: TensorSpec | None = None  # fp32 [heads], for ALiBi: a score loses |slope| * its key's distance
    sqrt_distance: bool = False
    k_descale: TensorSpec | None = None  # fp32 [KV heads * width], for int8 caches: (cache + offset) * descale
    v_descale: TensorSpec | None = None
    v_offset: TensorSpec | None = None  # int32; K's would cancel in the softmax
    chunk: int = 0
    block_tokens: int = 0
    splits: int = 0  # blocks that share one run of tokens by chunk; above 1, finish blocks merge their work
    max_chunks: int = 0
    query_buffer: Scratch.Float = 0
    score_buffer: Scratch.Float = 0
    merged_state: Scratch.Float = 0  # of the chunks so far
    chunk_state: Scratch.Float = 0
    key_panel: Scratch.Float = 0
    value_buffer: Scratch.Float = 0
    widened_keys: Scratch.Float = 0  # of an int8 cache
    mask_buffer: Scratch.Float = 0

    def tile(self, platform: Platform) -> Self:
        batch, tokens, heads, width = self.q.shape
        _, keys, kv_heads, value_width = self.v.shape
        group = heads // kv_heads
        keys *= self.block_table.shape[1] if self.block_table else 1
        chunks = ceil_div(keys, _CHUNK)

        wanted = 4 * platform.cores if platform.cores > 1 else 1
        limit = min(_MAX_ROWS // group, batch * tokens * kv_heads // wanted)
        block_tokens = even_pieces(tokens, limit)
        runs = batch * kv_heads * ceil_div(tokens, block_tokens)
        splits = max(min(wanted // max(runs, 1), chunks // _MIN_SPLIT_CHUNKS), 1) if block_tokens == 1 else 1

        rows, padded = block_tokens * group, round_up(value_width, PANEL)
        state = rows * (padded + 16)  # a row's weighted values, then its maximum and its total
        return replace(
            self,
            blocks=runs * splits,
            finish_blocks=runs if splits > 1 else 0,
            chunk=_CHUNK,
            block_tokens=block_tokens,
            splits=splits,
            max_chunks=chunks,
            query_buffer=rows * round_up(width, 2),
            score_buffer=rows * _CHUNK,
            merged_state=state,
            chunk_state=state,
            key_panel=round_up(width, 2) * PANEL,
            value_buffer=_CHUNK * padded,
            widened_keys=PANEL * width if self.k_descale else 0,
            mask_buffer=_CHUNK,
            workspace=4 * runs * chunks * state if splits > 1 else 0,
        )
