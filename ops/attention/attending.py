"""What dense, ragged and paged attention share: their attributes, checks, reference and launch."""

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
    sqrt_distance: bool = False  # ALiBi's slopes multiply the root of a key's distance
    fast: bool = field(default=False, kw_only=True)  # only the planner sets it

    def check_heads(self, heads: int, kv_heads: int, mask: TensorSpec | None, slopes: TensorSpec | None = None) -> None:
        expect(
            kv_heads > 0 and heads > 0 and heads % kv_heads == 0,
            "k",
            f"a head count that divides {heads}",
            kv_heads,
        )
        expect(self.window is None or 0 < self.window < 2**62, "window", "a positive size, or None", self.window)
        check.dtypes([*FLOATS, DType.BOOL], mask=mask)
        check.dtypes([DType.FLOAT32], slopes=slopes)
        check.shape("slopes", slopes, heads)
        expect(not slopes or (self.causal and not mask), "slopes", "causal attention without a mask", slopes)

    def _scale(self, width: int) -> float:
        return 1 / math.sqrt(max(width, 1)) if self.scale is None else self.scale

    def attend(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        mask: torch.Tensor | None,
        slopes: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The reference, on [..., heads, length, width]."""
        k, v = (x.to(wide(q).dtype).repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
        scores = wide(q) @ k.mT * self._scale(q.shape[-1])
        if mask is not None and mask.dtype == torch.bool:
            scores = scores.masked_fill(~mask, -math.inf)
        elif mask is not None:
            scores = scores + mask if self.mask_kind == MaskKind.ADDED else scores.masked_fill(mask != 0, -math.inf)
        hidden = None
        if self.causal or self.window:
            queries, keys = scores.shape[-2:]
            behind = torch.arange(keys - queries, keys, device=q.device)[:, None] - torch.arange(keys, device=q.device)
            if slopes is not None:
                distance = behind.to(scores.dtype)
                scores = scores - slopes.abs()[:, None, None] * (distance.sqrt() if self.sqrt_distance else distance)
            hidden = (behind < 0) | (behind >= (self.window or keys))
            scores = scores.masked_fill(hidden, -math.inf)
        sees_nothing = (scores == -math.inf).all(-1, keepdim=True)
        return _weigh(scores.softmax(-1).masked_fill(sees_nothing, 0), v, hidden)

    def launch(self, emit: Lowering, q: View, k: View, v: View, mask: View | None, out: View, **others: Any) -> None:
        """The tensors are laid out as `AttentionTiling` says."""
        emit.launch(
            AttentionTiling(
                q=emit.rows(q),
                k=emit.rows(k),
                v=emit.rows(v),
                mask=mask,
                out=out,
                scale=self._scale(q.shape[-1]),
                causal=self.causal or bool(self.window),
                window=self.window or 0,
                mask_kind=MaskKind.ZERO_HIDES if mask and mask.dtype == DType.BOOL else self.mask_kind,
                sqrt_distance=self.sqrt_distance,
                fast=self.fast,
                **others,
            )
        )


def _weigh(weights: torch.Tensor, v: torch.Tensor, hidden: torch.Tensor | None) -> torch.Tensor:
    """A zero weight does not cancel a NaN, which must not reach the queries that stand before it."""
    if hidden is None or v.isfinite().all():
        return weights @ v
    rows = [weights[..., [i], :][..., ~unseen] @ v[..., ~unseen, :] for i, unseen in enumerate(hidden)]
    return torch.cat(rows, -2) if rows else weights @ v


def check_ragged_mask(mask: TensorSpec | None, sequences: int, heads: int) -> None:
    """A mask for sequences of several lengths is [sequences, heads, queries, keys]; each uses its top left."""
    if mask:
        check.shape("mask", mask, "sequences", "heads", "queries", "keys")
        check.broadcasts("mask", mask, (sequences, heads, *mask.shape[2:]))


def ragged_mask(emit: Lowering, mask: View | None, sequences: int, heads: int) -> View | None:
    return mask and emit.rows(mask).expand((sequences, heads, *mask.shape[2:]))


def mask_of(mask: torch.Tensor | None, sequence: int, queries: slice, keys: slice) -> torch.Tensor | None:
    """One sequence's part of a ragged mask."""
    return None if mask is None else mask[sequence % len(mask), :, queries, keys]
