"""Where: chooses between two tensors, element by element."""

from dataclasses import dataclass

import torch

from atb_py.ops.base import checks as check
from atb_py.ops.base.op import Op
from atb_py.ops.base.param import Binding, Param
from atb_py.tiling.base.spec import FLOATS, DType, TensorSpec

FLAGS = (DType.BOOL, DType.INT8, DType.UINT8)
NUMBERS = (*FLOATS, DType.INT8, DType.INT32, DType.INT64)


class WhereParam(Param):
    """cond, x, y, which broadcast -> x where cond is set, else y."""

    def _bind(self) -> Binding:
        return Binding(Where(), Where.inputs)


@dataclass(frozen=True)
class Where(Op):
    inputs = ("cond", "x", "y")

    def infer(self, cond: TensorSpec, x: TensorSpec, y: TensorSpec) -> list[TensorSpec]:
        check.dtypes(FLAGS, cond=cond)
        check.dtypes(NUMBERS, x=x)
        check.dtypes([x.dtype], y=y)
        return [TensorSpec(check.broadcast(self.inputs, (cond, x, y)), x.dtype)]

    def reference(self, cond: torch.Tensor, x: torch.Tensor, y: torch.Tensor) -> list[torch.Tensor]:
        return [torch.where(cond.bool(), x, y)]
