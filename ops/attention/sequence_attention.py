"""What ragged and paged attention share: sequences with lengths of their own, and ATB's modes on them."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from atb_py.errors import expect
from atb_py.kernels.lowering import Lowering
from atb_py.ops.attention.attending import Attending, distances, for_each_head, left_by_sinks, weigh
from atb_py.ops.attention.scaled_heads import stood_for
from atb_py.ops.base import checks as check
from atb_py.ops.base.op import wide
from atb_py.ops.linear.int8_linear import SCALES, unpacked
from atb_py.tiling.attention.attention import CHUNK, SCALE_BYTES, Rounding
from atb_py.tiling.attention.scoring import MaskRows
from atb_py.tiling.base.spec import FLOATS, DType, TensorSpec
from atb_py.tiling.base.view import View


class Modes(NamedTuple):
    """The optional inputs: values, specs, tensors or views. `AttentionTiling` says what each does."""

    sinks: Any = None  # [heads]
    mask: Any = None  # [sequences, heads, queries, keys], of which the first two may be 1
    slopes: Any = None  # [heads]
    q_rope: Any = None  # like q
    k_rope: Any = None  # like k
    batch_run_status: Any = None  # [sequences]
    use_mask: Any = None  # [sequences]
    logn: Any = None  # [sequences or 1, queries]
    razor_offset: Any = None  # [blocks, block size]
    k_descale: Any = None  # [KV heads * width], like the next three: int8 caches stand for (cache + offset) * descale
    k_offset: Any = None
    v_descale: Any = None
    v_offset: Any = None
    qk_descale: Any = None  # [heads], like the next two: q is int8 too
    pv_descale: Any = None
    p_scale: Any = None
    prev_out: Any = None  # like the results
    prev_lse: Any = None


class Keys(NamedTuple):
    """For the reference: the positions from `first` to `end` that some heads read, and their index into k."""

    place: Any
    first: int
    end: int
    heads: slice = slice(None)


@dataclass(frozen=True, kw_only=True)
class SequenceAttention(Attending):
    rounding: Rounding = Rounding.NONE  # of the weights, where q is int8
    padded_queries: bool = False  # q is [sequences, queries, heads, width], and not [tokens, heads, width]
    in_pieces: bool = False  # a cache's heads are [pieces, 16 or 32 values]
    may_scale: bool = False  # int8 caches hold scaled heads
    dtype: DType | None = None  # of the result; by default q's
    lse: DType | None = None  # of a second result, with a value for each head: the log of the softmax's divisor

    @property
    def output_count(self) -> int:
        return 2 if self.lse else 1

    def check_queries(self, q: TensorSpec) -> None:
        check.dtypes([DType.INT8] if self.rounding else FLOATS, q=q)
        check.shape("q", q, *(("sequences", "queries") if self.padded_queries else ("tokens",)), "heads", "width")

    def _is_scaled(self, cache: DType) -> bool:
        return self.may_scale and cache == DType.INT8

    def whole_heads(self, cache: TensorSpec) -> TensorSpec:
        """The heads that a cache stands for."""
        if self._is_scaled(cache.dtype) and cache.rank == 4:
            expect(cache.shape[3] >= SCALE_BYTES, "an int8 cache", f"heads that end in {SCALE_BYTES} bytes", cache)
            return TensorSpec((*cache.shape[:3], cache.shape[3] - SCALE_BYTES), cache.dtype)
        return TensorSpec((*cache.shape[:3], math.prod(cache.shape[3:])), cache.dtype) if self.in_pieces else cache

    def results(self, q: TensorSpec, k: TensorSpec, v: TensorSpec, modes: Modes, sequences: int) -> list[TensorSpec]:
        """Checks the modes against q, k and v, whose shapes agree, and gives the outputs' specs."""
        k, v = self.whole_heads(k), self.whole_heads(v)
        self.check_heads(q.shape[-2], k.shape[-2], modes.mask, modes.sinks)
        self._check_scoring(q, k, modes, sequences)
        self._check_int8(q.shape[-2], k, v, modes)
        shape = (*q.shape[:-1], v.shape[-1])
        check.floats(q_rope=modes.q_rope, k_rope=modes.k_rope, prev_out=modes.prev_out, prev_lse=modes.prev_lse)
        if modes.q_rope:
            check.shape("q_rope", modes.q_rope, *q.shape[:-1], "width")
            check.shape("k_rope", self.whole_heads(modes.k_rope), *k.shape[:-1], modes.q_rope.shape[-1])
        check.shape("prev_out", modes.prev_out, *shape)
        check.shape("prev_lse", modes.prev_lse, *shape[:-1])
        return [TensorSpec(shape, self.dtype or q.dtype), *([TensorSpec(shape[:-1], self.lse)] if self.lse else [])]

    def _check_scoring(self, q: TensorSpec, k: TensorSpec, modes: Modes, sequences: int) -> None:
        mask, slopes, heads = modes.mask, modes.slopes, q.shape[-2]
        if mask:
            check.shape("mask", mask, "sequences", "heads", "queries", "keys")
            check.broadcasts("mask", mask, (sequences, heads, *mask.shape[2:]))
            enough = self.scoring.mask_rows != MaskRows.BY_TOKEN or mask.shape[2] >= q.shape[0]
            expect(enough, "mask", f"a row for each of {q.shape[0]} tokens", mask)
        check.dtypes([DType.FLOAT32], slopes=slopes, logn=modes.logn, razor_offset=modes.razor_offset)
        check.shape("slopes", slopes, heads)
        expect(not slopes or (self.scoring.causal and not mask), "slopes", "causal attention without a mask", slopes)
        check.shape("razor_offset", modes.razor_offset, *k.shape[:2])
        if modes.logn:
            check.broadcasts("logn", modes.logn, (sequences, modes.logn.shape[1]))
        for name in ("batch_run_status", "use_mask"):
            check.indices(**{name: getattr(modes, name)})
            check.shape(name, getattr(modes, name), sequences)

    def _check_int8(self, heads: int, k: TensorSpec, v: TensorSpec, modes: Modes) -> None:
        stored = [DType.INT8] if self.rounding or modes.k_descale or self._is_scaled(k.dtype) else FLOATS
        check.dtypes(stored, **dict(zip(self.inputs[1:3], (k, v), strict=True)))
        for name in ("qk_descale", "pv_descale", "p_scale"):
            check.dtypes([DType.FLOAT32], **{name: getattr(modes, name)})
            check.shape(name, getattr(modes, name), heads)
        for side, cache in (("k", k), ("v", v)):
            for name, dtypes in ((f"{side}_descale", SCALES), (f"{side}_offset", (DType.INT32,))):
                check.dtypes(dtypes, **{name: getattr(modes, name)})
                check.shape(name, getattr(modes, name), cache.shape[-2] * cache.shape[-1])

    def attend_each(
        self, q: Tensor, k: Tensor, v: Tensor, modes: Modes, counts: list[int], keys_of: Callable[[int], Iterable[Keys]]
    ) -> list[Tensor]:
        """The reference. Sequence s has counts[s] queries."""
        q = wide(q) if modes.qk_descale is None else q * wide(modes.qk_descale)[:, None]
        q = q if modes.q_rope is None else torch.cat([q, modes.q_rope], -1)
        scaled = self.may_scale and v.dtype == torch.int8
        out = q.new_zeros(*q.shape[:-1], math.prod(v.shape[-1 - self.in_pieces :]) - SCALE_BYTES * scaled)
        lse, token = q.new_full(q.shape[:-1], -math.inf), 0
        for s, count in enumerate(counts):
            own = (s, slice(count)) if self.padded_queries else (slice(token, token + count),)
            runs = count and (modes.batch_run_status is None or modes.batch_run_status[s])
            for keys in keys_of(s) if runs else ():
                if keys.first < keys.end:
                    k_s, v_s = self._stood_for(k, v, modes, keys)
                    scores, hidden = self._scores(q[own].transpose(0, 1), k_s, modes, s, token, keys)
                    for whole, part in zip((out, lse), self._weighted(scores, v_s, hidden, modes), strict=True):
                        whole[(*own, keys.heads)] = part[keys.heads].transpose(0, 1)
            token += count
        results = [out, lse] if modes.prev_out is None else _merged(out, lse, modes.prev_out, modes.prev_lse)
        return results[: self.output_count]

    def _stood_for(self, k: Tensor, v: Tensor, modes: Modes, keys: Keys) -> tuple[Tensor, Tensor]:
        """A sequence's keys and values, as [KV heads, keys, width]."""
        if self.may_scale and k.dtype == torch.int8:
            return stood_for(k[keys.place]).transpose(0, 1), stood_for(v[keys.place]).transpose(0, 1)
        k = _dequantized(k[keys.place].flatten(2), modes.k_descale, modes.k_offset)
        v = _dequantized(v[keys.place].flatten(2), modes.v_descale, modes.v_offset)
        k = k if modes.k_rope is None else torch.cat([k, wide(modes.k_rope[keys.place]).flatten(2)], -1)
        return k.transpose(0, 1), v.transpose(0, 1)

    def _scores(
        self, q: Tensor, k: Tensor, modes: Modes, s: int, token: int, keys: Keys
    ) -> tuple[Tensor, Tensor | None]:
        """Those of sequence s, which begins at `token`, as [heads, queries, keys]; and what causality hides."""
        products = q @ for_each_head(k, q).mT
        count, behind, scoring = products.shape[1], distances(products), self.scoring
        scores = products if modes.razor_offset is None else products + modes.razor_offset[keys.place]
        scores = scores * self.scale(q.shape[-1])
        if modes.logn is not None:
            scores = scores * modes.logn[s % len(modes.logn), :count, None]
        scores = self.capped(scores)
        scores = scores.clamp(scoring.clamp_min, scoring.clamp_max) if scoring.clamps else scores
        if modes.slopes is not None:
            distance = behind.to(scores.dtype) ** (0.5 if scoring.sqrt_distance else 1)
            scores = scores - modes.slopes.abs()[:, None, None] * distance
        if modes.use_mask is not None and not modes.use_mask[s]:
            return scores, None
        if modes.mask is not None:
            scores = self.with_mask(scores, self._mask_of(modes.mask[s % len(modes.mask)], token, count, keys))
        if not scoring.causal:
            return scores, None
        hidden = self.hidden(behind - (keys.end - count) * scoring.top_left)
        return scores.masked_fill(hidden, -math.inf), hidden

    def _mask_of(self, mask: Tensor, token: int, count: int, keys: Keys) -> Tensor:
        first_row = {MaskRows.BY_QUERY: 0, MaskRows.BY_TOKEN: token}.get(self.scoring.mask_rows, keys.end - count)
        rows = torch.arange(first_row, first_row + count, device=mask.device)[:, None]
        columns = torch.arange(keys.first, keys.end, device=mask.device)
        if self.scoring.mask_rows == MaskRows.FOLDED:
            rows, columns = rows - columns // CHUNK * CHUNK, columns % CHUNK
        return mask[:, rows.clamp(min=0), columns]  # causality hides what has no row

    def _weighted(self, scores: Tensor, v: Tensor, hidden: Tensor | None, modes: Modes) -> tuple[Tensor, Tensor]:
        peak = scores.amax(-1, keepdim=True)
        weights = (scores - peak.masked_fill(peak == -math.inf, 0)).exp()
        total = weights.sum(-1, keepdim=True)
        if self.rounding:
            levels = 127 if modes.p_scale is None else modes.p_scale[:, None, None]
            levels = 1 / levels if self.rounding == Rounding.OVER_SCALE else levels
            unit = modes.pv_descale[:, None, None] / (1 if self.rounding == Rounding.TIMES_SCALE else levels)
            weights = (weights * levels).round() * unit
        out = weigh(weights / total.masked_fill(total == 0, 1), for_each_head(v, scores), hidden)
        lse = peak + total.log()
        if modes.sinks is not None:
            out = out * left_by_sinks(lse, modes.sinks).masked_fill(total == 0, 0)
        return out, lse.squeeze(-1)

    def launch_modes(
        self, emit: Lowering, q: View, k: View, v: View, rest: Sequence[Any], sequences: int, **layout: Any
    ) -> None:
        """`rest` is the modes and then the outputs. k and v are laid out as `AttentionTiling` says."""
        modes, (out, *lse) = Modes(*rest[: len(Modes._fields)]), rest[len(Modes._fields) :]

        def batched(x: Any) -> Any:
            return x if not x or self.padded_queries else emit.reshape(x, 1, *x.shape)

        mask = modes.mask and emit.rows(modes.mask).expand((sequences, q.shape[-2], *modes.mask.shape[2:]))
        self.launch(
            emit,
            batched(q),
            k,
            v,
            mask,
            batched(out),
            **layout,
            **_int8_fields(emit, modes),
            scaled_heads=self._is_scaled(k.dtype),
            sinks=modes.sinks,
            padded_queries=self.padded_queries,
            running=modes.batch_run_status,
            masked=modes.use_mask,
            q_rope=emit.rows(batched(modes.q_rope)),
            k_rope=modes.k_rope
            and emit.rows(modes.k_rope, *k.shape[: k.rank - modes.k_rope.rank], *modes.k_rope.shape),
            key_bias=modes.razor_offset and emit.reshape(emit.rows(modes.razor_offset), *k.shape[:2], 1),
            query_scales=modes.logn and modes.logn.expand((sequences, modes.logn.shape[1])),
            slopes=modes.slopes,
            rounding=self.rounding,
            prior=emit.rows(batched(modes.prev_out)),
            prior_lse=batched(modes.prev_lse),
            lse=batched(lse[0]) if lse else None,
        )


