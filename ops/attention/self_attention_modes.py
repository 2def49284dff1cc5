"""SelfAttention's three calling conventions: ATB's shapes and masks, around ragged or paged attention."""

from dataclasses import dataclass, replace
from typing import Any

from atb_py.errors import expect
from atb_py.ops.attention.layer_cache import AppendToLayer, FindLayer
from atb_py.ops.attention.layouts import SWAP_HEADS, by_heads, latent_values, scales_by_sequence
from atb_py.ops.attention.paged_attention import PagedAttention
from atb_py.ops.attention.ragged_attention import RaggedAttention
from atb_py.ops.attention.sequence_attention import Modes
from atb_py.ops.base import checks as check
from atb_py.ops.base.op import Composed, Emitter, Value
from atb_py.ops.movement.transpose import Transpose
from atb_py.ops.movement.views import reshaped
from atb_py.tiling.attention.attention import CHUNK, Rounding
from atb_py.tiling.attention.scoring import MaskKind, MaskRows, Scoring
from atb_py.tiling.base.spec import DType

_TILES = {"NORM_COMPRESS": 128, "SLIDING_WINDOW_COMPRESS": 512}  # the others that stand for a whole mask have 256 rows


@dataclass(frozen=True)
class Settings:
    heads: int
    kv_heads: int
    scoring: Scoring
    mask: str  # the mask type, without its prefix
    triangular: bool  # the mask is promised to be causal
    heads_first: bool

    @property
    def takes_mask(self) -> bool:
        return self.mask not in ("UNDEFINED", "CAUSAL_MASK")

    @property
    def has_slopes(self) -> bool:
        return self.mask.startswith("ALIBI_COMPRESS")

    def with_mask(self, emit: Emitter, mask: Value | None, slopes: Value | None = None) -> tuple[Scoring, Modes]:
        """The scoring of the attention, and its mask or its slopes."""
        read, rows = self._mask_to_read(emit, mask) if mask else (None, MaskRows.BY_QUERY)
        flags = read and read.dtype == DType.BFLOAT16 and not self.mask.startswith("ALIBI")
        kind, root = MaskKind.ONE_HIDES if flags else MaskKind.ADDED, self.mask.endswith("SQRT") and not read
        scoring = replace(self.scoring, mask_kind=kind, mask_rows=rows, sqrt_distance=root)
        return scoring, Modes(mask=read, slopes=None if read else slopes)

    def _mask_to_read(self, emit: Emitter, mask: Value) -> tuple[Any, MaskRows]:
        """As [sequences, heads, queries, keys]. None where the tensor is a fixed tile, which its type spells out."""
        check.floats(mask=mask.spec)
        rank = mask.spec.rank
        if self.mask in ("NORM", "SLIDING_WINDOW_NORM"):
            expect(2 <= rank <= 4, "mask", "shape [S, S], [B, S, S] or [B, H, S, S]", mask.spec)
            rows = MaskRows.BY_QUERY if self.mask == "NORM" else MaskRows.BY_POSITION
            return reshaped(emit, mask, *(*mask.shape[:-2], 1, 1)[:2], *mask.shape[-2:]), rows
        if self.mask == "ALIBI":
            expect(rank in (3, 4), "mask", "shape [H, S, S] or [B, H, S, S]", mask.spec)
            return reshaped(emit, mask, *(1, *mask.shape)[-4:]), MaskRows.BY_QUERY
        if rank == 3 and self.mask in ("ALIBI_COMPRESS", "ALIBI_COMPRESS_SQRT"):
            check.shape("mask", mask.spec, self.heads, "S", CHUNK)
            return reshaped(emit, mask, 1, *mask.shape), MaskRows.FOLDED
        check.shape("mask", mask.spec, *[_TILES.get(self.mask, 256)] * 2)
        return None, MaskRows.BY_QUERY


@dataclass(frozen=True)
class _Mode(Composed):
    settings: Settings

    @property
    def name(self) -> str:
        return "SelfAttention"

    def _tokens(self, emit: Emitter, name: str, x: Value | None) -> Any:
        """q, k or v as [tokens, heads, width] or, from TYPE_BNSD, as [batch, tokens, heads, width]."""
        heads = self.settings.heads if name == "q" else self.settings.kv_heads
        if x and self.settings.heads_first:
            check.shape(name, x.spec, "batch", heads, "length", "width")
            return emit(SWAP_HEADS, x)[0]
        if x and x.spec.rank == 4:
            x = reshaped(emit, x, x.shape[0] * x.shape[1], *x.shape[2:])
        return x and by_heads(emit, name, x, "tokens", heads=heads)

    def _like(self, emit: Emitter, q: Value, out: Value) -> list[Value]:
        if self.settings.heads_first:
            return emit(SWAP_HEADS, out)
        head = out.shape[1:] if q.spec.rank > 2 else (out.shape[1] * out.shape[2],)
        return [reshaped(emit, out, *q.shape[: -len(head)], *head)]


