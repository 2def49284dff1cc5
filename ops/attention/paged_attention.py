"""Attention over a paged KV cache, with prefill and decode mixed freely."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from atb_py.errors import expect
from atb_py.kernels.lowering import Lowering
from atb_py.ops.attention.attending import Attending, check_ragged_mask, mask_of, ragged_mask
from atb_py.ops.base import checks as check
from atb_py.ops.base.call import Call, unit_call
from atb_py.ops.base.op import wide
from atb_py.ops.linear.int8_linear import unpacked
from atb_py.tiling.base.spec import FLOATS, DType, TensorSpec
from atb_py.tiling.base.view import View


@dataclass(frozen=True)
class PagedAttention(Attending):
    """Each sequence has one query, unless query_lens or query_start_loc says otherwise."""

    inputs: ClassVar[tuple[str, ...]] = (
        "q",
        "key_cache",
        "value_cache",
        "block_table",
        "seq_lens",
        "query_lens",
        "query_start_loc",
        "mask",
        "slopes",
    )
    optional = inputs[5:]
    cache_dtypes: ClassVar[tuple[DType, ...]] = FLOATS

    mask_by_token: bool = False  # the mask has a row for each token of the batch, and not of the sequence

    def infer(self, *specs: Any) -> list[TensorSpec]:
        q, key_cache, value_cache, block_table, seq_lens, query_lens, starts, mask, slopes, *_ = specs
        check.floats(q=q)
        check.dtypes(self.cache_dtypes, key_cache=key_cache, value_cache=value_cache)
        check.indices(block_table=block_table, seq_lens=seq_lens, query_lens=query_lens, query_start_loc=starts)
        check.shape("q", q, "tokens", "heads", "width")
        tokens, heads, width = q.shape
        check.shape("key_cache", key_cache, "blocks", "block size", "KV heads", width)
        check.shape("value_cache", value_cache, *key_cache.shape[:3], "width")
        self.check_heads(heads, key_cache.shape[2], mask, slopes)
        expect(not (query_lens and starts), "query_lens", "None, as query_start_loc is given", query_lens)
        check.shape("seq_lens", seq_lens, "sequences" if query_lens or starts else tokens)
        [sequences] = seq_lens.shape
        check.shape("block_table", block_table, sequences, "blocks of a sequence")
        check.shape("query_lens", query_lens, sequences)
        check.shape("query_start_loc", starts, sequences + 1)
        check_ragged_mask(mask, sequences, heads)
        expect(not self.mask_by_token or mask.shape[2] >= tokens, "mask", f"a row for each of {tokens} tokens", mask)
        return [TensorSpec((tokens, heads, value_cache.shape[3]), q.dtype)]

    def reference(self, *tensors: Any) -> list[Tensor]:
        q, key_cache, value_cache, block_table, seq_lens, query_lens, starts, mask, slopes, *vectors = tensors
        query_lens = query_lens if starts is None else starts.long().diff()
        counts = [1] * len(q) if query_lens is None else query_lens.tolist()
        out = wide(q).new_zeros(*q.shape[:2], value_cache.shape[3])
        size, token = key_cache.shape[1], 0
        for s, (queries, keys) in enumerate(zip(counts, seq_lens.tolist(), strict=True)):
            if queries and keys:
                first = max(keys - queries + 1 - self.window, 0) if self.window else 0
                positions = torch.arange(first, keys, device=q.device)
                place = (block_table[s].long()[positions // size], positions % size)
                own = (q[token : token + queries], *self._decoded(key_cache[place], value_cache[place], *vectors))
                q_s, k_s, v_s = (x.transpose(0, 1) for x in own)
                rows = slice(token, token + queries) if self.mask_by_token else slice(queries)
                result = self.attend(q_s, k_s, v_s, mask_of(mask, s, rows, slice(first, keys)), slopes)
                out[token : token + queries] = result.transpose(0, 1)
            token += queries
        return [out]

    def lower(self, emit: Lowering, *views: Any) -> None:
        q, key_cache, value_cache, block_table, seq_lens, query_lens, starts, mask, slopes, *vectors, out = views
        mask = ragged_mask(emit, mask, seq_lens.shape[0], q.shape[1])
        q, out = emit.rows(q, 1, *q.shape), emit.rows(out, 1, *out.shape)
        lengths = {"q_lens": query_lens, "query_start_loc": starts, "kv_lens": seq_lens}
        modes = {"slopes": slopes, "mask_by_token": self.mask_by_token, **self._decoding(emit, *vectors)}
        self.launch(emit, q, key_cache, value_cache, mask, out, block_table=block_table, **lengths, **modes)

    def _decoded(self, k: Tensor, v: Tensor, *vectors: Any) -> tuple[Tensor, Tensor]:
        """For the reference: what these rows of the caches stand for."""
        return k, v

    def _decoding(self, emit: Lowering, *vectors: Any) -> dict[str, View | None]:
        """For the kernel: the fields of the tiling that say the same."""
        return {}


@dataclass(frozen=True)
class Int8PagedAttention(PagedAttention):
    """The caches hold (value / descale - offset) in int8, by vectors of KV heads * width."""

    inputs = (*PagedAttention.inputs, "k_descale", "k_offset", "v_descale", "v_offset")
    optional = (*PagedAttention.optional, "k_offset", "v_offset")
    cache_dtypes = (DType.INT8,)

    @property
    def name(self) -> str:
        return "PagedAttention"

    def infer(self, *specs: Any) -> list[TensorSpec]:
        outputs = super().infer(*specs)
        for side, cache, (descale, offset) in (("k", specs[1], specs[-4:-2]), ("v", specs[2], specs[-2:])):
            check.dtypes([DType.FLOAT32, DType.INT64, DType.UINT64], **{f"{side}_descale": descale})
            check.dtypes([DType.INT32], **{f"{side}_offset": offset})
            check.shape(f"{side}_descale", descale, cache.shape[2] * cache.shape[3])
            check.shape(f"{side}_offset", offset, *descale.shape)
        return outputs

    def _decoded(self, k: Tensor, v: Tensor, *vectors: Any) -> tuple[Tensor, Tensor]:
        return _dequantized(k, *vectors[:2]), _dequantized(v, *vectors[2:])

    def _decoding(self, emit: Lowering, *vectors: Any) -> dict[str, View | None]:
        # K's offset adds the same to all of a query's scores, which the softmax takes away again.
        k_descale, _, v_descale, v_offset = vectors
        k_descale, v_descale = (emit.rows(_low_halves(descale)) for descale in (k_descale, v_descale))
        return {"k_descale": k_descale, "v_descale": v_descale, "v_offset": emit.rows(v_offset)}


def _dequantized(rows: Tensor, descale: Tensor, offset: Tensor | None) -> Tensor:
    shifted = rows.flatten(1).int() + (0 if offset is None else offset)
    return (shifted * unpacked(descale)).view(rows.shape)


def _low_halves(descale: View) -> View:
    """What `unpacked` gives, as a view."""
    if descale.dtype == DType.FLOAT32:
        return descale
    return View(TensorSpec(descale.shape, DType.FLOAT32, [2 * descale.strides[0]]), descale.buffer, 2 * descale.offset)


@unit_call()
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
) -> Call[Tensor]:
    """Attention of q [T, H, D] over a paged cache, which already holds the new tokens; seq_lens counts them too.

    Each sequence has one query, unless query_start_loc [B + 1] says where each one's queries begin.
    """
    tensors = (q, key_cache, value_cache, block_table, seq_lens, None, query_start_loc)
    return Call(PagedAttention, *tensors, out=out, scale=scale, causal=causal, window=window)
