"""GroupedLinear: each token's product with the weights of the experts that it chose."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from atb_py.errors import expect
from atb_py.kernels.lowering import Lowering
from atb_py.ops.base import checks as check
from atb_py.ops.base.call import Call, unit_call
from atb_py.ops.base.op import Composed, Emitter, Op, Value, wide
from atb_py.ops.experts.weighted_sum import WeightedSum
from atb_py.tiling.base.spec import DType, TensorSpec
from atb_py.tiling.base.view import View
from atb_py.tiling.elementwise.elementwise import SILU, Instruction
from atb_py.tiling.linear.linear import LinearTiling


@dataclass(frozen=True)
class GroupedLinear(Op):
    inputs = ("x", "weight", "experts")
    kernel = LinearTiling

    swiglu: bool = False
    dtype: DType | None = None  # by default x's

    @property
    def activation(self) -> tuple[Instruction, ...]:
        return SILU if self.swiglu else ()

    @property
    def gated(self) -> bool:
        return self.swiglu

    def infer(self, x: TensorSpec, weight: TensorSpec, experts: TensorSpec) -> list[TensorSpec]:
        check.floats(x=x, weight=weight)
        check.indices(experts=experts)
        check.shape("experts", experts, "tokens", "choices")
        check.shape("weight", weight, "experts", "columns", "depth")
        _, rows, depth = weight.shape
        check.shape("x", x, *experts.shape[: 2 if x.rank == 3 else 1], depth)
        expect(not self.swiglu or rows % 2 == 0, "weight", "as many rows for up as for the gate", weight)
        return [TensorSpec((*experts.shape, rows // (1 + self.swiglu)), self.dtype or x.dtype)]

    def reference(self, x: Tensor, weight: Tensor, experts: Tensor) -> list[Tensor]:
        x, experts = wide(x if x.dim() == 3 else x.unsqueeze(1)).expand(*experts.shape, -1), experts.long()
        y = x.new_zeros(*experts.shape, weight.shape[1])
        for expert in experts.unique().tolist():
            if 0 <= expert < len(weight):
                chose = experts == expert
                y[chose] = x[chose] @ wide(weight[expert]).T
        half = y.shape[2] // 2
        return [torch.nn.functional.silu(y[..., :half]) * y[..., half:] if self.swiglu else y]

    def lower(self, emit: Lowering, x: View, weight: View, experts: View, out: View) -> None:
        emit.launch(
            LinearTiling(
                x=for_each_choice(emit, x, experts),
                weight=emit.rows(weight),
                experts=experts,
                out=out,
                depth=weight.shape[2],
                matrices=weight.shape[0],
                activation=self.activation,
                gated=self.gated,
            )
        )


@dataclass(frozen=True)
class MixedLinear(Composed):
    """GroupedLinear, then the weighted sum over each token's choices. The terms stay in fp32."""

    inputs = ("x", "weight", "experts", "weights")

    swiglu: bool = False

    def compose(self, emit: Emitter, x: Value, weight: Value, experts: Value, weights: Value) -> list[Any]:
        [parts] = emit(GroupedLinear(self.swiglu, DType.FLOAT32), x, weight, experts)
        return emit(WeightedSum(x.dtype), parts, weights)


def for_each_choice(emit: Lowering, x: View, experts: View) -> View:
    """A token's one row serves all of its choices, by a stride of zero."""
    x = emit.rows(x)
    return x if x.rank == 3 else x.strided((*experts.shape, x.shape[1]), (x.strides[0], 0, 1))


@unit_call()
def grouped_linear(
    x: Tensor,
    weight: Tensor,
    experts: Tensor,
    weights: Tensor | None = None,
    *,
    swiglu: bool = False,
    out: Tensor | None = None,
) -> Call[Tensor]:
    """y[t, c] = x[t] @ weight[experts[t, c]]^T, for weight [E, N, D] and experts [T, k]. Gives [T, k, N].

    x is [T, D], or [T, k, D] with a row for each choice. With `swiglu` an expert's rows are its gate and then its
    up, and N halves. Given `weights` [T, k], gives the weighted sum over the choices, [T, N].
    """
    if weights is None:
        return Call(GroupedLinear, x, weight, experts, out=out, swiglu=swiglu)
    return Call(MixedLinear, x, weight, experts, weights, out=out, swiglu=swiglu)
