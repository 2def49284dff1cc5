"""Route: a mixture's choice of experts for each token."""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from atb_py.errors import expect
from atb_py.kernels.lowering import Lowering
from atb_py.ops.base import checks as check
from atb_py.ops.base.call import Call, Outputs, unit_call
from atb_py.ops.base.op import Op, wide
from atb_py.ops.experts.group_topk import losing_groups
from atb_py.tiling.base.spec import DType, TensorSpec
from atb_py.tiling.experts.route import ExpertGroups, RouteTiling

_REPLICA_PRIME, _REPLICA_OFFSET = 100000007, 7  # ATB's own, which spread the tokens over an expert's replicas


@dataclass(frozen=True)
class Route(Op):
    """The weights are shares of a softmax, or sigmoids. The bias and the groups only steer the choice.

    With a mapping, each chosen id e becomes one of the first mapping_num[e] in its row of the table.
    """

    inputs = ("logits", "bias", "mapping_num", "mapping_table")
    optional = inputs[1:]
    kernel = RouteTiling

    k: int
    normalize: bool  # over the chosen experts
    by_sigmoid: bool = False
    groups: ExpertGroups = ExpertGroups()  # noqa: RUF009 (it is frozen)
    scale: float = 1.0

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
        # The softmax is taken against the first choice, which must therefore have the largest logit.
        plain = not bias and groups.counted == 1 and groups.outside == -math.inf
        expect(self.by_sigmoid or plain, "a softmax", "no bias, and groups that count their largest", groups)
        check.shape("bias", bias, count)
        check.indices(mapping_num=replica_counts, mapping_table=replicas)
        check.shape("mapping_num", replica_counts, count)
        check.shape("mapping_table", replicas, count, "replicas")
        expect(not replicas or replicas.shape[1] > 0, "mapping_table", "at least one column", replicas)
        return [TensorSpec((tokens, self.k), dtype) for dtype in (DType.FLOAT32, DType.INT32)]

    def reference(self, logits: Tensor, bias: Tensor | None, replica_counts: Any, replicas: Any) -> list[Tensor]:
        logits, groups = wide(logits), self.groups
        scores = (logits.sigmoid() if self.by_sigmoid else logits) + (0 if bias is None else bias)
        by_group = scores.unflatten(1, (groups.count, scores.shape[1] // groups.count))
        scores = by_group.masked_fill(losing_groups(by_group, groups.kept, groups.counted), groups.outside).flatten(1)
        order = scores.argsort(dim=1, descending=True, stable=True)
        experts = order[:, : self.k]
        weights = self._weights(logits, experts) * self.scale
        if replicas is None:
            return [weights, experts]
        modulus = _REPLICA_OFFSET + order[:, [groups.kept * by_group.shape[2] - 1]]
        return [
            weights,
            replicas.long()[experts, replica_counts.long()[experts] * (_REPLICA_PRIME % modulus) // modulus],
        ]

    def _weights(self, logits: Tensor, experts: Tensor) -> Tensor:
        chosen = logits.gather(1, experts)
        if self.by_sigmoid:
            return chosen.sigmoid() / (chosen.sigmoid().sum(1, keepdim=True) if self.normalize else 1)
        return chosen.softmax(1) if self.normalize else logits.softmax(1).gather(1, experts)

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
                normalize=self.normalize,
                by_sigmoid=self.by_sigmoid,
                groups=self.groups,
                scale=self.scale,
            )
        )


@unit_call()
def route(logits: Tensor, k: int, *, normalize: bool = True, out: Outputs = None) -> Call[tuple[Tensor, Tensor]]:
    """From logits [T, E], each token's k best experts: their fp32 weights [T, k] and their int32 ids [T, k].

    The weights are a softmax over the chosen k, or over all E without `normalize`. Ties go to the lower id.
    """
    return Call(Route, logits, out=out, k=k, normalize=normalize)
