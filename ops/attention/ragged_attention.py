"""Attention over a ragged batch of sequences, without a cache."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from torch import Tensor

from atb_py.kernels.lowering import Lowering
from atb_py.ops.attention.attending import called_scoring, operators
from atb_py.ops.attention.sequence_attention import Keys, Modes, SequenceAttention
from atb_py.ops.base import checks as check
from atb_py.ops.base.call import Call, unit_call
from atb_py.tiling.base.spec import TensorSpec


@dataclass(frozen=True, kw_only=True)
class RaggedAttention(SequenceAttention):
    """seq_len is [sequences], or [2, sequences] for the queries' lengths and the keys'."""

    inputs = ("q", "k", "v", "seq_len", *Modes._fields)
    optional = Modes._fields

    padded_keys: bool = False  # k and v are [sequences, keys, KV heads, width]

    @property
    def name(self) -> str:
        return "SelfAttention"

    def infer(self, *specs: Any) -> list[TensorSpec]:
        q, k, v, seq_len, *modes = specs
        check.indices(seq_len=seq_len)
        self.check_queries(q)
        check.shape("seq_len", seq_len, *((2, "sequences") if seq_len.rank == 2 else ("sequences",)))
        sequences = seq_len.shape[-1]
        if self.padded_queries:
            check.shape("q", q, sequences, *q.shape[1:])
        rows = (sequences, "keys") if self.padded_keys else ("keys" if seq_len.rank == 2 else q.shape[0],)
        check.shape("k", k, *rows, "KV heads", q.shape[-1])
        check.shape("v", v, *k.shape[:-1], "width")
        return self.results(q, k, v, Modes(*modes), sequences)

    def reference(self, *tensors: Any) -> list[Tensor]:
        q, k, v, seq_len, *modes = tensors
        counts, lengths = seq_len.expand(2, -1).tolist()
        starts = [0, *accumulate(lengths)]

        def keys_of(s: int) -> list[Keys]:
            return [Keys((s, slice(lengths[s])) if self.padded_keys else slice(*starts[s : s + 2]), 0, lengths[s])]

        return self.attend_each(q, k, v, Modes(*modes), counts, keys_of)

    def lower(self, emit: Lowering, *views: Any) -> None:
        q, k, v, seq_len, *rest = views
        count = seq_len.shape[-1]
        q_lens, kv_lens = (emit.reshape(seq_len.expand((2, count)).narrow(0, row, 1), count) for row in (0, 1))
        k, v = (x if self.padded_keys else emit.reshape(x, 1, *x.shape) for x in (k, v))
        self.launch_modes(emit, q, k, v, rest, count, q_lens=q_lens, kv_lens=kv_lens, padded_keys=self.padded_keys)


def _called(**scoring: Any) -> RaggedAttention:
    return RaggedAttention(called_scoring("SelfAttention", **scoring))


@unit_call(*operators("self_attention"))
def self_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seq_len: Tensor,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: int | None = None,
    window_after: int | None = None,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
    out: Tensor | None = None,
) -> Call[Tensor]:
    """Attention within each sequence of a ragged batch [T, H, D]. seq_len is [B], or [2, B] for queries and keys.

    >>> q, kv = ones(5, 4, 16), ones(5, 2, 16)
    >>> atb.self_attention(q, kv, kv, tensor([3, 2]), causal=True).shape
    torch.Size([5, 4, 16])
    """
    return Call(
        _called,
        q,
        k,
        v,
        seq_len,
        sinks,
        out=out,
        scale=scale,
        causal=causal,
        window=window,
        window_after=window_after,
        soft_cap=soft_cap,
    )
