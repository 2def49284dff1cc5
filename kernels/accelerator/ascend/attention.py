"""Dense, paged and latent attention, through npu_fused_infer_attention_score_v2.

The operator reads pages of our size only for single queries. So decoding sequences go to it together, and a prompt goes
alone, with its keys gathered first. A latent must be in pages, so there each query of a prompt goes as if it decoded.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from atb_py.kernels.accelerator.ascend.lengths import Lengths, emit_lengths
from atb_py.kernels.accelerator.ascend.library import HALVES, Enqueuing, torch_npu
from atb_py.kernels.lowering import Lowering
from atb_py.tiling.attention.scoring import Scoring
from atb_py.tiling.base.platform import ceil_div, power_of_two
from atb_py.tiling.base.spec import DType, TensorSpec
from atb_py.tiling.base.struct import sets_only
from atb_py.tiling.base.view import View, can_equate, is_unit

_FIELDS = ("q", "k", "v", "out", "scoring", "fast", "values_in_keys")
_PAGED_FIELDS = (*_FIELDS, "q_rope", "k_rope", "q_lens", "query_start_loc", "kv_lens", "block_table")
_CAUSAL, _BAND = 3, 4  # the operator's sparse modes, in which the last query stands at the last key
_MAX_BATCH, _MAX_KEYS = 65536, 262144
LATENT = 512, 64  # the columns of its two caches
_LATENT_HEADS, _LATENT_PAGES = 128, (128, 16)


def lower_attention(emit: Lowering, tiling: Any) -> bool:
    if not _takes_heads(tiling):
        return False
    q, k, v, scoring = tiling.q, tiling.k, tiling.v, tiling.scoring
    if tiling.sets_only((*_FIELDS, "mask")) and _takes_dense(tiling):
        emit.call("npu: attention", _DenseAttention(scoring), q, k, v, tiling.mask, tiling.out)
        return True
    if not (tiling.sets_only(_PAGED_FIELDS) and tiling.block_table and _takes_pages(tiling)):
        return False
    lengths = emit.once(emit_lengths, tiling.kv_lens, tiling.q_lens, tiling.query_start_loc)
    (blocks, size), k_rope, pieces = map(int, k.shape[:2]), tiling.k_rope, 1
    if k_rope:  # with one head, a block is a run of smaller pages
        pieces = next(size // page for page in _LATENT_PAGES if size % page == 0)
        k, v, k_rope = (emit.reshape(x, blocks * pieces, size // pieces, *x.shape[2:]) for x in (k, v, k_rope))
    pages = emit.once(_emit_pages, tiling.block_table, tiling.kv_lens, _Pages(blocks, size, pieces, scoring.window))
    tensors = (q, k, v, tiling.q_rope, k_rope, *pages, tiling.out)
    emit.call("npu: paged attention", PagedAttention(scoring, lengths), *tensors)
    return True


def _takes_heads(tiling: Any) -> bool:
    q, k, v, scoring = tiling.q, tiling.k, tiling.v, tiling.scoring
    known = sets_only(scoring, ("scale", "causal", "window", "mask_kind")) and (scoring.causal or not scoring.window)
    alike = all(x.dtype == q.dtype for x in (k, v, tiling.q_rope, tiling.k_rope) if x) and q.dtype in HALVES
    if not (known and alike and k.rank == 4 and k.shape == v.shape and q.numel and k.numel):
        return False
    heads, width = q.shape[2:]
    if not tiling.q_rope:
        return bool(width % 16 == 0 and width <= 512 and heads <= min(256, 64 * k.shape[2]))
    latent = (k.shape[2:], tiling.k_rope.shape[2:]) == tuple((1, columns) for columns in LATENT)
    return bool(latent and heads <= _LATENT_HEADS and not scoring.window)


def _takes_dense(tiling: Any) -> bool:
    """The operator's mask is boolean, serves all heads, and does not go with its causal modes."""
    q, k, mask, causal = tiling.q, tiling.k, tiling.mask, tiling.scoring.causal
    if mask and (causal or mask.dtype != DType.BOOL or not (is_unit(mask.shape[1]) or can_equate(mask.strides[1], 0))):
        return False
    return bool(q.shape[0] <= _MAX_BATCH and k.shape[1] <= _MAX_KEYS and not (causal and q.shape[1] > k.shape[1]))


def _takes_pages(tiling: Any) -> bool:
    k, (sequences, entries) = tiling.k, tiling.block_table.shape
    _, size, heads, width = k.shape
    # The two caches must have one shape for the operator, and so one order of their axes.
    caches = [cache for cache in (k, tiling.v, tiling.k_rope) if cache]
    whole = all(x.is_dense for x in caches) or all(x.permute(0, 2, 1, 3).is_dense for x in caches)
    small = (
        k.numel < 2**31 and heads * width < 65535 and 0 < sequences <= _MAX_BATCH and 0 < entries * size <= _MAX_KEYS
    )
    return bool(whole and small and size % 16 == 0 and size <= 512)


