"""Route: a mixture's choice of experts for each token."""

from dataclasses import dataclass

from torch import Tensor

from atb_py.errors import expect
from atb_py.kernels.lowering import Lowering
from atb_py.ops.base import checks as check
from atb_py.ops.base.call import Call, Outputs, unit_call
from atb_py.ops.base.op import Op, wide
from atb_py.tiling.base.spec import DType, TensorSpec
from atb_py.tiling.base.view import View
from atb_py.tiling.experts.route import RouteTiling


@dataclass(frozen=True)
class Route(Op):
    inputs = ("logits",)
    kernel = RouteTiling

    k: int
    normalize: bool

    @property
    def output_count(self) -> int:
        return 2

    def infer(self, logits: TensorSpec) -> list[TensorSpec]:
        check.floats(logits=logits)
        check.shape("logits", logits, "tokens", "experts")
        tokens, count = logits.shape
        expect(1 <= self.k <= count, "k", f"from 1 to the {count} experts", self.k)
        return [TensorSpec((tokens, self.k), dtype) for dtype in (DType.FLOAT32, DType.INT32)]

    def reference(self, logits: Tensor) -> list[Tensor]:
        scores, experts = wide(logits).sort(dim=1, descending=True, stable=True)
        rivals = scores[:, : self.k] if self.normalize else scores
        return [rivals.softmax(1)[:, : self.k], experts[:, : self.k]]

    def lower(self, emit: Lowering, logits: View, weights: View, experts: View) -> None:
        emit.launch(RouteTiling(logits=emit.rows(logits), weights=weights, experts=experts, normalize=self.normalize))


@unit_call()
def route(logits: Tensor, k: int, *, normalize: bool = True, out: Outputs = None) -> Call[tuple[Tensor, Tensor]]:
    """From logits [T, E], each token's k best experts: their fp32 weights [T, k] and their int32 ids [T, k].

    The weights are a softmax over the chosen k, or over all E without `normalize`. Ties go to the lower id.
    """
    return Call(Route, logits, out=out, k=k, normalize=normalize)
