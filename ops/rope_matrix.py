"""RopeMatrix: a rotary embedding whose shuffle is given as a matrix."""

from dataclasses import dataclass

from torch import Tensor

from atb_py.extend.op import Binding, Call, Lowering, Op, Param, View, checks, expect, unit_call, wide
from atb_py.extend.tiling import TensorSpec
from atb_py.tiling.rope_matrix import RopeMatrixTiling


class RopeMatrixParam(Param):
    """x [B, N, S, D], y [D, D], sin and cos [1, 1, S, D] or [S, D] -> x * cos + (x @ y) * sin.

    >>> x, y = tensor([[[[1.0, 2.0]]]]), tensor([[0.0, 1.0], [-1.0, 0.0]])
    >>> atb.Operation(atb.RopeMatrixParam()).forward([x, y, ones(1, 2), zeros(1, 2)])  # a quarter turn
    [tensor([[[[-2.,  1.]]]])]
    """

    def _bind(self) -> Binding:
        return Binding(RopeMatrix(), RopeMatrix.inputs)


@dataclass(frozen=True)
class RopeMatrix(Op):
    inputs = ("x", "y", "sin", "cos")
    kernel = RopeMatrixTiling

    def infer(self, x: TensorSpec, y: TensorSpec, sin: TensorSpec, cos: TensorSpec) -> list[TensorSpec]:
        checks.floats(x=x, y=y, sin=sin, cos=cos)
        expect(2 <= x.rank <= 4, "x", "shape [batch, heads, positions, width], or its last 2 or 3 axes", x)
        width = x.shape[-1]
        expect(width % 2 == 0, "x", "an even width", x)
        checks.shape("y", y, width, width)
        for name, table in (("sin", sin), ("cos", cos)):
            expect(table.shape[-1:] == (width,), name, f"width {width}", table)
            checks.broadcasts(name, table, (1,) * (4 - x.rank) + x.shape)
        return [x]

    def reference(self, x: Tensor, y: Tensor, sin: Tensor, cos: Tensor) -> list[Tensor]:
        return [(wide(x) * cos + (wide(x) @ wide(y)) * sin).reshape(x.shape)]

    def lower(self, emit: Lowering, x: View, y: View, sin: View, cos: View, out: View) -> None:
        shape = (1,) * (4 - x.rank) + x.shape
        x, sin, cos, out = (emit.rows(view).expand(shape) for view in (x, sin, cos, out))
        emit.launch(RopeMatrixTiling(x=x, y=emit.rows(y), sin=sin, cos=cos, out=out))


@unit_call()
def rope_matrix(x: Tensor, y: Tensor, sin: Tensor, cos: Tensor, *, out: Tensor | None = None) -> Call[Tensor]:
    """x * cos + (x @ y) * sin, for x [B, N, S, D], y [D, D] and tables that broadcast to x.

    >>> x, y = tensor([[[[1.0, 2.0]]]]), tensor([[0.0, 1.0], [-1.0, 0.0]])
    >>> atb.rope_matrix(x, y, sin=ones(1, 2), cos=zeros(1, 2))  # a quarter turn
    tensor([[[[-2.,  1.]]]])
    """
    return Call(RopeMatrix, x, y, sin, cos, out=out)
