"""Attention: a block takes a run of query tokens and one KV head, with all the query heads that share it.

Keys are visited in chunks fixed by absolute position. Each chunk is reduced on its own, and chunks are
merged in order, so the bits of a result do not depend on how this tiling divides the work.
"""

from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Self

from atb_py.tiling.accelerator import alignment
from atb_py.tiling.base.platform import Platform, ceil_div, even_pieces, power_of_two, round_up
from atb_py.tiling.base.spec import DType, TensorSpec
from atb_py.tiling.base.struct import OptionalIndices, Scratch, Tiling
from atb_py.tiling.formats import PANEL, Format
from atb_py.tiling.processors import Multiplier

_CHUNK = 128
_MAX_ROWS = 96  # tokens times query heads in one block: enough to repay the transposing of a chunk's keys
_MIN_SPLIT_CHUNKS = 2

# On accelerators.
_MIN_SIDE = 16  # of an operand of a tensor core or a cube
_MIN_SPLIT_KEYS = 128
_MAX_SPLITS = 32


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
    fast: bool = False  # queries and weights may be rounded to bf16
    key_multiplier: Multiplier = Multiplier()  # noqa: RUF009 (it is frozen)
    value_multiplier: Multiplier = Multiplier()  # noqa: RUF009
    query_bytes: int = 0
    chunk: int = 0
    block_tokens: int = 0
    splits: int = 0  # blocks that share one run of tokens by chunk; above 1, finish blocks merge their work
    max_chunks: int = 0
    query_buffer: Scratch.Byte = 0
    score_buffer: Scratch.Float = 0
    merged_state: Scratch.Float = 0  # of the chunks so far
    chunk_state: Scratch.Float = 0
    key_panel: Scratch.Float = 0
    value_buffer: Scratch.Float = 0
    weight_buffer: Scratch.Byte = 0  # this and the addresses of the values, for weights in bf16
    value_rows: Scratch.Int64 = 0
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
        key_multiplier = self._multiplier(platform, self.q.dtype, self.k)
        query_bytes = key_multiplier.row_bytes(width)
        return replace(
            self,
            blocks=runs * splits,
            finish_blocks=runs if splits > 1 else 0,
            chunk=_CHUNK,
            block_tokens=block_tokens,
            splits=splits,
            max_chunks=chunks,
            key_multiplier=key_multiplier,
            value_multiplier=self._multiplier(platform, DType.FLOAT32, self.v),
            query_bytes=query_bytes,
            query_buffer=rows * query_bytes,
            weight_buffer=2 * rows * _CHUNK * self.fast,
            value_rows=_CHUNK * self.fast,
            score_buffer=rows * _CHUNK,
            merged_state=state,
            chunk_state=state,
            key_panel=round_up(width, 2) * PANEL,
            value_buffer=_CHUNK * padded,
            widened_keys=PANEL * width if self.k_descale else 0,
            mask_buffer=_CHUNK,
            workspace=4 * runs * chunks * state if splits > 1 else 0,
        )

    def _multiplier(self, platform: Platform, x: DType, cache: TensorSpec) -> Multiplier:
        format = Format.BFLOAT16 if cache.dtype == DType.BFLOAT16 else Format.FLOAT32
        return platform.processor.multiplier(x, format, fast=self.fast)

    def tile_accelerator(self, platform: Platform) -> Self:
        """A block takes a tile of one sequence's queries, and of the heads that share a KV head.

        Prefill and decode share one variant. With too few blocks to fill the device, as in decode, each is split by
        keys, and finish blocks merge the parts.
        """
        batch, tokens, heads, width = self.q.shape
        _, keys, kv_heads, value_width = self.v.shape
        columns, value_columns = (max(power_of_two(size), _MIN_SIDE) for size in (width, value_width))
        narrow = self.q.dtype == self.k.dtype == self.v.dtype != DType.FLOAT32
        rows, step = _rows_and_keys(platform, max(columns, value_columns), 2 if narrow else 4)
        if self.block_table:
            step = min(step, max(power_of_two(keys), _MIN_SIDE))  # a step stays within one page
            keys *= self.block_table.shape[1]

        tile_heads = min(power_of_two(heads // kv_heads), rows)
        tile_tokens = rows // tile_heads
        runs = self._query_tiles(tile_tokens) * kv_heads * ceil_div(heads // kv_heads, tile_heads)
        wanted = 3 * platform.cores if platform.kind == "cuda" else platform.cube_cores
        splits = max(min(wanted // max(runs, 1), keys // _MIN_SPLIT_KEYS, _MAX_SPLITS), 1)
        # For each split and each head of each query: its weighted values, their peak score and their total weight.
        workspace = 4 * splits * batch * tokens * heads * (value_columns + 2)
        merges = batch * tokens * heads if splits > 1 else 0
        return replace(self, splits=splits, finish_blocks=merges, workspace=workspace if merges else 0).with_variant(
            runs * splits,
            TOKENS=tile_tokens,
            HEADS=tile_heads,
            KEYS=step,
            COLUMNS=columns,
            VALUE_COLUMNS=value_columns,
            SPLITS=_MAX_SPLITS,
            ALIGN=alignment(platform, self.q, self.k, self.v),
            NARROW=narrow,
            MASK_KIND=self.mask_kind.name,
            num_stages=2,
        )

    def _query_tiles(self, tile_tokens: int) -> int:
        batch, tokens = self.q.shape[:2]
        if not self.kv_lens:
            return batch * ceil_div(tokens, tile_tokens)
        if not self.q_lens and not self.query_start_loc:
            return tokens
        # The lengths are on the device. Each sequence may end in a partial tile, as may the tokens that none owns.
        return min(tokens // tile_tokens + self.kv_lens.shape[0] + 1, tokens)


def _rows_and_keys(platform: Platform, columns: int, itemsize: int) -> tuple[int, int]:
    if platform.kind == "cuda":
        # Shared memory holds the queries, and two stages of keys and of values.
        side = power_of_two(platform.local_bytes // (6 * columns * itemsize) + 1) // 2
        side = max(min(side, 64 if itemsize == 2 else 32), _MIN_SIDE)
        return max(min(side, 8192 // columns), _MIN_SIDE), side  # the sums stay in registers
    side = power_of_two(platform.local_bytes // (48 * columns) + 1) // 2
    return _MIN_SIDE, max(min(side, 64), _MIN_SIDE)
