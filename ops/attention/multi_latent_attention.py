"""MultiLatentAttention: DeepSeek's attention, whose heads all read one cached latent as their keys and values."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

from atb_py.errors import expect
from atb_py.ops.attention.attending import scoring_of
from atb_py.ops.attention.layouts import by_heads, head_counts, nz_cache
from atb_py.ops.attention.paged_attention import PagedAttention
from atb_py.ops.attention.ragged_attention import RaggedAttention
from atb_py.ops.attention.sequence_attention import Modes
from atb_py.ops.base import checks as check
from atb_py.ops.base.enums import LatentCacheMode
from atb_py.ops.base.op import Composed, Emitter, Value
from atb_py.ops.base.param import Binding, Choice, Param, present, unsupported
from atb_py.ops.elementwise.elementwise import cast
from atb_py.ops.movement.concat import Concat
from atb_py.ops.movement.views import reshaped
from atb_py.tiling.attention.attention import Rounding
from atb_py.tiling.attention.scoring import MaskKind, MaskRows, Scoring
from atb_py.tiling.base.spec import DType


class MultiLatentAttentionParam(Param):
    """q_nope [T, H, C], q_rope [T, H, R], ctkv [blocks, block size, 1, C], k_rope [blocks, block size, 1, R],
    block_tables, context_lens, {mask}, {q_lens}, {qk_descale, pv_descale}, {use_mask} -> [T, H, C], {lse [T, H, 1]}.

    out = softmax(qk_scale * (q_nope @ ctkv^T + q_rope @ k_rope^T) + mask) @ ctkv. The RING types give the lse too.
    CALC_TYPE_PREFILL has no cache: q_nope, q_rope, k_nope, k_rope, v, q_lens, kv_lens, {mask} -> like q_nope.

    >>> attend = atb.Operation(atb.MultiLatentAttentionParam(4, 0.2, 1, cache_mode="krope_ctkv"))
    >>> q, caches = (ones(1, 4, 32), ones(1, 4, 8)), (ones(2, 16, 1, 32), ones(2, 16, 1, 8))
    >>> attend.forward([*q, *caches, tensor([[1, 0]]), tensor([20])])[0].shape
    torch.Size([1, 4, 32])
    """

    class MaskType(Choice):
        UNDEFINED = 0
        MASK_TYPE_SPEC = 1
        MASK_TYPE_MASK_FREE = 2
        MASK_TYPE_CAUSAL_MASK = 3
        MASK_TYPE_SWA_NORM = 4

    class CalcType(Choice):
        CALC_TYPE_UNDEFINED = 0
        CALC_TYPE_SPEC = 1
        CALC_TYPE_RING = 2
        CALC_TYPE_SPEC_AND_RING = 3
        CALC_TYPE_PREFILL = 4

    class MaskUseStatusType(Choice):
        MASK_USE_STATUS_TYPE_UNDEFINED = 0
        MASK_USE_STATUS_TYPE_BATCH_MASK = 1
        MASK_USE_STATUS_TYPE_MAX = 2

    CacheMode: ClassVar = LatentCacheMode

    head_num: int = 0
    qk_scale: float = 1.0
    kv_head_num: int = 0
    mask_type: MaskType = MaskType.UNDEFINED
    calc_type: CalcType = CalcType.CALC_TYPE_UNDEFINED
    cache_mode: LatentCacheMode = LatentCacheMode.KVCACHE
    window_size: int = 0
    mask_use_status_type: MaskUseStatusType = MaskUseStatusType.MASK_USE_STATUS_TYPE_UNDEFINED

    def _bind(self) -> Binding:
        if self.cache_mode == LatentCacheMode.KVCACHE:
            reason = "it takes two caches, as KROPE_CTKV says; PagedAttention's mla_v_head_size reads a joined one"
            raise unsupported("cache_mode", self.cache_mode, because=reason)
        if self.mask_use_status_type == self.MaskUseStatusType.MASK_USE_STATUS_TYPE_MAX:
            raise unsupported("mask_use_status_type", self.mask_use_status_type)
        if self.calc_type != self.CalcType.CALC_TYPE_SPEC_AND_RING:
            self._only_default("mask_use_status_type", within=self.calc_type.name)
        return self._prefill() if self.calc_type == self.CalcType.CALC_TYPE_PREFILL else self._decode()

    def _decode(self) -> Binding:
        several, int8 = "SPEC" in self.calc_type.name, self.cache_mode == LatentCacheMode.INT8_NZCACHE
        if self.mask_type and not (several and self.mask_type in (_Mask.MASK_TYPE_SPEC, _Mask.MASK_TYPE_MASK_FREE)):
            raise unsupported("mask_type", self.mask_type, self.calc_type.name)
        heads, _ = head_counts(self.head_num, self.kv_head_num)
        expect(self.kv_head_num <= 1, "kv_head_num", "1, as all heads share the latent", self.kv_head_num)
        rows = MaskRows.BY_TOKEN if self.mask_type == _Mask.MASK_TYPE_SPEC else MaskRows.BY_QUERY
        attention = PagedAttention(
            Scoring(self.qk_scale, self.mask_type == _Mask.MASK_TYPE_MASK_FREE, mask_rows=rows),
            rounding=Rounding.BY_PEAK if int8 else Rounding.NONE,
            in_pieces=self.cache_mode.is_nz,
        )
        op = LatentDecode(attention, heads, gives_lse="RING" in self.calc_type.name)
        inputs = present(mask=self.mask_type, q_lens=several, qk_descale=int8, pv_descale=int8)
        return Binding(op, op.inputs[:6] + inputs + present(use_mask=self.mask_use_status_type))

    def _prefill(self) -> Binding:
        if self.cache_mode != LatentCacheMode.KROPE_CTKV:
            raise unsupported("cache_mode", self.cache_mode, self.calc_type.name)
        if self.mask_type == _Mask.MASK_TYPE_SPEC:
            raise unsupported("mask_type", self.mask_type, self.calc_type.name)
        sliding = self.mask_type == _Mask.MASK_TYPE_SWA_NORM
        expect(self.window_size > 0 or not sliding, "window_size", "at least 1 with a sliding mask", self.window_size)
        attention = RaggedAttention(
            scoring_of(self.qk_scale, bool(self.mask_type), self.window_size if sliding else None)
        )
        op = LatentPrefill(attention, *head_counts(self.head_num, self.kv_head_num))
        return Binding(op, op.inputs[:7] + present(mask=sliding or self.mask_type == _Mask.MASK_TYPE_MASK_FREE))


_Mask = MultiLatentAttentionParam.MaskType


@dataclass(frozen=True)
class LatentDecode(Composed):
    inputs = (
        *("q_nope", "q_rope", "ctkv", "k_rope", "block_tables", "context_lens"),
        *("mask", "q_lens", "qk_descale", "pv_descale", "use_mask"),
    )
    optional = inputs[6:]

    attention: PagedAttention
    heads: int
    gives_lse: bool

    @property
    def name(self) -> str:
        return "MultiLatentAttention"

    @property
    def output_count(self) -> int:
        return 1 + self.gives_lse

    def compose(self, emit: Emitter, *inputs: Any) -> list[Value]:
        q_nope, q_rope, ctkv, k_rope, block_tables, context_lens, mask, q_lens, qk_descale, pv_descale, use_mask = (
            inputs
        )
        check.shape("q_nope", q_nope.spec, "tokens", self.heads, "width")
        check.floats(q_rope=q_rope.spec, mask=mask and mask.spec)
        ctkv, k_rope = self._cache(emit, "ctkv", ctkv), self._cache(emit, "k_rope", k_rope)
        modes = Modes(q_rope=q_rope, k_rope=k_rope, use_mask=use_mask, qk_descale=qk_descale, pv_descale=pv_descale)
        if self.attention.scoring.mask_rows == MaskRows.BY_TOKEN:
            check.shape("mask", mask.spec, "tokens", "keys")
            modes = modes._replace(mask=reshaped(emit, mask, 1, 1, *mask.shape))
        dtype, lse_dtype = (q_rope.dtype, DType.FLOAT32) if qk_descale else (q_nope.dtype, q_nope.dtype)
        attention = replace(self.attention, dtype=dtype, lse=lse_dtype if self.gives_lse else None)
        out, *lse = emit(attention, q_nope, ctkv, ctkv, block_tables, context_lens, q_lens, None, *modes)
        return [out, *(reshaped(emit, x, *x.shape, 1) for x in lse)]

    def _cache(self, emit: Emitter, name: str, cache: Value) -> Any:
        if self.attention.in_pieces:
            cache = nz_cache(emit, name, cache)
            return reshaped(emit, cache, *cache.shape[:2], 1, *cache.shape[2:])
        check.shape(name, cache.spec, "blocks", "block size", 1, "width")
        return cache


@dataclass(frozen=True)
class LatentPrefill(Composed):
    inputs = ("q_nope", "q_rope", "k_nope", "k_rope", "v", "q_lens", "kv_lens", "mask")
    optional = ("mask",)

    attention: RaggedAttention
    heads: int
    kv_heads: int

    @property
    def name(self) -> str:
        return "MultiLatentAttention"

    def compose(self, emit: Emitter, *inputs: Any) -> list[Value]:
        q_nope, _, k_nope, _, _, q_lens, kv_lens, mask = inputs
        q, q_rope = (
            by_heads(emit, name, x, "tokens", heads=self.heads)
            for name, x in zip(self.inputs, inputs[:2], strict=False)
        )
        # Packed keys are [Tk, G, D], and padded ones [B, S, G * D], so only the width tells them apart.
        padded = k_nope.spec.rank > 2 and k_nope.shape[1:] != (self.kv_heads, q.shape[2])
        rows = ("sequences", "keys") if padded else ("keys",)
        k, k_rope, v = (
            by_heads(emit, name, x, *rows, heads=self.kv_heads)
            for name, x in zip(self.inputs[2:5], inputs[2:5], strict=True)
        )
        attention, modes = replace(self.attention, padded_keys=padded), Modes(q_rope=q_rope, k_rope=k_rope)
        check.floats(mask=mask and mask.spec)
        if attention.scoring.window:
            check.shape("mask", mask.spec, "S", "S")
            kind = MaskKind.ONE_HIDES if mask.dtype == DType.BFLOAT16 else MaskKind.ADDED
            attention = attention.rescored(mask_kind=kind, mask_rows=MaskRows.BY_POSITION)
            modes = modes._replace(mask=reshaped(emit, mask, 1, 1, *mask.shape))
        [out] = emit(attention, q, k, v, self._lengths(emit, q_lens, kv_lens), *modes)
        return [out if q_nope.spec.rank == 3 else reshaped(emit, out, out.shape[0], out.shape[1] * out.shape[2])]

    def _lengths(self, emit: Emitter, q_lens: Value, kv_lens: Value) -> Any:
        """As [2, sequences]."""
        count = check.column("q_lens", q_lens.spec)
        check.column("kv_lens", kv_lens.spec, count)
        rows = (x if q_lens.dtype == kv_lens.dtype else emit(cast(DType.INT64), x)[0] for x in (q_lens, kv_lens))
        return emit(Concat(0, 2), *(reshaped(emit, x, 1, count) for x in rows))[0]
