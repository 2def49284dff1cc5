"""ColwiseMul: diag(vec) @ mat in complex64. Despite the name, it scales rows."""

from dataclasses import dataclass

import torch

from atb_py.kernels.lowering import Lowering
from atb_py.ops.base import checks as check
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

    def reference(self, mat: torch.Tensor, vec: torch.Tensor) -> list[torch.Tensor]:
        return [vec[:, None] * mat]

    def lower(self, emit: Lowering, mat: View, vec: View, out: View) -> None:
        emit.launch(ColwiseMulTiling(mat=emit.rows(mat), vec=vec, out=out))