@dataclass(frozen=True)
class _DenseAttention(Enqueuing):
    scoring: Scoring

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, out: Tensor) -> None:
        if mask is None:
            out.copy_(_attend(q, k, v, self.scoring))
            return
        result = _attend(q, k, v, self.scoring, atten_mask=(~mask[:, :1]).contiguous())
        out.copy_(torch.where(mask[:, 0].any(2)[:, :, None, None], result, 0))  # it leaves a row without keys undefined


def _attend(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, **options: Any) -> Tensor:
    """All are [batch, tokens, heads, width]."""
    if q.shape[1] == 1:  # for which the operator ignores its sparse mode
        k, v = k[:, -scoring.window :], v[:, -scoring.window :]
    elif scoring.causal:
        band = {"sparse_mode": _BAND, "pre_tokens": scoring.window - 1, "next_tokens": 0}
        options = {"atten_mask": _triangle(q.device), **(band if scoring.window else {"sparse_mode": _CAUSAL})}
    q, k, v = (x.transpose(1, 2).contiguous() for x in (q, k, v))
    return _operator(q, k, v, k.shape[1], scoring, **options).transpose(1, 2)


def _operator(q: Tensor, k: Tensor, v: Tensor, kv_heads: int, scoring: Scoring, **options: Any) -> Tensor:
    heads = {"num_query_heads": q.shape[1], "num_key_value_heads": kv_heads}
    out: Tensor = torch_npu().npu_fused_infer_attention_score_v2(
        q, k, v, **heads, softmax_scale=scoring.scale, input_layout="BNSD", **options
    )[0]
    return out


@cache
def _triangle(device: torch.device) -> Tensor:
    """The mask that the sparse modes ask for, whatever the lengths. The copy waits, so any stream may read it."""
    return torch.ones(2048, 2048, dtype=torch.bool, device="cpu").triu(1).to(device)


def _emit_pages(emit: Lowering, table: View, kv_lens: View, pages: "_Pages") -> list[View | None]:
    sequences, entries = table.shape
    hidden = TensorSpec((sequences, 1, 1, entries * pages.size), DType.BOOL) if pages.window else None
    specs = [
        *[TensorSpec((sequences, entries * pages.pieces), DType.INT32)] * 2,
        hidden,
        TensorSpec((sequences, 1, 1), DType.BOOL),
    ]
    results = [emit.temporary(spec) if spec else None for spec in specs]
    emit.call("torch: pages", pages, table, kv_lens, *results)
    return results


