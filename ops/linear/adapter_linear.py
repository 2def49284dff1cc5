"""AdapterLinear: each token's product with a small matrix of its own adapter. Only models make it."""

from dataclasses import dataclass

from torch import Tensor

from atb_py.kernels.lowering import Lowering
from atb_py.ops.base import checks as check
from atb_py.ops.base.op import Op, wide
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.view import View
from atb_py.tiling.linear.linear import LinearTiling


@dataclass(frozen=True)
class AdapterLinear(Op):
    """x[t] @ weight[rows[t]] + residual[t].

    The weight is given at the call, and so is not packed. With the reduction as its slow axis, it is nearly a panel.
    """

    inputs = ("x", "weight", "rows", "residual")
    optional = inputs[3:]
    kernel = LinearTiling

    def infer(
        self, x: TensorSpec, weight: TensorSpec, rows: TensorSpec, residual: TensorSpec | None
    ) -> list[TensorSpec]:
        check.floats(x=x, weight=weight, residual=residual)
        check.indices(rows=rows)
        check.shape("x", x, "tokens", "depth")
        check.shape("weight", weight, "adapters", x.shape[1], "columns")
        check.shape("rows", rows, x.shape[0])
        shape = (x.shape[0], weight.shape[2])
        check.shape("residual", residual, *shape)
        return [TensorSpec(shape, x.dtype)]

    def reference(self, x: Tensor, weight: Tensor, rows: Tensor, residual: Tensor | None) -> list[Tensor]:
        y = wide(x).new_zeros(len(x), weight.shape[2])
        for row in rows.unique().tolist():
            y[rows == row] = wide(x[rows == row]) @ wide(weight[row])
        return [y if residual is None else y + residual]

    def lower(self, emit: Lowering, x: View, weight: View, rows: View, residual: View | None, out: View) -> None:
        weight = emit.rows(weight)
        adapters, depth, columns = weight.shape
        emit.launch(
            LinearTiling(
                x=_one_choice(emit.rows(x)),
                weight=weight.strided((adapters, columns, depth), (weight.strides[0], 1, weight.strides[1])),
                residual=residual and _one_choice(emit.rows(residual)),
                experts=emit.reshape(rows, rows.numel, 1),
                out=_one_choice(out),
                depth=depth,
                matrices=adapters,
            )
        )


def _one_choice(x: View) -> View:
    """To the kernel an adapter is the one expert that a token chose. It finds tokens by the second stride."""
    return x.strided((x.shape[0], 1, x.shape[1]), (x.strides[0], x.strides[0], 1))
