"""PagedAttention: prefill and decode, mixed freely, over a paged KV cache."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from pydantic import Field

from atb_py.ops import _checks as check
from atb_py.ops._attending import Attending, check_ragged_mask, mask_of, ragged_mask
from atb_py.ops._enums import (
    AclDataType,
    AttentionQuantType,
    AttentionScaleType,
    InputLayout,
)
from atb_py.ops._op import Composed, Emitter, Lowering, Value, wide
from atb_py.ops._param import Binding, Choice, Param, present, unsupported
from atb_py.ops.quantize import Quantizing
from atb_py.ops.reshape import Reshape
from atb_py.tiling._errors import expect
from atb_py.tiling._spec import TensorSpec


class PagedAttentionParam(Param):
    """q [T, H, D], caches [blocks, block size, G, D], block_tables, context_lens, {mask}, {q_lens} -> [T, H, D].

    As in ATB, there is no implicit 1/sqrt(D) and no implicit causality.
    """

    class MaskType(Choice):
        UNDEFINED = 0
        MASK_TYPE_NORM = 1
        MASK_TYPE_ALIBI = 2
        MASK_TYPE_SPEC = 3

    class CompressType(Choice):
        COMPRESS_TYPE_UNDEFINED = 0
        COMPRESS_TYPE_KVHEAD = 1
        COMPRESS_TYPE_KVHEAD_ROPE = 2
        COMPRESS_TYPE_MAX = 3

    class CalcType(Choice):
        CALC_TYPE_UNDEFINED = 0
        CALC_TYPE_SPEC = 1

    QuantType: ClassVar = AttentionQuantType
    ScaleType: ClassVar = AttentionScaleType

    head_num: int = 0
    qk_scale: float = 1.0
    kv_head_num: int = 0
    mask_type: MaskType = MaskType.UNDEFINED
    batch_run_status_enable: bool = False
    quant_type: AttentionQuantType = AttentionQuantType.TYPE_QUANT_UNQUANT
    out_data_type: AclDataType = AclDataType.ACL_DT_UNDEFINED
    has_quant_offset: bool = False
    compress_type: CompressType = CompressType.COMPRESS_TYPE_UNDEFINED
    calc_type: CalcType = CalcType.CALC_TYPE_UNDEFINED
    scale_type: AttentionScaleType = AttentionScaleType.SCALE_TYPE_TOR
    input_layout: InputLayout = InputLayout.TYPE_BSND
    causal: bool = Field(default=False, kw_only=True)
    window: int | None = Field(default=None, kw_only=True)

    def _bind(self) -> Binding:
        self._only_default("batch_run_status_enable", "quant_type", "out_data_type", "has_quant_offset")
        self._only_default("compress_type", "scale_type", "input_layout")
        expect(self.head_num > 0, "head_num", "at least 1", self.head_num)
        several = self.calc_type == self.CalcType.CALC_TYPE_SPEC
        if self.mask_type and (several or self.mask_type != self.MaskType.MASK_TYPE_NORM):
            raise unsupported("mask_type", self.mask_type)
        attention = PagedAttention(self.qk_scale, self.causal, self.window)
        op = AtbPagedAttention(attention, self.head_num, self.kv_head_num or self.head_num)
        return Binding(op, op.inputs[:5] + present(mask=self.mask_type, q_lens=several))


@dataclass(frozen=True)
class AtbPagedAttention(Composed):
    """ATB's head counts and mask shapes, around PagedAttention."""

    inputs = ("q", "key_cache", "value_cache", "block_tables", "context_lens", "mask", "q_lens")
    optional = inputs[5:]

    attention: "PagedAttention"
    heads: int
    kv_heads: int

    @property
    def name(self) -> str:
        return "PagedAttention"

    def compose(self, emit: Emitter, *inputs: Any) -> list[Value]:
        q, key_cache, *_, mask, q_lens = inputs
        check.shape("q", q.spec, "tokens", self.heads, "width")
        check.shape("key_cache", key_cache.spec, "blocks", "block size", self.kv_heads, "width")
        if mask:
            check.shape("mask", mask.spec, "sequences", 1, "keys")
            [mask] = emit(Reshape((mask.shape[0], 1, 1, mask.shape[2])), mask)
        return emit(self.attention, *inputs[:5], q_lens, None, mask)


@dataclass(frozen=True)
class PagedAttention(Attending, Quantizing):
    """Each sequence has one query, unless query_lens or query_start_loc says otherwise."""

    inputs = (
        "q",
        "key_cache",
        "value_cache",
        "block_table",
        "seq_lens",
        "query_lens",
        "query_start_loc",
        "mask",
    )
    optional = inputs[5:]

    def infer(self, *specs: Any) -> list[TensorSpec]:
        q, key_cache, value_cache, block_table, seq_lens, query_lens, starts, mask = specs
        check.floats(q=q, key_cache=key_cache, value_cache=value_cache)
        check.indices(block_table=block_table, seq_lens=seq_lens, query_lens=query_lens, query_start_loc=starts)
        check.shape("q", q, "tokens", "heads", "width")
        tokens, heads, width = q.shape
        check.shape("key_cache", key_cache, "blocks", "block size", "KV heads", width)
        check.shape("value_cache", value_cache, *key_cache.shape[:3], "width")
        self.check_heads(heads, key_cache.shape[2], mask)
        expect(not (query_lens and starts), "query_lens", "None, as query_start_loc is given", query_lens)
        check.shape("seq_lens", seq_lens, "sequences" if query_lens or starts else tokens)
        [sequences] = seq_lens.shape
        check.shape("block_table", block_table, sequences, "blocks of a sequence")
        check.shape("query_lens", query_lens, sequences)
        check.shape("query_start_loc", starts, sequences + 1)
        check_ragged_mask(mask, sequences, heads)
        return [self.first_output((tokens, heads, value_cache.shape[3]), q.dtype)]

    def reference(self, *tensors: Any) -> list[torch.Tensor]:
        q, key_cache, value_cache, block_table, seq_lens, query_lens, starts, mask = tensors
        query_lens = query_lens if starts is None else starts.long().diff()
        counts = [1] * len(q) if query_lens is None else query_lens.tolist()
        out = wide(q).new_zeros(*q.shape[:2], value_cache.shape[3])
        size, token = key_cache.shape[1], 0
        for s, (queries, keys) in enumerate(zip(counts, seq_lens.tolist(), strict=True)):
            if queries and keys:
                first = max(keys - queries + 1 - self.window, 0) if self.window else 0
                positions = torch.arange(first, keys, device=q.device)
                place = (block_table[s].long()[positions // size], positions % size)
                own = (q[token : token + queries], key_cache[place], value_cache[place])
                q_s, k_s, v_s = (x.transpose(0, 1) for x in own)
                result = self.attend(q_s, k_s, v_s, mask_of(mask, s, queries, slice(first, keys)))
                out[token : token + queries] = result.transpose(0, 1)
            token += queries
        return [out]

    def lower(self, emit: Lowering, *views: Any) -> None:
        q, key_cache, value_cache, block_table, seq_lens, query_lens, starts, mask, out = views
        mask = ragged_mask(emit, mask, seq_lens.shape[0], q.shape[1])
        q, out = emit.rows(q, 1, *q.shape), emit.rows(out, 1, *out.shape)
        lengths = {"q_lens": query_lens, "query_start_loc": starts, "kv_lens": seq_lens}
        self.launch(emit, q, key_cache, value_cache, mask, out, block_table=block_table, **lengths)
