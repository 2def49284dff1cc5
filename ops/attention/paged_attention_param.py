"""PagedAttention: ATB's Param for attention over a paged KV cache."""

from dataclasses import dataclass
from typing import Any, ClassVar

from pydantic import Field

from atb_py.errors import expect
from atb_py.ops.attention.attending import scoring_of
from atb_py.ops.attention.layouts import SWAP_HEADS, head_counts, latent_values, scales_by_sequence
from atb_py.ops.attention.paged_attention import PagedAttention
from atb_py.ops.attention.sequence_attention import Modes
from atb_py.ops.base import checks as check
from atb_py.ops.base.enums import AclDataType, AttentionQuantType, AttentionScaleType, InputLayout, float_dtype_of
from atb_py.ops.base.op import Composed, Emitter, Value
from atb_py.ops.base.param import Binding, Choice, Param, present, unsupported
from atb_py.ops.elementwise.elementwise import with_scalar
from atb_py.ops.movement.reshape import Expand
from atb_py.ops.movement.views import reshaped
from atb_py.tiling.attention.attention import Rounding
from atb_py.tiling.attention.scoring import MaskRows
from atb_py.tiling.elementwise.elementwise import Opcode

_ROUNDINGS = {
    AttentionQuantType.TYPE_QUANT_QKV_OFFLINE: Rounding.TIMES_SCALE,
    AttentionQuantType.TYPE_QUANT_QKV_ONLINE: Rounding.BY_PEAK,
}


class PagedAttentionParam(Param):
    """q [T, H, D], key_cache, {value_cache}, block_tables [B, any], context_lens [B], {mask}, {batch_run_status},
    {k_descale, {k_offset}, v_descale, {v_offset}}, {q_lens}, {razor_offset}, {p_scale}, {logn} -> [T, H, Dv].

    As in ATB, there is no implicit 1/sqrt(D) and no implicit causality. The caches are [blocks, block size, G, D], or
    [blocks, G, block size, D] with TYPE_BNSD. With `mla_v_head_size`, the values are the start of the keys. Masks are
    added to the scores: NORM [B, 1, S], [1, S] or [S, S], ALIBI [B, H, 1, S] or [H, 1, S], SPEC [T, S].

    >>> attend = atb.Operation(atb.PagedAttentionParam(head_num=4, qk_scale=0.25, kv_head_num=2))
    >>> cache = ones(3, 16, 2, 8)
    >>> attend.forward([ones(1, 4, 8), cache, cache, tensor([[2, 0]]), tensor([20])])[0].shape
    torch.Size([1, 4, 8])
    """

    class MaskType(Choice):
        UNDEFINED = 0
        MASK_TYPE_NORM = 1
        MASK_TYPE_ALIBI = 2
        MASK_TYPE_SPEC = 3
        MASK_TYPE_MASK_FREE = 4
        MASK_TYPE_NORM_COMPRESS = 5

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
    mla_v_head_size: int = 0
    q_scale: float = 0.0

    def _bind(self) -> Binding:
        for name in ("compress_type", "scale_type"):
            if (value := getattr(self, name)).name.endswith("_MAX"):
                raise unsupported(name, value)
        expect(self.mla_v_head_size >= 0, "mla_v_head_size", "at least 0", self.mla_v_head_size)
        several = self.calc_type == self.CalcType.CALC_TYPE_SPEC
        if self.mask_type == (_Mask.MASK_TYPE_ALIBI if several else _Mask.MASK_TYPE_SPEC):
            raise unsupported("mask_type", self.mask_type, self.calc_type.name)
        ordered = self.mask_type or self.causal or self.window or self.mla_v_head_size
        expect(ordered or not several, "mask_type", "NORM or SPEC with CALC_TYPE_SPEC, or causal=True", "UNDEFINED")

        rounding = _ROUNDINGS.get(self.quant_type, Rounding.NONE)
        attention = PagedAttention(
            scoring_of(self.qk_scale * (self.q_scale or 1), self.causal or self.mask_type in _CAUSAL, self.window),
            rounding=rounding,
            dtype=float_dtype_of("out_data_type", self.out_data_type) if rounding else None,
            tables_by_head=bool(self.compress_type),
        )
        heads, heads_first = head_counts(self.head_num, self.kv_head_num), self.input_layout == InputLayout.TYPE_BNSD
        op = AtbPagedAttention(attention, *heads, self.mask_type, heads_first, self.mla_v_head_size, self.q_scale or 1)
        return Binding(op, self._inputs())

    def _inputs(self) -> tuple[str, ...]:
        offsets = self.has_quant_offset and self.quant_type == AttentionQuantType.TYPE_DEQUANT_FUSION
        if self.quant_type in _ROUNDINGS:
            self._only_default("has_quant_offset", within=self.quant_type.name)
        return (
            *present(q=True, key_cache=True, value_cache=not self.mla_v_head_size, block_tables=True),
            *present(context_lens=True, mask=self.mask_type, batch_run_status=self.batch_run_status_enable),
            *present(k_descale=self.quant_type, k_offset=offsets, v_descale=self.quant_type, v_offset=offsets),
            *present(q_lens=self.calc_type, razor_offset=self.compress_type.name.endswith("ROPE")),
            *present(p_scale=self.quant_type == AttentionQuantType.TYPE_QUANT_QKV_OFFLINE, logn=self.scale_type),
        )


