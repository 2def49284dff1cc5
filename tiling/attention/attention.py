"""Attention: a block takes a run of query tokens and one KV head, with the query heads that share it.

Keys are visited in chunks fixed by absolute position. Each chunk is reduced on its own, and chunks are
merged in order, so the bits of a result do not depend on how this tiling divides the work.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Self

from atb_py.tiling.accelerator import alignment, without_spills
from atb_py.tiling.attention.device_tiles import (
    DeviceTile,
    HeadParts,
    ascend_tile,
    cuda_float32_tile,
    cuda_tile,
    head_parts,
    side,
)
from atb_py.tiling.attention.scoring import MaskRows, Scoring
from atb_py.tiling.base.platform import Platform, ceil_div, even_pieces, power_of_two, round_up
from atb_py.tiling.base.spec import FLOATS, DType, TensorSpec
from atb_py.tiling.base.struct import OptionalIndices, Scratch, Tiling, changed
from atb_py.tiling.formats import GROUP, PANEL, Format
from atb_py.tiling.processors import DOT_GROUP_BYTES, Dot, Multiplier

CHUNK = 128
SCALE_BYTES = 4  # after each head of an int8 cache that has scales of its own
_MAX_ROWS = 96  # tokens times query heads in one block: enough to repay the transposing of a chunk's keys
_MAX_STREAMED_ROWS = 24
_MIN_SPLIT_SHARE = 256  # keys
_WIDE = 256  # values in a head, above which it is a latent
_WIDE_CHUNK = 512  # as each chunk leaves a whole head of sums to merge, for each row
_PIECE = 128  # of a product's reduction, so that its panel stays in L1

# On accelerators.
_MIN_SPLIT_KEYS = 128
_MAX_SPLITS = 32


class Rounding(IntEnum):
    """How the weights of int8 attention become integers. They start as exp(score - the largest score)."""

    NONE = 0
    BY_PEAK = 1  # times 127, which the result is divided by
    TIMES_SCALE = 2  # times p_scale, which pv_descale already undoes
    OVER_SCALE = 3  # over p_scale, which the result is multiplied by


@dataclass(frozen=True, kw_only=True)
class AttentionTiling(Tiling):
    """One kernel, three layouts.

    dense:  q [batch, queries, heads, width], k and v [batch, keys, KV heads, width], no lengths
    ragged: q [1, tokens, heads, width], k and v [1, tokens, KV heads, width], q_lens and kv_lens
    paged:  q as ragged, k and v [blocks, block size, KV heads, width], block_table and kv_lens, and
            q_lens or query_start_loc unless each sequence has one query

    Latent attention is the paged layout with one KV head, whose v lies in k. In the NZ layout, a cache's last axis is
    two: [pieces, 16 or 32 values].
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
    scoring: Scoring
    sinks: TensorSpec | None = None  # [heads]: one more score for each query, which has no value and is not in the lse
    padded_queries: bool = False  # each sequence has an entry of q's first axis
    padded_keys: bool = False  # and of k's and v's
    tables_by_head: bool = False  # block_table and kv_lens have a row for each KV head of each sequence
    running: OptionalIndices = None  # [sequences]: with 0, one has no keys
    masked: OptionalIndices = None  # [sequences]: with 0, one has neither the mask nor causality
    values_in_keys: bool = False  # v is the first columns of k
    q_rope: TensorSpec | None = None  # more columns of q and of k
    k_rope: TensorSpec | None = None
    key_bias: TensorSpec | None = None  # fp32 [blocks, block size, 1], added before the scale
    query_scales: TensorSpec | None = None  # fp32 [sequences, queries], times the scale
    slopes: TensorSpec | None = None  # fp32 [heads], for ALiBi: a score loses |slope| * its key's distance
    k_descale: TensorSpec | None = None  # fp32 [KV heads * width], for int8 caches: (cache + offset) * descale
    v_descale: TensorSpec | None = None
    v_offset: TensorSpec | None = None  # int32; K's would cancel in the softmax
    scaled_heads: bool = False  # k and v are int8, and each head of each token ends with its own fp32 scale
    qk_descale: TensorSpec | None = None  # fp32 [heads] like the next two, for an int8 q
    pv_descale: TensorSpec | None = None
    p_scale: TensorSpec | None = None
    rounding: Rounding = Rounding.NONE
    prior: TensorSpec | None = None  # the out and the lse of the same queries over other keys, to merge with
    prior_lse: TensorSpec | None = None
    lse: TensorSpec | None = None  # [batch, queries, heads]: the log of the softmax's divisor
    fast: bool = False  # queries and weights may be rounded to bf16
    key_multiplier: Multiplier = Multiplier()  # noqa: RUF009 (it is frozen)
    value_multiplier: Multiplier = Multiplier()  # noqa: RUF009
    keys_in_place: bool = False  # the queries are transposed, and not the keys
    streamed_rows: int = 0  # up to so many, the products read the heads where they lie
    weight_terms: int = 1  # the bf16 numbers whose sum stands for a weight, unless it stays fp32
    query_bytes: int = 0
    rope_offset: int = 0  # bytes, within a query
    weight_bytes: int = 0  # of a row's terms
    score_stride: int = 0
    chunk: int = 0
    piece: int = 0
    block_tokens: int = 0
    block_heads: int = 0
    splits: int = 0  # blocks that share one run of tokens by chunk; above 1, finish blocks merge their work
    max_chunks: int = 0  # that one query sees
    query_buffer: Scratch.Byte = 0
    score_buffer: Scratch.Float = 0
    merged_state: Scratch.Float = 0  # of the chunks so far
    chunk_state: Scratch.Float = 0
    query_panels: Scratch.Float = 0  # with keys_in_place
    panel_buffer: Scratch.Float = 0  # of keys, and then of values
    weight_buffer: Scratch.Byte = 0  # for weights in bf16
    value_rows: Scratch.Int64 = 0  # their addresses
    widened_keys: Scratch.Float = 0  # of an int8 or NZ cache; of scaled heads, their transposed bytes
    key_scales: Scratch.Float = 0  # of a chunk's scaled heads
    value_scales: Scratch.Float = 0
    upcoming_heads: Scratch.Int64 = 0  # where each begins and ends
    streamed_heads: Scratch.Int64 = 0  # their addresses
    peaks: Scratch.Float = 0
    mask_buffer: Scratch.Float = 0

    def tile(self, platform: Platform) -> Self:
        return self._divided(platform)._with_products(platform)._with_scratch()

    def _with_products(self, platform: Platform) -> Self:
        narrow = self.q.dtype == (self.q_rope or self.q).dtype
        for_keys = self._multiplier(platform, self.q.dtype if narrow else DType.FLOAT32, self.k, self.k_rope)
        by_matrices = for_keys.dot == Dot.BFLOAT16_MATRIX and self.out.shape[3] > _WIDE
        # For a latent, two products on a matrix unit beat one in fp32, and a bf16 result does not show the difference.
        in_two = by_matrices and not self.fast and self.out.dtype == DType.BFLOAT16
        whole_groups = all(cache.shape[3] % GROUP == 0 for cache in (self.k, self.k_rope) if cache)
        for_values = self._multiplier(platform, DType.BFLOAT16 if in_two else DType.FLOAT32, self.v)
        in_floats = for_keys.dot == for_values.dot == Dot.FLOAT32 and not for_keys.plain
        return changed(
            self,
            key_multiplier=for_keys,
            value_multiplier=for_values,
            streamed_rows=_MAX_STREAMED_ROWS if in_floats and self._has_plain_heads() else 0,
            weight_terms=1 + in_two,
            keys_in_place=by_matrices and whole_groups and not self.scaled_heads,
            piece=self.chunk if by_matrices and (in_two or self.fast) else _PIECE,
        )

    def _has_plain_heads(self) -> bool:
        """Floats of one type, in whole panels."""
        whole = all(x.rank == 4 and x.shape[3] and x.shape[3] % PANEL == 0 for x in (self.k, self.v))
        return whole and self.k.dtype == self.v.dtype and self.k.dtype in FLOATS and not self.k_rope

    def _with_scratch(self) -> Self:
        rows = self.block_tokens * self.block_heads
        state = rows * (round_up(self.out.shape[3], PANEL) + 16)  # a row's weighted values, its maximum and its total
        widths = self.q.shape[3], self.q_rope.shape[3] if self.q_rope else 0
        query_bytes = self.key_multiplier.row_bytes(round_up(widths[0], GROUP) + widths[1])
        weight_bytes = self.value_multiplier.row_bytes(self.weight_terms * self.chunk)
        score_stride = self.chunk + 16  # an odd number of cache lines
        plain_keys = all(cache.rank == 4 and cache.dtype in FLOATS for cache in (self.k, self.k_rope) if cache)
        return changed(
            self,
            query_bytes=query_bytes,
            rope_offset=ceil_div(widths[0], GROUP) * DOT_GROUP_BYTES[self.key_multiplier.dot],
            weight_bytes=weight_bytes,
            score_stride=score_stride,
            query_buffer=rows * query_bytes,
            weight_buffer=0 if self.value_multiplier.dot == Dot.FLOAT32 else rows * weight_bytes,
            value_rows=self.piece,
            score_buffer=rows * score_stride,
            merged_state=state,
            chunk_state=state,
            query_panels=round_up(rows, PANEL) * sum(widths) // 2 if self.keys_in_place else 0,
            panel_buffer=self.piece * PANEL,
            widened_keys=0 if plain_keys else PANEL * max(widths),
            key_scales=self.chunk if self.scaled_heads else 0,
            value_scales=self.chunk if self.scaled_heads else 0,
            upcoming_heads=2 * 4 * self.chunk,  # of k, k_rope and v, and room to order one of them
            streamed_heads=2 * self.chunk + 3 * PANEL if self.streamed_rows else 0,
            peaks=rows,
            mask_buffer=self.chunk,
            workspace=4 * self.finish_blocks * self.max_chunks * state,
        )

    def _divided(self, platform: Platform) -> Self:
        batch, tokens, heads, _ = self.q.shape
        _, keys, kv_heads = self.v.shape[:3]
        chunk = _WIDE_CHUNK if self.out.shape[3] > _WIDE and self.scoring.mask_rows != MaskRows.FOLDED else CHUNK
        chunks = ceil_div(keys * (self.block_table.shape[1] if self.block_table else 1), chunk)
        if window := self.scoring.window:  # which may begin anywhere in a chunk
            chunks = min(chunks, ceil_div(window + self.scoring.window_after, chunk) + 1)
        block_heads = even_pieces(heads // kv_heads, _MAX_ROWS)
        streams = batch * kv_heads * ceil_div(heads // kv_heads, block_heads)

        # The parts of a split pass through memory, and with many heads they outweigh the keys.
        wanted = platform.cores * (4 if platform.cores > 1 and block_heads <= _MAX_ROWS // 2 else 1)
        block_tokens = even_pieces(tokens, min(_MAX_ROWS // block_heads, streams * tokens // wanted))
        runs = streams * ceil_div(tokens, block_tokens)
        splittable = block_tokens == 1 and not self.rounding
        splits = max(min(wanted // max(runs, 1), chunks // ceil_div(_MIN_SPLIT_SHARE, chunk)), 1) if splittable else 1
        return changed(
            self,
            blocks=runs * splits,
            finish_blocks=runs if splits > 1 else 0,
            chunk=chunk,
            block_tokens=block_tokens,
            block_heads=block_heads,
            splits=splits,
            max_chunks=chunks,
        )

    def _multiplier(self, platform: Platform, x: DType, *caches: TensorSpec | None) -> Multiplier:
        as_they_lie = all(cache.dtype == DType.BFLOAT16 and cache.rank == 4 for cache in caches if cache)
        narrow = as_they_lie or self.scaled_heads  # bf16 holds any byte exactly
        return platform.processor.multiplier(x, Format.BFLOAT16 if narrow else Format.FLOAT32, fast=self.fast)

    @property
    def is_narrow(self) -> bool:
        """Whether an accelerator multiplies in 16 bits."""
        dtypes = {spec.dtype for spec in (self.q, self.k, self.v, self.q_rope, self.k_rope) if spec}
        return len(dtypes) == 1 and DType.FLOAT32 not in dtypes

    @property
    def shares_tiles(self) -> bool:
        """Whether, on an accelerator, a tile of keys is the tile of values too."""
        return self.values_in_keys and self.head_parts.columns == side(self.v.shape[3])

    @property
    def head_parts(self) -> HeadParts:
        return head_parts(self.q.shape[3], self.q_rope.shape[3] if self.q_rope else 0)

    def tile_accelerator(self, platform: Platform) -> Self:
        """A block takes a tile of one sequence's queries, and of the heads that share a KV head.

        With too few blocks to fill the device, as in decode, each is split by keys, and finish blocks merge the parts.
        """
        batch, tokens, heads, _ = self.q.shape
        _, keys, kv_heads, value_width = self.v.shape
        (rows, step, warps, stages), page, value_columns = self._device_tile(platform), 0, side(value_width)
        if self.block_table:
            # Ascend reads a step's keys from one address, and CUDA may gather them from several pages.
            page = keys if platform.kind == "cuda" and 0 < keys < step and step % keys == 0 else 0
            step = step if page else min(step, side(keys))
            stages += (stages - 1) * bool(page)  # the loads of the pages take half of them
            keys *= self.block_table.shape[1]
        if self.scoring.window:
            keys = min(keys, self.scoring.window + self.scoring.window_after + rows)

        tile_heads = min(power_of_two(heads // kv_heads), rows)
        tile_tokens = rows // tile_heads
        runs = self._query_tiles(tile_tokens) * kv_heads * ceil_div(heads // kv_heads, tile_heads)
        wanted = 3 * platform.cores if platform.kind == "cuda" else platform.cube_cores
        splits = max(min(wanted // max(runs, 1), keys // _MIN_SPLIT_KEYS, _MAX_SPLITS), 1)
        # For each split and each head of each query: its weighted values, their peak score and their total weight.
        workspace = 4 * splits * batch * tokens * heads * (value_columns + 2)
        merges = batch * tokens * heads if splits > 1 else 0
        return changed(self, splits=splits, finish_blocks=merges, workspace=workspace if merges else 0).with_variant(
            runs * splits,
            TOKENS=tile_tokens,
            HEADS=tile_heads,
            KEYS=step,
            PAGE=page,
            COLUMNS=self.head_parts.columns,
            REST=self.head_parts.rest,
            VALUE_COLUMNS=value_columns,
            SPLITS=_MAX_SPLITS,
            ALIGN=alignment(platform, self.q, self.k, self.v, self.q_rope, self.k_rope, self.out),
            NARROW=self.is_narrow,
            SHARED=self.shares_tiles,
            MASK_KIND=self.scoring.mask_kind.name,
            CAPPED=bool(self.scoring.soft_cap),
            CLAMPED=self.scoring.clamps,
            SQRT_DISTANCE=self.scoring.sqrt_distance,
            num_warps=warps,
            num_stages=stages,
            **{} if self.is_narrow else without_spills(platform),
        )

    def _device_tile(self, platform: Platform) -> DeviceTile:
        (_, tokens, heads, _), (_, _, kv_heads, value_width) = self.q.shape, self.v.shape
        columns = max(self.head_parts.columns, side(value_width))
        if platform.kind != "cuda":
            return ascend_tile(platform, columns + self.head_parts.rest)
        if not self.is_narrow:
            return cuda_float32_tile(columns)
        key_bytes = 2 * (sum(self.head_parts) + (0 if self.shares_tiles else side(value_width)))
        decodes = tokens <= (self.kv_lens.shape[0] if self.kv_lens else 1)
        tile = cuda_tile(platform, columns, key_bytes, heads // kv_heads if decodes else None)
        # Each value of a mask has an address of its own.
        return tile._replace(keys=side(tile.keys // 2)) if self.mask else tile

    def _query_tiles(self, tile_tokens: int) -> int:
        batch, tokens = self.q.shape[:2]
        if not self.kv_lens:
            return batch * ceil_div(tokens, tile_tokens)
        if not self.q_lens and not self.query_start_loc:
            return tokens
        # The lengths are on the device. Each sequence may end in a partial tile, as may the tokens that none owns.
        return min(tokens // tile_tokens + self.kv_lens.shape[0] + 1, tokens)
