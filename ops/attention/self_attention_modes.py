"""SelfAttention's three calling conventions: ATB's shapes and masks, around ragged or paged attention."""

from dataclasses import dataclass, replace
from typing import Any, TypeVar

from atb_py.errors import expect
from atb_py.ops.attention.attending import Attending
from atb_py.ops.attention.layer_cache import AppendToLayer, FindLayer
from atb_py.ops.attention.paged_attention import PagedAttention
from atb_py.ops.attention.ragged_attention import RaggedAttention
from atb_py.ops.base import checks as check
from atb_py.ops.base.op import Composed, Emitter, Value
from atb_py.ops.movement.reshape import Reshape
from atb_py.ops.movement.slice import Narrow
from atb_py.tiling.attention.attention import MaskKind
from atb_py.tiling.base.spec import DType

_A = TypeVar("_A", bound=Attending)


@dataclass(frozen=True)
class Settings:
    heads: int
    kv_heads: int
    scale: float
    mask: str  # the mask type, without its prefix
    causal: bool
    window: int | None
    triangular: bool  # the mask is promised to be causal

    @property
    def has_slopes(self) -> bool:
        return self.mask.startswith("ALIBI_COMPRESS")

    def attention(self, kind: type[_A], mask: Value | None) -> _A:
        flags = mask and self.mask == "NORM" and mask.dtype == DType.BFLOAT16
        mask_kind = MaskKind.ONE_HIDES if flags else MaskKind.ADDED
        return kind(self.scale, self.causal, self.window, mask_kind, self.mask.endswith("SQRT"))

    def mask_to_read(self, emit: Emitter, mask: Value | None) -> Any:
        """As [sequences, heads, queries, keys]. None where the tensor only spells out what its type says."""
        if not mask:
            return None
        check.floats(mask=mask.spec)
        if self.mask == "NORM":
            expect(2 <= mask.spec.rank <= 4, "mask", "shape [S, S], [B, S, S] or [B, H, S, S]", mask.spec)
            return emit(Reshape((*mask.shape[:-2], 1, 1)[:2] + mask.shape[-2:]), mask)[0]
        if self.mask == "ALIBI":
            expect(mask.spec.rank in (3, 4), "mask", "shape [H, S, S] or [B, H, S, S]", mask.spec)
            return emit(Reshape((1, *mask.shape)[-4:]), mask)[0]
        check.shape("mask", mask.spec, *self._unread_shape(mask.spec.rank))
        return None

    def _unread_shape(self, rank: int) -> tuple[int | str, ...]:
        if self.has_slopes:
            return (self.heads, "S", 128) if rank == 3 and not self.mask.endswith("LEFT_ALIGN") else (256, 256)
        return {"NORM_COMPRESS": (128, 128), "SLIDING_WINDOW_COMPRESS": (512, 512)}.get(self.mask, ("S", "S"))


@dataclass(frozen=True)
class _Mode(Composed):
    settings: Settings

    @property
    def name(self) -> str:
        return "SelfAttention"

    def _queries(self, emit: Emitter, q: Value) -> Any:
        return _by_heads(emit, "q", q, "tokens", heads=self.settings.heads)

    def _keys(self, emit: Emitter, name: str, x: Value | None, *leading: str) -> Any:
        return x and _by_heads(emit, name, x, *leading, heads=self.settings.kv_heads)

    def _like(self, emit: Emitter, q: Value, out: Value) -> list[Value]:
        return emit(Reshape((out.shape[0], out.shape[1] * out.shape[2])), out) if q.spec.rank == 2 else [out]


@dataclass(frozen=True)
class RaggedMode(_Mode):
    inputs = ("q", "k", "v", "mask", "seq_len", "slopes")
    optional = ("v", "mask", "slopes")

    latent_width: int  # without a v, the values are this many columns of the keys

    def compose(self, emit: Emitter, *inputs: Any) -> list[Value]:
        q, k, v, mask, seq_len, slopes = inputs
        k, v = self._keys(emit, "k", k, "tokens"), self._keys(emit, "v", v, "tokens")
        if not v:
            expect(self.latent_width <= k.shape[2], "mla_v_head_size", f"at most k's {k.shape[2]}", self.latent_width)
            [v] = emit(Narrow(2, 0, self.latent_width), k)
        attention = self.settings.attention(RaggedAttention, mask)
        # With lengths apart for queries and keys, the mask's diagonal need not be ours.
        if self.settings.triangular and seq_len.spec.rank == 1:
            attention = replace(attention, causal=True)
        [out] = emit(attention, self._queries(emit, q), k, v, seq_len, self.settings.mask_to_read(emit, mask), slopes)
        return self._like(emit, q, out)


@dataclass(frozen=True)
class PrefixMode(_Mode):
    inputs = ("q", "k", "v", "block_tables", "mask", "q_len", "kv_len", "slopes")
    optional = ("slopes",)

    def compose(self, emit: Emitter, *inputs: Any) -> list[Value]:
        q, k, v, block_tables, mask, q_len, kv_len, slopes = inputs
        k, v = self._keys(emit, "k", k, "blocks", "block size"), self._keys(emit, "v", v, "blocks", "block size")
        attention, mask = self.settings.attention(PagedAttention, mask), self.settings.mask_to_read(emit, mask)
        [out] = emit(attention, self._queries(emit, q), k, v, block_tables, kv_len, q_len, None, mask, slopes)
        return self._like(emit, q, out)


@dataclass(frozen=True)
class ContiguousMode(_Mode):
    """The cache is read as a paged one, with one block for each sequence of each layer."""

    inputs = ("q", "k", "v", "cache_k", "cache_v", "mask", "token_offset", "seq_len", "layer_id")
    optional = ("k", "v", "mask")

    def compose(self, emit: Emitter, *inputs: Any) -> list[Value]:
        q, k, v, cache_k, cache_v, mask, token_offset, seq_len, layer_id = inputs
        check.shape("cache_k", cache_k.spec, "layers", "batch", "length", "heads * width")
        check.shape("cache_v", cache_v.spec, *cache_k.shape[:3], "heads * width")
        attention, mask = self.settings.attention(PagedAttention, mask), self.settings.mask_to_read(emit, mask)
        queries, k, v = self._queries(emit, q), self._keys(emit, "k", k, "tokens"), self._keys(emit, "v", v, "tokens")
        locate = AppendToLayer if k else FindLayer
        [table, *_] = emit(locate(), queries, k, v, cache_k, cache_v, mask, token_offset, seq_len, layer_id)
        caches = self._as_blocks(emit, "cache_k", cache_k), self._as_blocks(emit, "cache_v", cache_v)
        [out] = emit(attention, queries, *caches, table, token_offset, seq_len, None, mask)
        return self._like(emit, q, out)

    def _as_blocks(self, emit: Emitter, name: str, cache: Value) -> Any:
        layers, batch, *rest = cache.shape
        return self._keys(emit, name, emit(Reshape((layers * batch, *rest)), cache)[0], "blocks", "length")


def _by_heads(emit: Emitter, name: str, x: Value, *leading: str, heads: int) -> Any:
    """[*leading, heads, width], from that or from [*leading, heads * width]."""
    if x.spec.rank != len(leading) + 1:
        check.shape(name, x.spec, *leading, heads, "width")
        return x
    expect(x.shape[-1] % heads == 0, name, f"{heads} whole heads", x.spec)
    return emit(Reshape((*x.shape[:-1], heads, x.shape[-1] // heads)), x)[0]
