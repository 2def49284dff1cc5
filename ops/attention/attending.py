"""What every attention shares: its attributes, checks, reference and launch."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch

from atb_py.errors import expect
from atb_py.kernels.lowering import Lowering
from atb_py.ops.base import checks as check
from atb_py.ops.base.op import Op, wide
from atb_py.tiling.attention.attention import AttentionTiling, MaskKind
from atb_py.tiling.base.spec import FLOATS, DType, TensorSpec
from atb_py.tiling.base.view import View


@dataclass(frozen=True)
class Attending(Op):
    kernel = AttentionTiling

    scale: float | None  # None for 1 / sqrt(width)
    causal: bool  # the last query stands at the last key
    window: int | None  # a query sees only this many keys, up to its own; implies causal
    mask_kind: MaskKind = MaskKind.ADDED  # of a float mask; in a boolean one, False hides
    fast: bool = field(default=False, kw_only=True)  # only the planner sets it

    def check_heads(self, heads: int, kv_heads: int, mask: TensorSpec | None) -> None:
        expect(
            kv_heads > 0 and heads > 0 and heads % kv_heads == 0,
            "k",
            f"a head count that divides {heads}",
            kv_heads,
        )
        expect(self.window is None or 0 < self.window < 2**62, "window", "a positive size, or None", self.window)
        check.dtypes([*FLOATS, DType.BOOL], mask=mask)

    def _scale(self, width: int) -> float:
        return 1 / math.sqrt(max(width, 1)) if self.scale is None else self.scale

    def attend(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
        """The reference, on [..., heads, length, width]."""
        scores = self.with_mask(wide(q) @ for_each_head(k, wide(q)).mT * self._scale(q.shape[-1]), mask)
        hidden = self.hidden(distances(scores)) if self.causal or self.window else None
        scores = scores if hidden is None else scores.masked_fill(hidden, -math.inf)
        sees_nothing = (scores == -math.inf).all(-1, keepdim=True)
        return weigh(scores.softmax(-1).masked_fill(sees_nothing, 0), for_each_head(v, scores), hidden)

    def with_mask(self, scores: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
        if mask is None:
            return scores
        if mask.dtype == torch.bool:
            return scores.masked_fill(~mask, -math.inf)
        return scores + mask if self.mask_kind == MaskKind.ADDED else scores.masked_fill(mask != 0, -math.inf)

    def hidden(self, behind: torch.Tensor) -> torch.Tensor:
        """What causality and the window hide, of keys that lie so far behind their queries."""
        return (behind < 0) | (behind >= self.window) if self.window else behind < 0

    def launch(self, emit: Lowering, q: View, k: View, v: View, mask: View | None, out: View, **others: Any) -> None:
        """The tensors are laid out as `AttentionTiling` says."""
        emit.launch(
            AttentionTiling(
                q=emit.rows(q),
                k=emit.rows(k),
                v=emit.rows(v),
                mask=mask,
                out=out,
                scale=self._scale(q.shape[-1] + (rope.shape[-1] if (rope := others.get("q_rope")) else 0)),
                causal=self.causal or bool(self.window),
                window=self.window or 0,
                mask_kind=MaskKind.ZERO_HIDES if mask and mask.dtype == DType.BOOL else self.mask_kind,
                fast=self.fast,
                **others,
            )
        )


def for_each_head(x: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Keys or values, with the heads and the dtype of `like`."""
    return x.to(like.dtype).repeat_interleave(like.shape[-3] // x.shape[-3], -3)


def distances(scores: torch.Tensor) -> torch.Tensor:
    """How far each key lies behind each query, where the last query stands at the last key."""
    queries, keys = scores.shape[-2:]
    return torch.arange(keys - queries, keys, device=scores.device)[:, None] - torch.arange(keys, device=scores.device)


def weigh(weights: torch.Tensor, v: torch.Tensor, hidden: torch.Tensor | None) -> torch.Tensor:
    """A zero weight does not cancel a NaN, which must not reach the queries that stand before it."""
    if hidden is None or v.isfinite().all():
        return weights @ v
    rows = [weights[..., [i], :][..., ~unseen] @ v[..., ~unseen, :] for i, unseen in enumerate(hidden)]
    return torch.cat(rows, -2) if rows else weights @ v
