"""GroupedMatmulWithRouting: the experts' products, from tokens to rows in Gating's order, or back."""

from dataclasses import dataclass
from typing import Any

from atb_py.errors import expect
from atb_py.ops.base import checks as check
from atb_py.ops.base.enums import AclDataType, float_dtype_of
from atb_py.ops.base.op import Composed, Emitter, Value
from atb_py.ops.base.param import Binding, Choice, Param
from atb_py.ops.experts.sorted_linear import SortedLinear, experts_of_rows
from atb_py.ops.movement.gather import Gather
from atb_py.ops.movement.scatter_rows import SumRows
from atb_py.ops.movement.slice import Narrow
from atb_py.ops.movement.transpose import Transpose
from atb_py.tiling.base.spec import DType


class GroupedMatmulWithRoutingParam(Param):
    """x, weight [E, n, k], cum_sum [E], token_index [T * top_k], {weight_scale [E, n], x_scale} -> one tensor.

    Row r belongs to the expert that cum_sum gives it, and to token token_index[r]. UP takes x [T, k], and gives each
    row's product, [T * top_k, n]. DOWN takes x [T * top_k, k], and gives each token's sum of them, [T, n].
    With `out_data_type`, x and the weight are int8, and x_scale has a value for each row of x.

    >>> up, weight = atb.Operation(atb.GroupedMatmulWithRoutingParam(top_k=2)), ones(3, 16, 8)
    >>> up.forward([ones(2, 8), weight, tensor([2, 3, 4]), tensor([0, 1, 1, 0])])[0].shape
    torch.Size([4, 16])
    """

    class GroupedMatmulType(Choice):
        GROUPED_MATMUL_UP = 0
        GROUPED_MATMUL_DOWN = 1

    transpose_b: bool = True
    top_k: int = 0
    grouped_matmul_type: GroupedMatmulType = GroupedMatmulType.GROUPED_MATMUL_UP
    out_data_type: AclDataType = AclDataType.ACL_DT_UNDEFINED

    def _bind(self) -> Binding:
        expect(self.top_k >= 1, "top_k", "at least 1", self.top_k)
        int8 = self.out_data_type != AclDataType.ACL_DT_UNDEFINED
        dtype = float_dtype_of("out_data_type", self.out_data_type) if int8 else None
        op = GroupedMatmulWithRouting(self.transpose_b, self.top_k, bool(self.grouped_matmul_type), dtype)
        return Binding(op, op.inputs if int8 else op.inputs[:4])


@dataclass(frozen=True)
class GroupedMatmulWithRouting(Composed):
    inputs = ("x", "weight", "cum_sum", "token_index", "weight_scale", "x_scale")
    optional = inputs[4:]

    transpose_b: bool
    choices: int
    down: bool
    dtype: DType | None  # of the result, if the operands are int8

    def compose(self, emit: Emitter, *inputs: Any) -> list[Value]:
        x, weight, ends, tokens, weight_scale, x_scale = inputs
        check.shape("weight", weight.spec, "experts", *("nk" if self.transpose_b else "kn"))
        expect(weight.shape[0] > 0, "weight", "at least one expert", weight.spec)
        [weight] = [weight] if self.transpose_b else emit(Transpose((0, 2, 1)), weight)
        check.shape("x", x.spec, "rows", weight.shape[2])
        check.shape("x_scale", x_scale and x_scale.spec, x.shape[0])
        rows = x.shape[0] if self.down else x.shape[0] * self.choices
        expect(rows % self.choices == 0, "x", f"top_k = {self.choices} rows for each token", x.spec)
        check.indices(token_index=tokens.spec)
        check.shape("token_index", tokens.spec, rows)
        experts, dtype = experts_of_rows(emit, "cum_sum", ends, weight, rows), self.dtype or x.dtype
        if not self.down:
            x, x_scale = (value and emit(Gather(), value, tokens)[0] for value in (x, x_scale))
            return emit(SortedLinear(dtype), x, weight, experts, weight_scale, x_scale)
        [parts] = emit(SortedLinear(DType.FLOAT32), x, weight, experts, weight_scale, x_scale)
        return emit(SumRows(rows // self.choices, dtype), parts, tokens, *emit(Narrow(0, weight.shape[0] - 1, 1), ends))
