"""Attention over a ragged batch of sequences, without a cache."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from atb_py.kernels.lowering import Lowering
from atb_py.ops.attention.attending import Attending, check_ragged_mask, mask_of, ragged_mask
from atb_py.ops.base import checks as check
from atb_py.ops.base.call import Call, unit_call
from atb_py.ops.base.op import wide
from atb_py.tiling.base.spec import TensorSpec


@dataclass(frozen=True)
class RaggedAttention(Attending):
    """seq_len is [sequences], or [2, sequences] for the queries' lengths and the keys'."""

    inputs = ("q", "k", "v", "seq_len", "mask", "slopes")
    optional = ("mask", "slopes")

    @property
    def name(self) -> str:
        return "SelfAttention"

    def infer(self, *specs: Any) -> list[TensorSpec]:
        q, k, v, seq_len, mask, slopes = specs
        check.floats(q=q, k=k, v=v)
        check.indices(seq_len=seq_len)
        check.shape("q", q, "tokens", "heads", "width")
        tokens, heads, width = q.shape
        check.shape("seq_len", seq_len, *((2, "sequences") if seq_len.rank == 2 else ("sequences",)))
        check.shape("k", k, "keys" if seq_len.rank == 2 else tokens, "KV heads", width)
        check.shape("v", v, *k.shape[:2], "width")
        self.check_heads(heads, k.shape[1], mask, slopes)
        check_ragged_mask(mask, seq_len.shape[-1], heads)
        return [TensorSpec((tokens, heads, v.shape[2]), q.dtype)]

    def reference(self, *tensors: Any) -> list[Tensor]:
        q, k, v, seq_len, mask, slopes = tensors
        out = wide(q).new_zeros(*q.shape[:2], v.shape[2])
        token = key = 0
        for s, (queries, keys) in enumerate(seq_len.expand(2, -1).T.tolist()):
            own = (q[token : token + queries], k[key : key + keys], v[key : key + keys])
            q_s, k_s, v_s = (x.transpose(0, 1) for x in own)
            result = self.attend(q_s, k_s, v_s, mask_of(mask, s, slice(queries), slice(keys)), slopes)
            out[token : token + queries] = result.transpose(0, 1)
            token, key = token + queries, key + keys
        return [out]

    def lower(self, emit: Lowering, *views: Any) -> None:
        q, k, v, seq_len, mask, slopes, out = views
        count = seq_len.shape[-1]
        q_lens, kv_lens = (emit.reshape(seq_len.expand((2, count)).narrow(0, row, 1), count) for row in (0, 1))
        mask = ragged_mask(emit, mask, count, q.shape[1])
        q, k, v, out = (emit.rows(view, 1, *view.shape) for view in (q, k, v, out))
        self.launch(emit, q, k, v, mask, out, q_lens=q_lens, kv_lens=kv_lens, slopes=slopes)


@unit_call()
def self_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seq_len: Tensor,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: int | None = None,
    out: Tensor | None = None,
) -> Call[Tensor]:
    """Attention within each sequence of a ragged batch [T, H, D]. seq_len is [B], or [2, B] for queries and keys."""
    return Call(RaggedAttention, q, k, v, seq_len, out=out, scale=scale, causal=causal, window=window)
