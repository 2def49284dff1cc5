"""SelfAttention: ATB's Param for attention over a ragged batch, a contiguous cache or a cached prefix."""

from dataclasses import replace
from typing import ClassVar

from pydantic import Field

from atb_py.errors import expect
from atb_py.ops.attention.attending import scoring_of
from atb_py.ops.attention.layouts import head_counts
from atb_py.ops.attention.self_attention_modes import ContiguousMode, PrefixMode, RaggedMode, Settings
from atb_py.ops.base.enums import AclDataType, AttentionQuantType, AttentionScaleType, InputLayout, float_dtype_of
from atb_py.ops.base.param import Binding, Choice, Param, present, unsupported
from atb_py.tiling.attention.attention import Rounding


class SelfAttentionParam(Param):
    """q [T, H, D] or [T, H*D] and, by `calc_type`, the inputs below -> shaped like q, with v's head size.

    PA_ENCODER: k, {v}, {mask}, seq_len [B] or [2, B], {slopes}, {int8's scales}, {logn [S]}. With `mla_v_head_size`,
    v is the start of k.
    UNDEFINED, ENCODER, DECODER: {k, v}, cache_k and cache_v [layers, B, S, G*D], {mask}, token_offset [B],
    seq_len [B], layer_id [1], {batch_run_status [B]}, {logn [B]}. They write k and v so that each sequence ends at
    its token_offset, and attend. A q of [B, S, H, D] gives [B, S, H*D].
    PREFIX_ENCODER: paged k and v, block_tables, {mask}, q_len [B], kv_len [B], {slopes}.

    As in ATB, there is no implicit 1/sqrt(D) and no implicit causality. In bf16, a mask other than ALiBi's holds
    flags, of which 1 hides; all other masks are added.

    >>> param = atb.SelfAttentionParam(head_num=4, kv_head_num=2, qk_scale=0.25, calc_type="pa_encoder", causal=True)
    >>> atb.Operation(param).forward([ones(5, 4, 16), ones(5, 2, 16), ones(5, 2, 16), tensor([3, 2])])[0].shape
    torch.Size([5, 4, 16])
    """

    class CalcType(Choice):
        UNDEFINED = 0
        ENCODER = 1
        DECODER = 2
        PA_ENCODER = 3
        PREFIX_ENCODER = 4

    class KernelType(Choice):
        KERNELTYPE_DEFAULT = 0
        KERNELTYPE_HIGH_PRECISION = 1
        KERNELTYPE_EXP_M8V2 = 2

    class ClampType(Choice):
        CLAMP_TYPE_UNDEFINED = 0
        CLAMP_TYPE_MIN_MAX = 1

    class MaskType(Choice):
        MASK_TYPE_UNDEFINED = 0
        MASK_TYPE_NORM = 1
        MASK_TYPE_ALIBI = 2
        MASK_TYPE_NORM_COMPRESS = 3
        MASK_TYPE_ALIBI_COMPRESS = 4
        MASK_TYPE_ALIBI_COMPRESS_SQRT = 5
        MASK_TYPE_ALIBI_COMPRESS_LEFT_ALIGN = 6
        MASK_TYPE_SLIDING_WINDOW_NORM = 7
        MASK_TYPE_SLIDING_WINDOW_COMPRESS = 8
        MASK_TYPE_CAUSAL_MASK = 9

    class KvCacheCfg(Choice):
        K_CACHE_V_CACHE = 0
        K_BYPASS_V_BYPASS = 1

    class CacheType(Choice):
        CACHE_TYPE_NORM = 0
        CACHE_TYPE_SWA = 1

    QuantType: ClassVar = AttentionQuantType
    ScaleType: ClassVar = AttentionScaleType

    quant_type: AttentionQuantType = AttentionQuantType.TYPE_QUANT_UNQUANT
    out_data_type: AclDataType = AclDataType.ACL_DT_UNDEFINED
    head_num: int = 0
    kv_head_num: int = 0
    q_scale: float = 1.0
    qk_scale: float = 1.0
    batch_run_status_enable: bool = False
    is_triu_mask: int = 0
    calc_type: CalcType = CalcType.UNDEFINED
    kernel_type: KernelType = KernelType.KERNELTYPE_DEFAULT
    clamp_type: ClampType = ClampType.CLAMP_TYPE_UNDEFINED
    clamp_min: float = 0.0
    clamp_max: float = 0.0
    mask_type: MaskType = MaskType.MASK_TYPE_UNDEFINED
    kvcache_cfg: KvCacheCfg = KvCacheCfg.K_CACHE_V_CACHE
    scale_type: AttentionScaleType = AttentionScaleType.SCALE_TYPE_TOR
    input_layout: InputLayout = InputLayout.TYPE_BSND
    mla_v_head_size: int = 0
    cache_type: CacheType = CacheType.CACHE_TYPE_NORM
    window_size: int = 0
    causal: bool = Field(default=False, kw_only=True)
    window: int | None = Field(default=None, kw_only=True)

    def _bind(self) -> Binding:
        if self.quant_type == AttentionQuantType.TYPE_DEQUANT_FUSION:
            raise unsupported("quant_type", self.quant_type)
        if self.scale_type == AttentionScaleType.SCALE_TYPE_MAX:
            raise unsupported("scale_type", self.scale_type)
        if self.calc_type == self.CalcType.PA_ENCODER:
            return self._ragged()
        self._only_default("mla_v_head_size", "quant_type", within=self.calc_type.name)
        if self.calc_type != self.CalcType.DECODER:
            self._only_default("scale_type", "cache_type", within=self.calc_type.name)
        return self._prefix() if self.calc_type == self.CalcType.PREFIX_ENCODER else self._contiguous()

    def _ragged(self) -> Binding:
        self._only_default("kvcache_cfg", "batch_run_status_enable", within=self.calc_type.name)
        expect(self.mla_v_head_size >= 0, "mla_v_head_size", "at least 0", self.mla_v_head_size)
        settings, int8 = self._settings(self.qk_scale), self.quant_type
        offline = self.quant_type == AttentionQuantType.TYPE_QUANT_QKV_OFFLINE
        rounding = Rounding.OVER_SCALE if offline else Rounding.BY_PEAK if int8 else Rounding.NONE
        dtype = float_dtype_of("out_data_type", self.out_data_type) if int8 else None
        inputs = present(q=True, k=True, v=not self.mla_v_head_size, mask=settings.takes_mask, seq_len=True)
        inputs += present(
            slopes=settings.has_slopes, qk_descale=int8, qk_offset=int8, vpv_descale=int8, vpv_offset=int8
        )
        inputs += present(p_scale=offline, logn=self.scale_type)
        return Binding(RaggedMode(settings, self.mla_v_head_size, rounding, dtype), inputs)

    def _prefix(self) -> Binding:
        self._only_default("kvcache_cfg", "batch_run_status_enable", "input_layout", within=self.calc_type.name)
        settings = self._settings(self.qk_scale)
        if settings.mask not in ("NORM_COMPRESS", "ALIBI_COMPRESS", "ALIBI_COMPRESS_SQRT", "CAUSAL_MASK"):
            raise unsupported("mask_type", self.mask_type, self.calc_type.name)
        inputs = present(mask=settings.takes_mask, q_len=True, kv_len=True, slopes=settings.has_slopes)
        return Binding(PrefixMode(settings), ("q", "k", "v", "block_tables", *inputs))

    def _contiguous(self) -> Binding:
        settings = self._settings(self.q_scale * self.qk_scale)
        if settings.has_slopes:
            raise unsupported("mask_type", self.mask_type, self.calc_type.name)
        appends = self.kvcache_cfg == self.KvCacheCfg.K_CACHE_V_CACHE
        if appends:
            self._only_default("input_layout", within=self.kvcache_cfg.name)
        by_window = self.calc_type == self.CalcType.DECODER and settings.mask == "SLIDING_WINDOW_NORM"
        if not by_window:
            self._only_default("cache_type", within=self.mask_type.name)
        ring = bool(self.cache_type)
        inputs = present(q=True, k=appends, v=appends, cache_k=True, cache_v=True)
        inputs += present(mask=settings.takes_mask and not ring, token_offset=True, seq_len=True, layer_id=True)
        inputs += present(batch_run_status=self.batch_run_status_enable, logn=self.scale_type)
        mode = ContiguousMode(settings, ring, by_window)
        return Binding(mode, inputs, omissible="mask" if by_window and not ring else None)

    def _settings(self, scale: float) -> Settings:
        mask = self.mask_type.name.removeprefix("MASK_TYPE_")
        expect(self.is_triu_mask in (0, 1), "is_triu_mask", "0 or 1", self.is_triu_mask)
        expect(self.mask_type or not self.is_triu_mask, "is_triu_mask", "0, as there is no mask", 1)
        if mask.startswith("SLIDING"):
            expect(self.window_size > 0, "window_size", "at least 1 with a sliding mask", self.window_size)
            self._only_default("window", within=self.mask_type.name)
        else:
            self._only_default("window_size", within=self.mask_type.name)
        ordered = self.clamp_min <= self.clamp_max or not self.clamp_type
        expect(ordered, "clamp_max", f"at least clamp_min, which is {self.clamp_min}", self.clamp_max)
        causal = self.causal or "COMPRESS" in mask or mask == "CAUSAL_MASK"
        scoring = scoring_of(scale, causal, self.window_size or self.window)
        if self.clamp_type:
            scoring = replace(scoring, clamps=True, clamp_min=self.clamp_min, clamp_max=self.clamp_max)
        return Settings(
            *head_counts(self.head_num, self.kv_head_num),
            scoring=scoring,
            mask=mask,
            triangular=bool(self.is_triu_mask),
            heads_first=self.input_layout == InputLayout.TYPE_BNSD,
        )
