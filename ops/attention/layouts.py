"""The shapes in which ATB's Params take heads and caches, as views in those that the ops take."""

import math
from typing import Any

from atb_py.errors import expect
from atb_py.ops.base import checks as check
from atb_py.ops.base.op import Emitter, Value
from atb_py.ops.movement.reshape import Expand
from atb_py.ops.movement.slice import Narrow
from atb_py.ops.movement.transdata import piece_width
from atb_py.ops.movement.transpose import Transpose
from atb_py.ops.movement.views import reshaped

SWAP_HEADS = Transpose((0, 2, 1, 3))


def head_counts(head_num: int, kv_head_num: int) -> tuple[int, int]:
    expect(head_num > 0, "head_num", "at least 1", head_num)
    expect(kv_head_num >= 0, "kv_head_num", "at least 0", kv_head_num)
    return head_num, kv_head_num or head_num


def by_heads(emit: Emitter, name: str, x: Value, *leading: str, heads: int) -> Any:
    """[*leading, heads, width], from that or from [*leading, heads * width]."""
    if x.spec.rank != len(leading) + 1:
        check.shape(name, x.spec, *leading, heads, "width")
        return x
    expect(x.shape[-1] % heads == 0, name, f"{heads} whole heads", x.spec)
    return reshaped(emit, x, *x.shape[:-1], heads, x.shape[-1] // heads)


def latent_values(emit: Emitter, keys: Value, width: int) -> Any:
    expect(width <= keys.shape[-1], "mla_v_head_size", f"at most k's {keys.shape[-1]}", width)
    return emit(Narrow(keys.spec.rank - 1, 0, width), keys)[0]


def scales_by_sequence(emit: Emitter, logn: Value | None, q: Value) -> Any:
    """[sequences, queries], from one scale for each sequence."""
    if not logn:
        return None
    check.shape("logn", logn.spec, "sequences")
    return emit(Expand((*logn.shape, q.shape[-3])), reshaped(emit, logn, *logn.shape, 1))[0]


def nz_cache(emit: Emitter, name: str, cache: Value) -> Any:
    """A cache in the NZ layout, as [blocks, block size, pieces, width of a piece]."""
    check.shape(name, cache.spec, "blocks", "pieces", "block size", piece_width(cache.dtype))
    return emit(SWAP_HEADS, cache)[0]


def in_pieces(emit: Emitter, name: str, rows: Value, cache: Value) -> Any:
    """Tokens' rows, cut as those of a cache from `nz_cache` are."""
    check.min_rank(name, rows.spec, 2)
    tokens, (pieces, width) = rows.shape[0], cache.shape[2:]
    expect(math.prod(rows.shape[1:]) == pieces * width, name, f"the cache's {pieces * width} values a token", rows.spec)
    return reshaped(emit, rows, tokens, pieces, width)
