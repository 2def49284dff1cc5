"""Attention, and the rope and cache write before it.

With `causal`, the last query stands at the last key. A `window` of W lets a query see W keys, up to its own.
The scale defaults to 1 / sqrt(D). K and V may have fewer heads than Q. A query that sees no key gives zeros.
"""

from typing import Any

from torch import Tensor

from atb_py.graphs.running.units import call
from atb_py.ops.attention.dense_attention import Attention
from atb_py.ops.attention.paged_attention import PagedAttention
from atb_py.ops.attention.ragged_attention import RaggedAttention
from atb_py.ops.attention.reshape_and_cache import ReshapeAndCache
from atb_py.ops.attention.rope import Rope


def rope(q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, *, interleave: bool = False, out: Any = None) -> Any:
    """Rotates q and k, [T, H*D], [T, H, D] or [B, S, H, D], by tables with a row for each token or position.

    Tables narrower than the head rotate its first values. Gives q and k, or q alone if k is None.
    """
    results = call((Rope, None if interleave else 2, k is not None), (q, k, cos, sin, None), out)
    return results[0] if k is None else tuple(results)


def reshape_and_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor
) -> tuple[Tensor, ...]:
    """Writes key and value [T, G, D] into caches [blocks, block size, G, D], and gives those. Slot -1 is skipped."""
    return tuple(call((ReshapeAndCache,), (key, value, key_cache, value_cache, slots)))


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: int | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Dense attention on [B, H, S, D]. A float mask is added; in a boolean one, False hides."""
    return call((Attention, scale, causal, window), (q, k, v, mask), out)[0]


def self_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seq_len: Tensor,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: int | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Attention within each sequence of a ragged batch [T, H, D]. seq_len is [B], or [2, B] for queries and keys."""
    return call((RaggedAttention, scale, causal, window), (q, k, v, seq_len, None, None), out)[0]


def paged_attention(
    q: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    *,
    query_start_loc: Tensor | None = None,
    scale: float | None = None,
    causal: bool = True,
    window: int | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Attention of q [T, H, D] over a paged cache, which already holds the new tokens; seq_lens counts them too.

    Each sequence has one query, unless query_start_loc [B + 1] says where each one's queries begin.
    """
    tensors = (q, key_cache, value_cache, block_table, seq_lens, None, query_start_loc, None, None)
    return call((PagedAttention, scale, causal, window), tensors, out)[0]
