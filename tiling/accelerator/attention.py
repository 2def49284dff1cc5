"""Attention: a block takes a tile of one sequence's queries, and of the heads that share a KV head.

Prefill and decode share one variant. With too few blocks to fill the device, as in decode, each is split by keys,
and finish blocks merge the parts.
"""

from dataclasses import replace

from atb_py.tiling.accelerator.tiles import alignment, decided, tile
from atb_py.tiling.attention.attention import AttentionTiling
from atb_py.tiling.base.platform import Platform, ceil_div, power_of_two
from atb_py.tiling.base.spec import DType
from atb_py.tiling.base.struct import Tiling

_MIN_SIDE = 16  # of an operand of a tensor core or a cube
_MIN_SPLIT_KEYS = 128
_MAX_SPLITS = 32


@tile.register
def _attention(tiling: AttentionTiling, platform: Platform) -> Tiling:
    batch, tokens, heads, width = tiling.q.shape
    _, keys, kv_heads, value_width = tiling.v.shape
    columns, value_columns = (max(power_of_two(size), _MIN_SIDE) for size in (width, value_width))
    narrow = tiling.q.dtype == tiling.k.dtype == tiling.v.dtype != DType.FLOAT32
    rows, step = _rows_and_keys(platform, max(columns, value_columns), 2 if narrow else 4)
    if tiling.block_table:
        step = min(step, max(power_of_two(keys), _MIN_SIDE))  # a step stays within one page
        keys *= tiling.block_table.shape[1]

    tile_heads = min(power_of_two(heads // kv_heads), rows)
    tile_tokens = rows // tile_heads
    runs = _query_tiles(tiling, tile_tokens) * kv_heads * ceil_div(heads // kv_heads, tile_heads)
    wanted = 3 * platform.cores if platform.kind == "cuda" else platform.cube_cores
    splits = max(min(wanted // max(runs, 1), keys // _MIN_SPLIT_KEYS, _MAX_SPLITS), 1)
    # For each split and each head of each query: its weighted values, their peak score and their total weight.
    workspace = 4 * splits * batch * tokens * heads * (value_columns + 2)
    if splits > 1:
        tiling = replace(tiling, finish_blocks=batch * tokens * heads, workspace=workspace)
    return decided(
        replace(tiling, splits=splits),
        runs * splits,
        TOKENS=tile_tokens,
        HEADS=tile_heads,
        KEYS=step,
        COLUMNS=columns,
        VALUE_COLUMNS=value_columns,
        SPLITS=_MAX_SPLITS,
        ALIGN=alignment(platform, tiling.q, tiling.k, tiling.v),
        NARROW=narrow,
        MASK_KIND=tiling.mask_kind.name,
        num_stages=2,
    )


def _rows_and_keys(platform: Platform, columns: int, itemsize: int) -> tuple[int, int]:
    if platform.kind == "cuda":
        # Shared memory holds the queries, and two stages of keys and of values.
        side = power_of_two(platform.local_bytes // (6 * columns * itemsize) + 1) // 2
        side = max(min(side, 64 if itemsize == 2 else 32), _MIN_SIDE)
        return max(min(side, 8192 // columns), _MIN_SIDE), side  # the sums stay in registers
    side = power_of_two(platform.local_bytes // (48 * columns) + 1) // 2
    return _MIN_SIDE, max(min(side, 64), _MIN_SIDE)


def _query_tiles(tiling: AttentionTiling, tile_tokens: int) -> int:
    batch, tokens = tiling.q.shape[:2]
    if not tiling.kv_lens:
        return batch * ceil_div(tokens, tile_tokens)
    if not tiling.q_lens and not tiling.query_start_loc:
        return tokens
    # The lengths are on the device. Each sequence may end in a partial tile, as may the tokens that none owns.
    return min(tokens // tile_tokens + tiling.kv_lens.shape[0] + 1, tokens)