@dataclass(frozen=True)
class RaggedMode(_Mode):
    """The offsets of int8 attention are taken and not read: its operands are symmetric."""

    inputs = (
        *("q", "k", "v", "mask", "seq_len", "slopes"),
        *("qk_descale", "qk_offset", "vpv_descale", "vpv_offset", "p_scale", "logn"),
    )
    optional = ("v", "mask", *inputs[5:])

    latent_width: int  # without a v, the values are this many columns of the keys
    rounding: Rounding
    dtype: DType | None

    def compose(self, emit: Emitter, *inputs: Any) -> list[Value]:
        q, k, v, mask, seq_len, slopes, qk_descale, _, pv_descale, _, p_scale, logn = inputs
        k, v = self._tokens(emit, "k", k), self._tokens(emit, "v", v)
        scoring, modes = self.settings.with_mask(emit, mask, slopes)
        # With lengths apart for queries and keys, the mask's diagonal need not be ours.
        if seq_len.spec.rank == 1:
            rows = MaskRows.BY_QUERY if scoring.mask_rows == MaskRows.BY_POSITION else scoring.mask_rows
            scoring = replace(scoring, causal=scoring.causal or self.settings.triangular, mask_rows=rows)
        padded = self.settings.heads_first
        attention = RaggedAttention(
            scoring, padded_queries=padded, padded_keys=padded, rounding=self.rounding, dtype=self.dtype
        )
        if logn:
            check.shape("logn", logn.spec, "positions")
            modes = modes._replace(logn=reshaped(emit, logn, 1, *logn.shape))
        modes = modes._replace(qk_descale=qk_descale, pv_descale=pv_descale, p_scale=p_scale)
        v = v or latent_values(emit, k, self.latent_width)
        return self._like(emit, q, *emit(attention, self._tokens(emit, "q", q), k, v, seq_len, *modes))


@dataclass(frozen=True)
class PrefixMode(_Mode):
    inputs = ("q", "k", "v", "block_tables", "mask", "q_len", "kv_len", "slopes")
    optional = ("mask", "slopes")

    def compose(self, emit: Emitter, *inputs: Any) -> list[Value]:
        q, k, v, block_tables, mask, q_len, kv_len, slopes = inputs
        heads = self.settings.kv_heads
        k, v = (by_heads(emit, name, x, "blocks", "block size", heads=heads) for name, x in (("k", k), ("v", v)))
        scoring, modes = self.settings.with_mask(emit, mask, slopes)
        attention = PagedAttention(scoring, padded_queries=self.settings.heads_first)
        places = (block_tables, kv_len, q_len, None)
        return self._like(emit, q, *emit(attention, self._tokens(emit, "q", q), k, v, *places, *modes))


@dataclass(frozen=True)
class ContiguousMode(_Mode):
    """The cache is read as a paged one, with one block for each sequence of each layer."""

    inputs = (
        *("q", "k", "v", "cache_k", "cache_v", "mask"),
        *("token_offset", "seq_len", "layer_id", "batch_run_status", "logn"),
    )
    optional = ("k", "v", "mask", "batch_run_status", "logn")

    ring: bool  # the cache keeps only a window of keys
    by_window: bool  # the window stands for the mask, which is not read

    def compose(self, emit: Emitter, *inputs: Any) -> list[Value]:
        q, k, v, cache_k, cache_v, mask, token_offset, seq_len, layer_id, running, logn = inputs
        if running and cache_k.spec.rank == 3:  # one layer's
            cache_k, cache_v = (reshaped(emit, cache, 1, *cache.shape) for cache in (cache_k, cache_v))
            layer_id = None
        cache_k, cache_v = self._by_position(emit, "cache_k", cache_k), self._by_position(emit, "cache_v", cache_v)
        check.shape("cache_v", cache_v.spec, *cache_k.shape[:-2], *cache_v.shape[-2:])
        expect(cache_v.shape[2] == cache_k.shape[2], "cache_v", f"cache_k's length, {cache_k.shape[2]}", cache_v.spec)
        if mask and self.by_window:
            check.floats(mask=mask.spec)
            check.shape("mask", mask.spec, "S", "S")
        scoring, modes = self.settings.with_mask(emit, None if self.by_window else mask)
        attention = PagedAttention(scoring, padded_queries=self.settings.heads_first)
        queries, k, v = self._tokens(emit, "q", q), self._tokens(emit, "k", k), self._tokens(emit, "v", v)

        ring = scoring.window if self.ring else 0
        locate = (AppendToLayer if k else FindLayer)(ring, scoring.mask_rows == MaskRows.BY_POSITION)
        table, *rest = emit(
            locate, queries, k, v, cache_k, cache_v, modes.mask, token_offset, seq_len, layer_id, running
        )
        caches = self._as_blocks(emit, "cache_k", cache_k), self._as_blocks(emit, "cache_v", cache_v)
        modes = modes._replace(batch_run_status=running, logn=scales_by_sequence(emit, logn, queries))
        [out] = emit(attention, queries, *caches, table, rest[0] if ring else token_offset, seq_len, None, *modes)
        if q.spec.rank == 4 and not self.settings.heads_first:
            return [reshaped(emit, out, *q.shape[:2], out.shape[1] * out.shape[2])]
        return self._like(emit, q, out)

    def _by_position(self, emit: Emitter, name: str, cache: Value) -> Any:
        """With the positions as its third axis."""
        if not self.settings.heads_first:
            check.shape(name, cache.spec, "layers", "batch", "length", "heads * width")
            return cache
        check.shape(name, cache.spec, "layers", "batch", self.settings.kv_heads, "length", "width")
        return emit(Transpose((0, 1, 3, 2, 4)), cache)[0]

    def _as_blocks(self, emit: Emitter, name: str, cache: Value) -> Any:
        layers, batch, *rest = cache.shape
        blocks = reshaped(emit, cache, layers * batch, *rest)
        return by_heads(emit, name, blocks, "blocks", "length", heads=self.settings.kv_heads)