@dataclass(frozen=True)
class _Pages(Enqueuing):
    """The operator checks no block, and knows no window for a single query.

    So its table holds only blocks that exist, and begins with the window. A mask hides the rest of that first block.
    """

    blocks: int
    size: int
    pieces: int  # the pages of each block; 1 if there is a window
    window: int

    def __call__(self, table: Tensor, kv_lens: Tensor, *results: Any) -> None:
        whole, recent, hidden, has_keys = results
        entries, lengths = table.shape[1], kv_lens.long()[:, None]
        firsts = table.long().clamp(0, self.blocks - 1)[..., None] * self.pieces
        whole.copy_((firsts + torch.arange(self.pieces, device=table.device)).flatten(1))
        has_keys.copy_(lengths[..., None] > 0)
        if not self.window:
            recent.copy_(whole)
            return
        first = (lengths.clamp(0, entries * self.size) - self.window).clamp(min=0)
        places = torch.arange(entries * self.size, device=table.device)
        recent.copy_(whole.gather(1, (first // self.size + places[:entries]).clamp(max=entries - 1)))
        hidden.copy_((places < first % self.size)[:, None, None])


@dataclass
class _Part:
    """What one call of the operator takes: sequences of one query each, or else one sequence."""

    sequence: int  # the first
    first: int  # its tokens
    end: int
    keys: list[int]  # of each sequence; for single queries, from the block in which their window begins

    @property
    def decodes(self) -> bool:
        return self.end - self.first == len(self.keys)

    def goes_on_with(self, sequence: int, token: int) -> bool:
        return self.decodes and (sequence, token) == (self.sequence + len(self.keys), self.end)


@dataclass(frozen=True)
class PagedAttention(Enqueuing):
    scoring: Scoring
    lengths: Lengths

    def __call__(self, *tensors: Any) -> None:
        q, k, v, _, k_rope, whole, recent, hidden, has_keys, out = tensors
        done = 0
        for part in self._parts(tensors):
            tokens, rows = slice(part.first, part.end), slice(part.sequence, part.sequence + len(part.keys))
            _clear(out[0, done : part.first])
            done = part.end
            if part.decodes:
                result = self._singly(
                    tensors, tokens, recent[rows], part.keys, None if hidden is None else hidden[rows]
                )
                out[0, tokens] = torch.where(has_keys[rows], result, 0)
            elif k_rope is None:
                out[0, tokens] = self._prompt(q[:, tokens], k, v, whole[part.sequence], part.keys[0])
            else:
                for some, keys in self._queries_apart(part, *k.shape[:2]):
                    out[0, some] = self._singly(tensors, some, whole[rows].repeat(len(keys), 1), keys)
        _clear(out[0, done:])

    def _singly(
        self, tensors: Sequence[Any], tokens: slice, table: Tensor, keys: list[int], hidden: Tensor | None = None
    ) -> Tensor:
        """Each of these tokens has a row of the table, and a count of keys."""
        q, k, v, q_rope, k_rope, *_ = tensors
        options = {"block_table": table, "block_size": k.shape[1], "actual_seq_kvlen": keys, "atten_mask": hidden}
        queries, heads = q[0, tokens, :, None], q.shape[2]
        if q_rope is not None:  # its heads must be a power of two
            queries, rotated = (_with_heads(x[0, tokens, :, None], power_of_two(heads)) for x in (q, q_rope))
            options |= {"query_rope": rotated.contiguous(), "key_rope": _as_pages(k_rope)}
        result = _operator(queries.contiguous(), _as_pages(k), _as_pages(v), k.shape[2], self.scoring, **options)
        return result[:, :heads, 0]

    def _queries_apart(self, prompt: _Part, blocks: int, size: int) -> Iterator[tuple[slice, list[int]]]:
        """Runs of its tokens that together read no more pages than there are, with the keys that each token sees."""
        [keys], end = prompt.keys, prompt.end
        step = min(max(blocks // ceil_div(keys, size), 1), _MAX_BATCH)
        for first in range(prompt.first, end, step):
            tokens = range(first, min(first + step, end))
            yield slice(first, tokens.stop), [keys - (end - 1 - token) * self.scoring.causal for token in tokens]

    def _prompt(self, q: Tensor, k: Tensor, v: Tensor, table: Tensor, keys: int) -> Tensor:
        size, window = k.shape[1], self.scoring.window
        first = max(keys - q.shape[1] + 1 - window, 0) if window else 0
        blocks = table[first // size : ceil_div(keys, size)]
        k, v = (_gathered(cache, blocks)[None, first % size :][:, : keys - first] for cache in (k, v))
        return _attend(q, k, v, self.scoring)[0]

    def keys_of_a_decode(self, operands: Sequence[Any]) -> list[int] | None:
        """The lengths to give the operator, if one call of it takes every token and sequence of the batch last read."""
        parts = self._parts(operands)
        whole = (
            len(parts) == 1
            and parts[0].decodes
            and len(parts[0].keys) == len(self.lengths.keys) == operands[0].shape[1]
        )
        return parts[0].keys if whole else None

    def _parts(self, operands: Sequence[Any]) -> list[_Part]:
        """The operands may be tensors or their specs."""
        q, k, _, _, _, table, *_ = operands
        (blocks, size), window = k.shape[:2], self.scoring.window
        parts, pages = list[_Part](), 0
        for s, (first, end, keys) in enumerate(self.lengths.clamped(q.shape[1], table.shape[1] * size)):
            if self.scoring.causal and end - first > 1:
                first = max(first, end - keys)  # a query before the first key sees none
            if end - first != 1:
                parts += [_Part(s, first, end, [keys])] if first < end and keys else []
                continue
            keys -= max(keys - window, 0) // size * size if window else 0
            pages += ceil_div(keys, size)
            # The operator refuses to read more pages than there are blocks, as shared prefixes could.
            if parts and parts[-1].goes_on_with(s, first) and pages <= blocks:
                parts[-1].keys.append(keys)
                parts[-1].end = end
            else:
                parts.append(_Part(s, first, end, [keys]))
                pages = ceil_div(keys, size)
        return parts


def _clear(rows: Tensor) -> None:
    if len(rows):
        rows.zero_()


def _with_heads(x: Tensor, count: int) -> Tensor:
    return x if count == x.shape[1] else torch.cat([x, x.new_zeros(len(x), count - x.shape[1], *x.shape[2:])], 1)


def _as_pages(cache: Tensor) -> Tensor:
    """[blocks, size, heads * width] or [blocks, heads, size, width], whichever is contiguous."""
    return cache.flatten(2) if cache.is_contiguous() else cache.transpose(1, 2)


def _gathered(cache: Tensor, blocks: Tensor) -> Tensor:
    """As [keys, heads, width]. From a view that is not contiguous, torch_npu would first copy the whole cache."""
    picked = _as_pages(cache).index_select(0, blocks)
    return (picked.unflatten(2, cache.shape[2:]) if picked.dim() == 3 else picked.transpose(1, 2)).flatten(0, 1)
