"""What every attention shares: its scoring, checks, reference and launch."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, Self

import torch
from pydantic import validate_call

from atb_py.errors import expect, naming
from atb_py.kernels.lowering import Lowering
from atb_py.ops.base import checks as check
from atb_py.ops.base.call import Operator
from atb_py.ops.base.op import Op, wide
from atb_py.ops.base.param import validating
from atb_py.tiling.attention.attention import AttentionTiling
from atb_py.tiling.attention.scoring import MaskKind, Scoring
from atb_py.tiling.base.spec import FLOATS, DType, TensorSpec
from atb_py.tiling.base.view import View, can_equate


def scoring_of(
    scale: float | None,
    causal: bool,
    window: int | None = None,
    window_after: int | None = None,
    soft_cap: float | None = None,
) -> Scoring:
    """From a user's arguments, where a window alone implies causality."""
    expect(window is None or 0 < window < 2**62, "window", "a positive size, or None", window)
    expect(window_after is None or 0 <= window_after < 2**62, "window_after", "a count of keys, or None", window_after)
    expect(not (causal and window_after), "window_after", "None or 0, unless causal is False", window_after)
    expect(soft_cap is None or 1e-30 <= soft_cap <= 1e30, "soft_cap", "a number from 1e-30 to 1e30, or None", soft_cap)
    ends = causal or window is not None or window_after is not None
    return Scoring(scale, ends, window or 0, window_after or 0, soft_cap=soft_cap or 0.0)


@cache
def _typed_scoring_of() -> Callable[..., Scoring]:
    return validate_call(scoring_of)


def called_scoring(op_name: str, **arguments: Any) -> Scoring:
    """From the arguments of a unit call, whose types are not checked yet."""
    with validating(op_name), naming(op_name):
        return _typed_scoring_of()(**arguments)


def operators(name: str) -> tuple[Operator, Operator]:
    """A released torch operator keeps its schema, so a second one takes the whole scoring."""
    return Operator(name, fixed=dict.fromkeys(("window_after", "soft_cap", "sinks"))), Operator(f"scored_{name}")


@dataclass(frozen=True)
class Attending(Op):
    kernel = AttentionTiling

    scoring: Scoring
    fast: bool = field(default=False, kw_only=True)  # only the planner sets it

    def rescored(self, **changes: Any) -> Self:
        return replace(self, scoring=replace(self.scoring, **changes))

    def check_heads(self, heads: int, kv_heads: int, mask: TensorSpec | None, sinks: TensorSpec | None) -> None:
        expect(
            kv_heads > 0 and heads > 0 and heads % kv_heads == 0,
            "k",
            f"a head count that divides {heads}",
            kv_heads,
        )
        check.dtypes([*FLOATS, DType.BOOL], mask=mask)
        check.floats(sinks=sinks)
        check.shape("sinks", sinks, heads)

    def scale(self, width: int) -> float:
        return 1 / math.sqrt(max(width, 1)) if self.scoring.scale is None else self.scoring.scale

    def attend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None, sinks: torch.Tensor | None
    ) -> torch.Tensor:
        """The reference, on [..., heads, length, width]."""
        scores = self.with_mask(self.capped(wide(q) @ for_each_head(k, wide(q)).mT * self.scale(q.shape[-1])), mask)
        hidden = self.hidden(distances(scores)) if self.scoring.causal else None
        scores = scores if hidden is None else scores.masked_fill(hidden, -math.inf)
        sees_nothing = (scores == -math.inf).all(-1, keepdim=True)
        weights = scores.softmax(-1)
        if sinks is not None:
            weights = weights * left_by_sinks(scores.logsumexp(-1, keepdim=True), sinks)
        return weigh(weights.masked_fill(sees_nothing, 0), for_each_head(v, scores), hidden)

    def capped(self, scores: torch.Tensor) -> torch.Tensor:
        cap = self.scoring.soft_cap
        return cap * (scores / cap).tanh() if cap else scores

    def with_mask(self, scores: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
        if mask is None:
            return scores
        if mask.dtype == torch.bool:
            return scores.masked_fill(~mask, -math.inf)
        return scores + mask if self.scoring.mask_kind == MaskKind.ADDED else scores.masked_fill(mask != 0, -math.inf)

    def hidden(self, behind: torch.Tensor) -> torch.Tensor:
        """What causality and the window hide, of keys that lie so far behind their queries."""
        later = behind < -self.scoring.window_after
        return later | (behind >= self.scoring.window) if self.scoring.window else later

    def launch(self, emit: Lowering, q: View, k: View, v: View, mask: View | None, out: View, **others: Any) -> None:
        """The tensors are laid out as `AttentionTiling` says."""
        scale = self.scale(q.shape[-1] + (rope.shape[-1] if (rope := others.get("q_rope")) else 0))
        kind = MaskKind.ZERO_HIDES if mask and mask.dtype == DType.BOOL else self.scoring.mask_kind
        emit.launch(
            AttentionTiling(
                q=emit.rows(q),
                k=emit.rows(k),
                v=emit.rows(v),
                mask=mask,
                out=out,
                scoring=replace(self.scoring, scale=scale, mask_kind=kind),
                values_in_keys=_begins(k, v),
                fast=self.fast,
                **others,
            )
        )


def _begins(whole: View, part: View) -> bool:
    """Whether `part` is the first columns of `whole`."""
    places = zip((whole.offset, *whole.strides), (part.offset, *part.strides), strict=False)
    same_rows = whole.buffer == part.buffer and whole.dtype == part.dtype and all(can_equate(*pair) for pair in places)
    return same_rows and part.shape[-1] <= whole.shape[-1]


def for_each_head(x: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Keys or values, with the heads and the dtype of `like`."""
    return x.to(like.dtype).repeat_interleave(like.shape[-3] // x.shape[-3], -3)


def left_by_sinks(lse: torch.Tensor, sinks: torch.Tensor) -> torch.Tensor:
    """The share of a softmax that goes to the keys, from their log-sum-exp [..., heads, queries, 1]."""
    return (lse - sinks.to(lse.dtype)[:, None, None]).sigmoid()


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
