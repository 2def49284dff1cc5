"""ColwiseMul: diag(vec) @ mat in complex64. Despite the name, it scales rows."""

from dataclasses import dataclass

from torch import Tensor

from atb_py.kernels.lowering import Lowering
from atb_py.ops.base import checks as check
from atb_py.ops.base.call import Call, unit_call
from atb_py.ops.base.op import Op
from atb_py.ops.base.param import Binding, Param
from atb_py.tiling.base.spec import DType, TensorSpec
from atb_py.tiling.base.view import View
from atb_py.tiling.colwise_mul import ColwiseMulTiling


class ColwiseMulParam(Param):
    """mat [m, n], vec [m] -> [m, n]."""

    def _bind(self) -> Binding:
        return Binding(ColwiseMul(), ColwiseMul.inputs)


@dataclass(frozen=True)
class ColwiseMul(Op):
    inputs = ("mat", "vec")
    kernel = ColwiseMulTiling

    def infer(self, mat: TensorSpec, vec: TensorSpec) -> list[TensorSpec]:
        check.dtypes([DType.COMPLEX64], mat=mat, vec=vec)
        check.shape("mat", mat, "rows", "columns")
        check.shape("vec", vec, mat.shape[0])
        return [mat]

    def reference(self, mat: Tensor, vec: Tensor) -> list[Tensor]:
        return [vec[:, None] * mat]

    def lower(self, emit: Lowering, mat: View, vec: View, out: View) -> None:
        emit.launch(ColwiseMulTiling(mat=emit.rows(mat), vec=vec, out=out))


@unit_call()
def colwise_mul(mat: Tensor, vec: Tensor, *, out: Tensor | None = None) -> Call[Tensor]:
    """vec[i] * mat[i, j], for complex64 mat [m, n] and vec [m]."""
    return Call(ColwiseMul, mat, vec, out=out)
