"""Attention over a paged cache of latents, each of which is every head's key and, in its first columns, its value."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from atb_py.errors import expect
from atb_py.ops.attention.attending import scoring_of
from atb_py.ops.attention.paged_attention import PagedAttention
from atb_py.ops.attention.sequence_attention import Modes
from atb_py.ops.base import checks as check
from atb_py.ops.base.call import Call, unit_call
from atb_py.ops.base.op import Composed, Emitter, Value
from atb_py.ops.movement.slice import Narrow


@dataclass(frozen=True)
class LatentAttention(Composed):
    inputs = ("q", "cache", "block_table", "seq_lens", "query_start_loc")
    optional = ("query_start_loc",)

    value_width: int
    scale: float
    window: int | None

    def compose(self, emit: Emitter, *inputs: Any) -> list[Value]:
        q, cache, block_table, seq_lens, starts = inputs
        check.floats(q=q.spec, cache=cache.spec)
        check.shape("q", q.spec, "tokens", "heads", "width")
        width = q.shape[2]
        check.shape("cache", cache.spec, "blocks", "block size", 1, width)
        expect(0 < self.value_width <= width, "value_width", f"from 1 to the latent's {width}", self.value_width)
        attention = PagedAttention(scoring_of(self.scale, True, self.window))
        [values] = emit(Narrow(3, 0, self.value_width), cache)
        return emit(attention, q, cache, values, block_table, seq_lens, None, starts, *Modes())


@unit_call()
def latent_attention(
    q: Tensor,
    cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    *,
    value_width: int,
    scale: float,
    query_start_loc: Tensor | None = None,
    window: int | None = None,
    out: Tensor | None = None,
) -> Call[Tensor]:
    """Causal attention of q [T, H, D] over a paged cache [blocks, block size, 1, D] that all heads share.

    The values are the cache's first `value_width` columns, so the result is [T, H, value_width]. The other arguments
    are those of `paged_attention`.

    >>> q, cache = ones(1, 4, 24), ones(3, 16, 1, 24)
    >>> atb.latent_attention(q, cache, tensor([[2, 0]]), tensor([20]), value_width=16, scale=0.2).shape
    torch.Size([1, 4, 16])
    """
    tensors = (q, cache, block_table, seq_lens, query_start_loc)
    return Call(LatentAttention, *tensors, out=out, value_width=value_width, scale=scale, window=window)
