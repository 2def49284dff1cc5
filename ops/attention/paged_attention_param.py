"""PagedAttention: ATB's Param for attention over a paged KV cache."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

from pydantic import Field

from atb_py.errors import expect
from atb_py.ops.attention.paged_attention import Int8PagedAttention, PagedAttention
from atb_py.ops.base import checks as check
from atb_py.ops.base.enums import AclDataType, AttentionQuantType, AttentionScaleType, InputLayout
from atb_py.ops.base.op import Composed, Emitter, Value
from atb_py.ops.base.param import Binding, Choice, Param, present, unsupported
from atb_py.ops.movement.reshape import Expand, Reshape
from atb_py.ops.movement.transpose import Transpose


class PagedAttentionParam(Param):
    """q [T, H, D], key_cache, value_cache, block_tables [B, any], context_lens [B], {mask}, {scales}, {q_lens}.

    Gives [T, H, Dv]. As in ATB, there is no implicit 1/sqrt(D) and no implicit causality. The caches are
    [blocks, block size, G, D], or [blocks, G, block size, D] with TYPE_BNSD. Masks are added to the scores:
    NORM [B, 1, S], ALIBI [B, H, 1, S] or [H, 1, S], SPEC [T, S]. CALC_TYPE_SPEC takes q_lens [B].
    TYPE_DEQUANT_FUSION reads int8 caches as (cache + offset) * descale, and takes k_descale, {k_offset},
    v_descale, {v_offset}, each [G * D].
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
        self._only_default("batch_run_status_enable", "out_data_type", "compress_type", "scale_type")
        expect(self.head_num > 0, "head_num", "at least 1", self.head_num)
        expect(self.kv_head_num >= 0, "kv_head_num", "at least 0", self.kv_head_num)
        int8 = self.quant_type == AttentionQuantType.TYPE_DEQUANT_FUSION
        if not int8:
            self._only_default("quant_type")
            self._only_default("has_quant_offset", within=self.quant_type.name)
        several = self.calc_type == self.CalcType.CALC_TYPE_SPEC
        if self.mask_type == (self.MaskType.MASK_TYPE_ALIBI if several else self.MaskType.MASK_TYPE_SPEC):
            raise unsupported("mask_type", self.mask_type, self.calc_type.name)
        ordered = self.mask_type or self.causal or self.window
        expect(ordered or not several, "mask_type", "NORM or SPEC with CALC_TYPE_SPEC, or causal=True", "UNDEFINED")

        attention = (Int8PagedAttention if int8 else PagedAttention)(self.qk_scale, self.causal, self.window)
        heads_first = self.input_layout == InputLayout.TYPE_BNSD
        op = AtbPagedAttention(attention, self.head_num, self.kv_head_num or self.head_num, self.mask_type, heads_first)
        offsets = self.has_quant_offset
        scales = present(k_descale=int8, k_offset=offsets, v_descale=int8, v_offset=offsets)
        return Binding(op, op.inputs[:5] + present(mask=self.mask_type) + scales + present(q_lens=several))


@dataclass(frozen=True)
class AtbPagedAttention(Composed):
    """ATB's head counts, layouts and mask shapes, around PagedAttention."""

    inputs = (
        *("q", "key_cache", "value_cache", "block_tables", "context_lens"),
        *("mask", "q_lens", "k_descale", "k_offset", "v_descale", "v_offset"),
    )
    optional = inputs[5:]

    attention: PagedAttention
    heads: int
    kv_heads: int
    mask_type: PagedAttentionParam.MaskType
    heads_first: bool

    @property
    def name(self) -> str:
        return "PagedAttention"

    def compose(self, emit: Emitter, *inputs: Any) -> list[Value]:
        q, key_cache, value_cache, block_tables, context_lens, mask, q_lens, *scales = inputs
        check.shape("q", q.spec, "tokens", self.heads, "width")
        caches = self._cache(emit, "key_cache", key_cache), self._cache(emit, "value_cache", value_cache)
        attention = replace(self.attention, mask_by_token=self.mask_type == self.mask_type.MASK_TYPE_SPEC)
        mask = mask and self._mask(emit, mask, q.shape[0])
        scales = scales if isinstance(attention, Int8PagedAttention) else []
        return emit(attention, q, *caches, block_tables, context_lens, q_lens, None, mask, None, *scales)

    def _cache(self, emit: Emitter, name: str, cache: Value) -> Any:
        if not self.heads_first:
            check.shape(name, cache.spec, "blocks", "block size", self.kv_heads, "width")
            return cache
        check.shape(name, cache.spec, "blocks", self.kv_heads, "block size", "width")
        return emit(Transpose((0, 2, 1, 3)), cache)[0]

    def _mask(self, emit: Emitter, mask: Value, tokens: int) -> Any:
        """As [sequences, heads, queries, keys]."""
        check.floats(mask=mask.spec)
        if self.mask_type == self.mask_type.MASK_TYPE_SPEC:
            check.shape("mask", mask.spec, "tokens", "keys")
            return emit(Reshape((1, 1, *mask.shape)), mask)[0]
        if self.mask_type == self.mask_type.MASK_TYPE_ALIBI:
            check.shape("mask", mask.spec, *(["sequences"] if mask.spec.rank == 4 else []), self.heads, 1, "keys")
            return emit(Reshape((1, *mask.shape)[-4:]), mask)[0]
        check.shape("mask", mask.spec, "sequences", 1, "keys")
        sequences, _, keys = mask.shape
        return emit(Expand((sequences, 1, tokens, keys)), *emit(Reshape((sequences, 1, 1, keys)), mask))[0]
