"""Attention over a paged KV cache, with prefill and decode mixed freely."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from atb_py.errors import expect
from atb_py.kernels.lowering import Lowering
from atb_py.ops.attention.attending import called_scoring, operators
from atb_py.ops.attention.sequence_attention import Keys, Modes, SequenceAttention
from atb_py.ops.base import checks as check
from atb_py.ops.base.call import Call, unit_call
from atb_py.tiling.attention.attention import SCALE_BYTES
from atb_py.tiling.base.spec import DType, TensorSpec


@dataclass(frozen=True, kw_only=True)
class PagedAttention(SequenceAttention):
    """Each sequence has one query, unless query_lens or query_start_loc says otherwise.

    For latent attention, value_cache is key_cache or a slice of it. Its rotary part may be a cache of its own.
    """

    inputs = (
        "q",
        "key_cache",
        "value_cache",
        "block_table",
        "seq_lens",
        "query_lens",
        "query_start_loc",
        *Modes._fields,
    )
    optional = inputs[5:]

    tables_by_head: bool = False  # block_table and seq_lens have a row for each KV head of each sequence

    def infer(self, *specs: Any) -> list[TensorSpec]:
        q, key_cache, value_cache, block_table, seq_lens, query_lens, starts, *modes = specs
        check.indices(block_table=block_table, seq_lens=seq_lens, query_lens=query_lens, query_start_loc=starts)
        self.check_queries(q)
        if self.may_scale and key_cache.dtype == DType.INT8:
            check.shape("key_cache", key_cache, "blocks", "block size", "KV heads", q.shape[-1] + SCALE_BYTES)
        check.shape("key_cache", self.whole_heads(key_cache), "blocks", "block size", "KV heads", q.shape[-1])
        check.shape("value_cache", self.whole_heads(value_cache), *key_cache.shape[:3], "width")
        expect(not (query_lens and starts), "query_lens", "None, as query_start_loc is given", query_lens)
        rows_each = key_cache.shape[2] if self.tables_by_head else 1
        known = self.padded_queries or not (query_lens or starts)
        check.shape("seq_lens", seq_lens, q.shape[0] * rows_each if known else "sequences")
        expect(seq_lens.shape[0] % rows_each == 0, "seq_lens", f"{rows_each} for each sequence", seq_lens)
        sequences = seq_lens.shape[0] // rows_each
        check.shape("block_table", block_table, *seq_lens.shape, "blocks of a sequence")
        check.shape("query_lens", query_lens, sequences)
        check.shape("query_start_loc", starts, sequences + 1)
        return self.results(q, key_cache, value_cache, Modes(*modes), sequences)

    def reference(self, *tensors: Any) -> list[Tensor]:
        q, key_cache, value_cache, block_table, seq_lens, query_lens, starts, *modes = tensors
        query_lens = query_lens if starts is None else starts.long().diff()
        counts = [1] * len(q) if query_lens is None else query_lens.tolist()
        size, lengths = key_cache.shape[1], seq_lens.tolist()
        rows_each = key_cache.shape[2] if self.tables_by_head else 1
        group, window = q.shape[-2] // rows_each, self.scoring.window

        def keys_of(s: int) -> Iterator[Keys]:
            for head, row in enumerate(range(s * rows_each, (s + 1) * rows_each)):
                first = min(max(lengths[row] - counts[s] + 1 - window, 0), lengths[row]) if window else 0
                positions = torch.arange(first, lengths[row], device=q.device)
                place = (block_table[row].long()[positions // size], positions % size)
                yield Keys(place, first, lengths[row], slice(head * group, (head + 1) * group))

        return self.attend_each(q, key_cache, value_cache, Modes(*modes), counts, keys_of)

    def lower(self, emit: Lowering, *views: Any) -> None:
        q, key_cache, value_cache, block_table, seq_lens, query_lens, starts, *rest = views
        sequences = seq_lens.shape[0] // (key_cache.shape[2] if self.tables_by_head else 1)
        layout = {"block_table": block_table, "kv_lens": seq_lens, "q_lens": query_lens, "query_start_loc": starts}
        self.launch_modes(
            emit, q, key_cache, value_cache, rest, sequences, tables_by_head=self.tables_by_head, **layout
        )


def _called(**scoring: Any) -> PagedAttention:
    return PagedAttention(called_scoring("PagedAttention", **scoring), may_scale=True)


@unit_call(*operators("paged_attention"))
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
    window_after: int | None = None,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
    out: Tensor | None = None,
) -> Call[Tensor]:
    """Attention of q [T, H, D] over a paged cache, which already holds the new tokens; seq_lens counts them too.

    Each sequence has one query, unless query_start_loc [B + 1] says where each one's queries begin.
    int8 caches hold heads with their scales, in D + 4 columns, as `reshape_and_cache` writes them.
    Entries of block_table that lie wholly before every query's window are not read, and may hold anything.

    >>> q, cache = ones(1, 4, 8), ones(3, 16, 2, 8)  # one sequence of 20 tokens, in blocks 2 and 0
    >>> atb.paged_attention(q, cache, cache, tensor([[2, 0]]), tensor([20])).shape
    torch.Size([1, 4, 8])
    """
    tensors = (q, key_cache, value_cache, block_table, seq_lens, None, query_start_loc, sinks)
    return Call(
        _called,
        *tensors,
        out=out,
        scale=scale,
        causal=causal,
        window=window,
        window_after=window_after,
        soft_cap=soft_cap,
    )
