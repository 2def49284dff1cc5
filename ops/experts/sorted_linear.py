"""The product of rows that are sorted by expert, as ATB's grouped operations take them."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from atb_py.kernels.lowering import Lowering
from atb_py.ops.base import checks as check
from atb_py.ops.base.op import Composed, Emitter, Op, Value
from atb_py.ops.experts.grouped_linear import GroupedLinear
from atb_py.ops.linear.int8_linear import Int8Linear
from atb_py.ops.movement.row_owners import RowOwners
from atb_py.ops.movement.views import reshaped
from atb_py.tiling.base.spec import DType, TensorSpec
from atb_py.tiling.base.view import View
from atb_py.tiling.linear.linear import LinearTiling


def experts_of_rows(emit: Emitter, name: str, ends: Value, weight: Value, rows: int) -> Any:
    """[rows], from where each expert's rows end."""
    check.shape(name, ends.spec, weight.shape[0])
    return emit(RowOwners(rows, by_ends=True), ends)[0]


@dataclass(frozen=True)
class SortedLinear(Composed):
    """x [rows, k] by weight [experts, n, k], in floats or in int8 with scales."""

    inputs = ("x", "weight", "experts", "scales", "row_scales")
    optional = ("scales", "row_scales")

    dtype: DType

    def compose(self, emit: Emitter, x: Value, weight: Value, experts: Value, *scales: Value | None) -> list[Value]:
        if scales[0]:
            return emit(GroupedInt8Linear(self.dtype), x, weight, experts, *scales)
        [y] = emit(GroupedLinear(dtype=self.dtype), x, weight, reshaped(emit, experts, *experts.shape, 1))
        return [reshaped(emit, y, y.shape[0], y.shape[2])]


@dataclass(frozen=True)
class GroupedInt8Linear(Op):
    """Int8Linear, where each row has the weight and the scales of its expert."""

    inputs = ("x", "weight", "experts", "scales", "row_scales")
    kernel = LinearTiling

    dtype: DType

    def infer(self, *specs: Any) -> list[TensorSpec]:
        x, weight, experts, scales, row_scales = specs
        check.shape("x", x, *experts.shape, "depth")
        check.shape("the weight's scales", scales, *weight.shape[:2])
        check.shape("the rows' scales", row_scales, *experts.shape)
        one, own_scales = TensorSpec(weight.shape[1:], weight.dtype), TensorSpec(scales.shape[1:], scales.dtype)
        return Int8Linear(self.dtype).infer(x, one, None, own_scales, row_scales)

    def reference(self, x: Tensor, weight: Tensor, experts: Tensor, scales: Tensor, row_scales: Tensor) -> list[Tensor]:
        y = row_scales.new_zeros(len(x), weight.shape[1])
        for e in experts.unique().tolist():
            own = experts == e
            y[own] = (
                Int8Linear(self.dtype).reference(x[own], weight[e], None, scales[e], row_scales[own])[0].to(y.dtype)
            )
        return [y]

    def lower(self, emit: Lowering, *views: View) -> None:
        x, weight, experts, scales, row_scales, out = views
        emit.launch(
            LinearTiling(
                x=emit.rows(x, 1, *x.shape),
                weight=emit.rows(weight),
                scales=emit.rows(scales),
                row_scales=emit.reshape(row_scales, 1, *row_scales.shape),
                experts=emit.reshape(experts, 1, *experts.shape),
                out=emit.rows(out, 1, *out.shape),
                depth=x.shape[1],
                matrices=weight.shape[0],
            )
        )