def _dequantized(rows: Tensor, descale: Tensor | None, offset: Tensor | None) -> Tensor:
    if descale is None:
        return wide(rows)
    shifted = rows.flatten(1).long() + (0 if offset is None else offset)
    return (shifted * unpacked(descale)).view(rows.shape)


def _merged(out: Tensor, lse: Tensor, prev_out: Tensor, prev_lse: Tensor) -> list[Tensor]:
    total = torch.logaddexp(lse, wide(prev_lse).to(lse.dtype))
    parts = ((out, lse[..., None]), (prev_out, prev_lse[..., None]))
    first, second = ((x * (own - total[..., None]).exp()).masked_fill(own == -math.inf, 0) for x, own in parts)
    return [first + second, total]


def _int8_fields(emit: Lowering, modes: Modes) -> dict[str, View | None]:
    """K's offset adds the same to all of a query's scores, which the softmax takes away again."""
    return {
        "k_descale": emit.rows(_low_halves(modes.k_descale)),
        "v_descale": emit.rows(_low_halves(modes.v_descale)),
        "v_offset": emit.rows(modes.v_offset),
        "qk_descale": modes.qk_descale,
        "pv_descale": modes.pv_descale,
        "p_scale": modes.p_scale,
    }


def _low_halves(descale: View | None) -> View | None:
    """What `unpacked` gives, as a view."""
    if not descale or descale.dtype == DType.FLOAT32:
        return descale
    return View(TensorSpec(descale.shape, DType.FLOAT32, [2 * descale.strides[0]]), descale.buffer, 2 * descale.offset)