_Mask = PagedAttentionParam.MaskType
_CAUSAL = (_Mask.MASK_TYPE_MASK_FREE, _Mask.MASK_TYPE_NORM_COMPRESS)  # their masks are fixed tiles


@dataclass(frozen=True)
class AtbPagedAttention(Composed):
    """ATB's head counts, layouts and mask shapes, around PagedAttention."""

    inputs = (
        *("q", "key_cache", "value_cache", "block_tables", "context_lens", "mask", "batch_run_status"),
        *("q_lens", "razor_offset", "p_scale", "logn", "k_descale", "k_offset", "v_descale", "v_offset"),
    )
    optional = ("value_cache", *inputs[5:])

    attention: PagedAttention
    heads: int
    kv_heads: int
    mask_type: _Mask
    heads_first: bool
    latent_width: int  # without a value cache, the values are this many columns of the keys
    q_scale: float  # which is part of the attention's scale

    @property
    def name(self) -> str:
        return "PagedAttention"

    def compose(self, emit: Emitter, *inputs: Any) -> list[Value]:
        q, keys, values, block_tables, context_lens, mask, running, q_lens, razor_offset, p_scale, logn = inputs[:11]
        k_descale, k_offset, v_descale, v_offset = inputs[11:]
        check.shape("q", q.spec, "tokens", self.heads, "width")
        keys = self._cache(emit, "key_cache", keys)
        values = self._cache(emit, "value_cache", values) if values else latent_values(emit, keys, self.latent_width)
        mask, rows = self._mask(emit, mask, q.shape[0]) if mask else (None, MaskRows.BY_QUERY)
        if razor_offset and self.q_scale != 1:  # q is scaled before the offset is added
            [razor_offset] = emit(with_scalar(Opcode.DIV, self.q_scale), razor_offset)
        logn = scales_by_sequence(emit, logn, q)
        modes = Modes(mask=mask, batch_run_status=running, razor_offset=razor_offset, logn=logn, p_scale=p_scale)
        if self.attention.rounding:
            modes = modes._replace(qk_descale=k_descale, pv_descale=v_descale)
        else:
            modes = modes._replace(k_descale=k_descale, k_offset=k_offset, v_descale=v_descale, v_offset=v_offset)
        attention = self.attention.rescored(mask_rows=rows)
        return emit(attention, q, keys, values, block_tables, context_lens, q_lens, None, *modes)

    def _cache(self, emit: Emitter, name: str, cache: Value) -> Any:
        """As [blocks, block size, KV heads, width]. A compressed one has one head, which shows as each."""
        heads = 1 if self.attention.tables_by_head else self.kv_heads
        if self.heads_first:
            check.shape(name, cache.spec, "blocks", heads, "block size", "width")
            [cache] = emit(SWAP_HEADS, cache)
        check.shape(name, cache.spec, "blocks", "block size", heads, "width")
        if heads != self.kv_heads:
            [cache] = emit(Expand((*cache.shape[:2], self.kv_heads, cache.shape[3])), cache)
        return cache

    def _mask(self, emit: Emitter, mask: Value, tokens: int) -> tuple[Any, MaskRows]:
        """As [sequences, heads, queries, keys]."""
        check.floats(mask=mask.spec)
        if self.mask_type in _CAUSAL:
            return None, MaskRows.BY_QUERY
        if self.mask_type == _Mask.MASK_TYPE_SPEC:
            check.shape("mask", mask.spec, "tokens", "keys")
            return reshaped(emit, mask, 1, 1, *mask.shape), MaskRows.BY_TOKEN
        if self.mask_type == _Mask.MASK_TYPE_ALIBI:
            check.shape("mask", mask.spec, *(["sequences"] if mask.spec.rank == 4 else []), self.heads, 1, "keys")
            return reshaped(emit, mask, *(1, *mask.shape)[-4:]), MaskRows.BY_QUERY
        if mask.spec.rank == 2 and mask.shape[0] != 1:
            return reshaped(emit, mask, 1, 1, *mask.shape), MaskRows.BY_POSITION
        check.shape("mask", mask.spec, *([] if mask.spec.rank == 2 else ["sequences"]), 1, "keys")
        sequences, keys = mask.shape[0], mask.shape[-1]
        [rows] = emit(Expand((sequences, 1, tokens, keys)), reshaped(emit, mask, sequences, 1, 1, keys))
        return rows, MaskRows.BY_QUERY
