"""SelfAttention: ATB's Param for attention without a paged cache."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

from pydantic import Field

from atb_py.ops import _checks as check
from atb_py.ops._enums import (
    AclDataType,
    AttentionQuantType,
    AttentionScaleType,
    InputLayout,
)
from atb_py.ops._op import Composed, Emitter, Value
from atb_py.ops._param import Binding, Choice, Param, present, unsupported
from atb_py.ops.packed_attention import PackedAttention
from atb_py.ops.reshape import Reshape
from atb_py.tiling._errors import expect
from atb_py.tiling._spec import DType
from atb_py.tiling.attention import MaskKind


class SelfAttentionParam(Param):
    """PA_ENCODER: q [T, H, D] or [T, H*D], k, v, {mask}, seq_len [B] or [2, B] -> shaped like q.

    As in ATB, there is no implicit 1/sqrt(D) and no implicit causality.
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
        if self.calc_type != self.CalcType.PA_ENCODER:
            raise unsupported("calc_type", self.calc_type)
        self._only_default("quant_type", "out_data_type", "batch_run_status_enable", "clamp_type", "kvcache_cfg")
        self._only_default("scale_type", "input_layout", "mla_v_head_size", "cache_type")
        expect(self.head_num > 0, "head_num", "at least 1", self.head_num)
        expect(self.kv_head_num >= 0, "kv_head_num", "at least 0", self.kv_head_num)
        mask = self.mask_type.name.removeprefix("MASK_TYPE_")
        if "ALIBI" in mask:
            raise unsupported("mask_type", self.mask_type)
        sliding = mask.startswith("SLIDING")
        expect(
            sliding == (self.window_size > 0),
            "window_size",
            "a size with a sliding mask only",
            self.window_size,
        )
        causal = self.causal or mask == "NORM_COMPRESS"
        attention = PackedAttention(self.qk_scale, causal, self.window_size or self.window)
        op = SelfAttention(attention, self.head_num, self.kv_head_num or self.head_num, reads_mask=mask == "NORM")
        return Binding(op, present(q=True, k=True, v=True, mask=mask != "UNDEFINED", seq_len=True))


@dataclass(frozen=True)
class SelfAttention(Composed):
    """ATB's shapes and mask values, around PackedAttention."""

    inputs = ("q", "k", "v", "mask", "seq_len")
    optional = ("mask",)

    attention: PackedAttention
    heads: int
    kv_heads: int
    reads_mask: bool  # the other masks only spell out what the mask type says

    def compose(self, emit: Emitter, q: Value, k: Value, v: Value, mask: Value | None, seq_len: Value) -> list[Value]:
        counts = {"q": self.heads, "k": self.kv_heads, "v": self.kv_heads}
        operands = [_by_heads(emit, name, x, n) for (name, n), x in zip(counts.items(), (q, k, v), strict=True)]
        attention = self.attention
        if mask and self.reads_mask:
            expect(2 <= mask.spec.rank <= 4, "mask", "shape [S, S], [B, S, S] or [B, H, S, S]", mask.spec)
            # In ATB an fp16 mask is added, and a bf16 mask holds flags.
            kind = MaskKind.ONE_HIDES if mask.dtype == DType.BFLOAT16 else MaskKind.ADDED
            attention = replace(attention, mask_kind=kind)
            [mask] = emit(Reshape((*mask.shape[:-2], 1, 1)[:2] + mask.shape[-2:]), mask)
        [out] = emit(attention, *operands, seq_len, mask if self.reads_mask else None)
        return emit(Reshape((q.shape[0], self.heads * out.shape[2])), out) if q.spec.rank == 2 else [out]


def _by_heads(emit: Emitter, name: str, x: Value, heads: int) -> Any:
    if x.spec.rank != 2:
        check.shape(name, x.spec, "tokens", heads, "width")
        return x
    expect(x.shape[1] % heads == 0, name, f"{heads} whole heads", x.spec)
    [x] = emit(Reshape((x.shape[0], heads, x.shape[1] // heads)), x)
    return x
