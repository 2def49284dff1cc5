"""AdapterLinear: each token's product with a small matrix of its own adapter. Only models make it."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import pad

from atb_py.kernels.lowering import Lowering
from atb_py.ops.base import checks as check
from atb_py.ops.base.op import Op, wide
from atb_py.tiling.base.platform import ceil_div
from atb_py.tiling.base.spec import Shape, TensorSpec
from atb_py.tiling.base.view import View
from atb_py.tiling.formats import PANEL, Format
from atb_py.tiling.linear.linear import LinearTiling


def panels_shape(columns: int, depth: int, step: int) -> Shape:
    return ceil_div(columns, PANEL), ceil_div(depth, step), PANEL, step


def as_panels(matrix: Tensor, step: int) -> Tensor:
    """From [columns, depth]."""
    padded = pad(matrix, (0, -matrix.shape[1] % step, 0, -len(matrix) % PANEL))
    return padded.reshape(-1, PANEL, padded.shape[1] // step, step).transpose(1, 2)


@dataclass(frozen=True)
class AdapterLinear(Op):
    """x[t] @ weight[rows[t]]^T + residual[t].

    The weight is given at the call, where the planner cannot pack it, so it comes as each adapter's panels.
    """

    inputs = ("x", "weight", "rows", "residual")
    optional = inputs[3:]
    kernel = LinearTiling

    columns: int

    def infer(
        self, x: TensorSpec, weight: TensorSpec, rows: TensorSpec, residual: TensorSpec | None
    ) -> list[TensorSpec]:
        check.floats(x=x, weight=weight, residual=residual)
        check.indices(rows=rows)
        check.shape("x", x, "tokens", "depth")
        (tokens, depth), step = x.shape, Format.holding(weight.dtype).step
        check.shape("weight", weight, "adapters", *panels_shape(self.columns, depth, step))
        check.shape("rows", rows, tokens)
        check.shape("residual", residual, tokens, self.columns)
        return [TensorSpec((tokens, self.columns), x.dtype)]

    def reference(self, x: Tensor, weight: Tensor, rows: Tensor, residual: Tensor | None) -> list[Tensor]:
        y = wide(x).new_zeros(len(x), self.columns)
        for row in rows.unique().tolist():
            matrix = weight[row].transpose(1, 2).flatten(2).flatten(0, 1)[: self.columns, : x.shape[1]]
            y[rows == row] = wide(x[rows == row]) @ wide(matrix).T
        return [y if residual is None else y + residual]

    def lower(self, emit: Lowering, x: View, weight: View, rows: View, residual: View | None, out: View) -> None:
        emit.launch(
            LinearTiling(
                x=_one_choice(emit.rows(x)),
                weight=emit.rows(weight, weight.numel),
                residual=residual and _one_choice(emit.rows(residual)),
                experts=emit.reshape(rows, rows.numel, 1),
                out=_one_choice(out),
                depth=x.shape[1],
                matrices=weight.shape[0],
                format=Format.holding(weight.dtype),
            )
        )


def _one_choice(x: View) -> View:
    """To the kernel an adapter is the one expert that a token chose. It finds tokens by the second stride."""
    return x.strided((x.shape[0], 1, x.shape[1]), (x.strides[0], x.strides[0], 1))
