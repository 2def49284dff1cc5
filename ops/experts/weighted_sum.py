"""WeightedSum: joins the results of a token's experts, or the parts of a split attention."""

from dataclasses import dataclass

import torch

from atb_py.kernels.lowering import Lowering
from atb_py.ops.base import checks as check
from atb_py.ops.base.op import Op, wide
from atb_py.tiling.base.spec import DType, TensorSpec
from atb_py.tiling.base.view import View
from atb_py.tiling.experts.weighted_sum import WeightedSumTiling


@dataclass(frozen=True)
class WeightedSum(Op):
    inputs = ("parts", "weights")
    kernel = WeightedSumTiling
    only_enqueues = True

    dtype: DType

    def infer(self, parts: TensorSpec, weights: TensorSpec) -> list[TensorSpec]:
        check.floats(parts=parts, weights=weights)
        check.shape("parts", parts, "rows", "terms", "width")
        check.shape("weights", weights, *parts.shape[:2])
        return [TensorSpec((parts.shape[0], parts.shape[2]), self.dtype)]

    def reference(self, parts: torch.Tensor, weights: torch.Tensor) -> list[torch.Tensor]:
        return [(wide(parts) * wide(weights).unsqueeze(2)).sum(1)]

    def lower(self, emit: Lowering, parts: View, weights: View, out: View) -> None:
        emit.launch(WeightedSumTiling(parts=emit.rows(parts), weights=emit.rows(weights), out=out))
