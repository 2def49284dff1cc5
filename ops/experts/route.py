"""Route: a mixture's choice of experts for each token."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from atb_py.errors import expect
from atb_py.kernels.lowering import Lowering
from atb_py.ops.base import checks as check
from atb_py.ops.base.call import Call, Operator, Outputs, unit_call
from atb_py.ops.base.op import Op, wide
from atb_py.ops.experts.group_topk import losing_groups
from atb_py.tiling.base.spec import DType, TensorSpec
from atb_py.tiling.experts.route import ExpertGroups, Normalizing, RouteTiling, Scores

_REPLICA_PRIME, _REPLICA_OFFSET = 100000007, 7  # ATB's own, which spread the tokens over an expert's replicas
_SCORES: dict[Scores, Callable[[Tensor], Tensor]] = {
    Scores.GIVEN: lambda logits: logits,
    Scores.SOFTMAX: lambda logits: logits.softmax(1),
    Scores.SIGMOID: Tensor.sigmoid,
}


@dataclass(frozen=True)
class Route(Op):
    """The weights are the scores of the k best experts. The bias and the groups only steer the choice.

    With a mapping, each chosen id e becomes one of the first mapping_num[e] in its row of the table.
    """

    inputs = ("logits", "bias", "mapping_num", "mapping_table")
    optional = inputs[1:]
    kernel = RouteTiling
    only_enqueues = True

    k: int
    scores: Scores = Scores.SOFTMAX
    normalizing: Normalizing = Normalizing()  # noqa: RUF009 (it is frozen)
    groups: ExpertGroups = ExpertGroups()  # noqa: RUF009 (it is frozen)
    scale: float = 1.0
    dtype: DType = DType.FLOAT32
    index_dtype: DType = DType.INT32

    @property
    def output_count(self) -> int:
        return 2

    def infer(self, *specs: Any) -> list[TensorSpec]:
        logits, bias, replica_counts, replicas = specs
        check.floats(logits=logits, bias=bias)
        check.shape("logits", logits, "tokens", "experts")
        (tokens, count), groups = logits.shape, self.groups
        expect(1 <= self.k <= count, "k", f"from 1 to the {count} experts", self.k)
        fits = count % groups.count == 0 and count >= groups.count * groups.counted
        expect(fits, "logits", f"{groups.count} equal groups of {groups.counted} or more experts", logits)
        if groups.outside == -math.inf:  # any other score may be meant to win
            kept = count // groups.count * groups.kept
            expect(self.k <= kept, "k", f"at most the {kept} experts of the kept groups", self.k)
        check.shape("bias", bias, count)
        check.indices(mapping_num=replica_counts, mapping_table=replicas)
        check.shape("mapping_num", replica_counts, count)
        check.shape("mapping_table", replicas, count, "replicas")
        expect(not replicas or replicas.shape[1] > 0, "mapping_table", "at least one column", replicas)
        return [TensorSpec((tokens, self.k), dtype) for dtype in (self.dtype, self.index_dtype)]

    def _by_logits(self, *, biased: bool) -> bool:
        """Where only the scores' order counts, the logits give it, and still differ where scores round alike."""
        return not biased and self.groups.kept == self.groups.count

    def reference(self, logits: Tensor, bias: Tensor | None, replica_counts: Any, replicas: Any) -> list[Tensor]:
        logits, groups = wide(logits), self.groups
        scores = _SCORES[self.scores](logits)
        choice = logits if self._by_logits(biased=bias is not None) else scores + (0 if bias is None else bias)
        by_group = choice.unflatten(1, (groups.count, choice.shape[1] // groups.count))
        choice = by_group.masked_fill(losing_groups(by_group, groups.kept, groups.counted), groups.outside).flatten(1)
        order = choice.argsort(dim=1, descending=True, stable=True)
        experts = order[:, : self.k]
        weights = self._normalized(scores.gather(1, experts)) * self.scale
        if replicas is None:
            return [weights, experts]
        modulus = _REPLICA_OFFSET + order[:, [groups.kept * by_group.shape[2] - 1]]
        return [
            weights,
            replicas.long()[experts, replica_counts.long()[experts] * (_REPLICA_PRIME % modulus) // modulus],
        ]

    def _normalized(self, chosen: Tensor) -> Tensor:
        total = (chosen.sum(1, keepdim=True) + self.normalizing.added).clamp(min=self.normalizing.least)
        return chosen / total if self.normalizing.on else chosen

    def lower(self, emit: Lowering, *views: Any) -> None:
        logits, bias, replica_counts, replicas, weights, experts = views
        emit.launch(
            RouteTiling(
                logits=emit.rows(logits),
                bias=emit.rows(bias),
                replica_counts=replica_counts,
                replicas=replicas,
                weights=weights,
                experts=experts,
                scores=self.scores,
                by_logits=self._by_logits(biased=bias is not None),
                normalizing=self.normalizing,
                groups=self.groups,
                scale=self.scale,
            )
        )


_SOFTMAX = {"scores": "softmax", "bias": None, "groups": 1, "kept_groups": 1, "group_top": 1, "scale": 1.0}


@unit_call(Operator("route", fixed=_SOFTMAX), Operator("route_with_scores"))
def route(
    logits: Tensor,
    k: int,
    *,
    normalize: bool = True,
    scores: str = "softmax",
    bias: Tensor | None = None,
    groups: int = 1,
    kept_groups: int = 1,
    group_top: int = 1,
    scale: float = 1.0,
    out: Outputs = None,
) -> Call[tuple[Tensor, Tensor]]:
    """From logits [T, E], each token's k best experts: their fp32 weights [T, k] and their int32 ids [T, k].

    `scores` are the "softmax" of the logits, their "sigmoid", or "given" as they are. The weights are the chosen
    scores, over their sum with `normalize`, times `scale`. The experts are ranked by score + `bias` [E], within the
    best `kept_groups` of `groups` equal groups, where a group counts its `group_top` largest. Ties go to the lower id.

    >>> atb.route(tensor([[1.0, 3.0, 6.0]]).log(), k=2, normalize=False)
    (tensor([[0.6000, 0.3000]]), tensor([[2, 1]], dtype=torch.int32))
    """
    choice = {"k": k, "groups": groups, "kept_groups": kept_groups, "group_top": group_top}
    return Call(_route, logits, bias, out=out, normalize=normalize, scores=scores, scale=scale, **choice)


def _route(normalize: bool, scores: str, scale: float, **counts: int) -> Route:
    names = [kind.name.lower() for kind in Scores]
    expect(scores in names, "scores", f"one of {names}", repr(scores))
    expect(isinstance(normalize, bool), "normalize", "True or False", repr(normalize))
    expect(isinstance(scale, int | float), "scale", "a number", repr(scale))
    for name, count in counts.items():
        expect(isinstance(count, int) and count >= 1, name, "a count of at least 1", repr(count))
    groups = ExpertGroups(counts["groups"], counts["kept_groups"], counts["group_top"])
    expect(groups.kept <= groups.count, "kept_groups", f"at most the {groups.count} groups", groups.kept)
    return Route(counts["k"], Scores[scores.upper()], Normalizing(normalize), groups, scale)
