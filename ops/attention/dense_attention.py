"""Dense attention, in the layout of torch's scaled_dot_product_attention."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from atb_py.kernels.lowering import Lowering
from atb_py.ops.attention.attending import Attending, called_scoring, operators
from atb_py.ops.base import checks as check
from atb_py.ops.base.call import Call, unit_call
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.view import View, is_unit


@dataclass(frozen=True)
class Attention(Attending):
    inputs = ("q", "k", "v", "mask", "sinks")
    optional = ("mask", "sinks")

    def infer(
        self, q: TensorSpec, k: TensorSpec, v: TensorSpec, mask: TensorSpec | None, sinks: TensorSpec | None
    ) -> list[TensorSpec]:
        check.floats(q=q, k=k, v=v)
        check.shape("q", q, "batch", "heads", "queries", "width")
        batch, heads, queries, width = q.shape
        check.shape("k", k, batch, "KV heads", "keys", width)
        check.shape("v", v, *k.shape[:3], "width")
        self.check_heads(heads, k.shape[1], mask, sinks)
        check.broadcasts("mask", mask, (batch, heads, queries, k.shape[2]))
        return [TensorSpec((batch, heads, queries, v.shape[3]), q.dtype)]

    def reference(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, sinks: Tensor | None) -> list[Tensor]:
        return [self.attend(q, k, v, mask, sinks)]

    def can_write(self, out: View) -> bool:
        return is_unit(out.strides[-1])

    def lower(
        self, emit: Lowering, q: View, k: View, v: View, mask: View | None, sinks: View | None, out: View
    ) -> None:
        if mask:
            keys = k.shape[2]
            mask = emit.rows(mask.expand((*mask.shape[:-1], keys))).expand((*q.shape[:3], keys))
        q, k, v, out = (view.permute(0, 2, 1, 3) for view in (q, k, v, out))
        self.launch(emit, q, k, v, mask, out, sinks=sinks)


def _called(**scoring: Any) -> Attention:
    return Attention(called_scoring("Attention", **scoring))


@unit_call(*operators("attention"))
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: int | None = None,
    window_after: int | None = None,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
    out: Tensor | None = None,
) -> Call[Tensor]:
    """Dense attention of q [B, H, S, D] over k and v [B, G, Sk, D]. Gives [B, H, S, D].

    A float mask is added to the scores [B, H, S, Sk]; in a boolean one, False hides.

    >>> q, kv = ones(1, 4, 5, 16), ones(1, 2, 5, 16)
    >>> atb.attention(q, kv, kv, causal=True).shape
    torch.Size([1, 4, 5, 16])
    """
    return Call(
        _called,
        q,
        k,
        v,
        mask,
        sinks,
        out=out,
        scale=scale,
        causal=causal,
        window=window,
        window_after=window_after,
        soft_cap=soft_cap,
    )
