"""ColwiseMul: diag(vec) @ mat in complex64. Despite the name, it scales rows."""

from dataclasses import dataclass

from torch import Tensor

from atb_py.extend.op import Binding, Call, Lowering, Op, Param, View, checks, unit_call
from atb_py.extend.tiling import DType, TensorSpec
from atb_py.tiling.colwise_mul import ColwiseMulTiling


class ColwiseMulParam(Param):
    """mat [m, n], vec [m] -> [m, n]: row i of mat times vec[i], in complex64.

    >>> atb.Operation(atb.ColwiseMulParam()).forward([tensor([[1 + 1j, 2]]), tensor([2j])])
    [tensor([[-2.+2.j,  0.+4.j]])]
    """

    def _bind(self) -> Binding:
        return Binding(ColwiseMul(), ColwiseMul.inputs)


@dataclass(frozen=True)
class ColwiseMul(Op):
    inputs = ("mat", "vec")
    kernel = ColwiseMulTiling

    def infer(self, mat: TensorSpec, vec: TensorSpec) -> list[TensorSpec]:
        checks.dtypes([DType.COMPLEX64], mat=mat, vec=vec)
        checks.shape("mat", mat, "rows", "columns")
        checks.shape("vec", vec, mat.shape[0])
        return [mat]

    def reference(self, mat: Tensor, vec: Tensor) -> list[Tensor]:
        return [vec[:, None] * mat]

    def lower(self, emit: Lowering, mat: View, vec: View, out: View) -> None:
        emit.launch(ColwiseMulTiling(mat=emit.rows(mat), vec=vec, out=out))


@unit_call()
def colwise_mul(mat: Tensor, vec: Tensor, *, out: Tensor | None = None) -> Call[Tensor]:
    """vec[i] * mat[i, j], for complex64 mat [m, n] and vec [m].

    >>> atb.colwise_mul(tensor([[1 + 1j, 2]]), tensor([2j]))
    tensor([[-2.+2.j,  0.+4.j]])
    """
    return Call(ColwiseMul, mat, vec, out=out)
