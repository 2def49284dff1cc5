"""Nonzero: where a tensor is not zero, in a result of fixed size."""

from dataclasses import dataclass

import torch
from torch import Tensor

from atb_py.kernels.lowering import Lowering
from atb_py.ops.base import checks as check
from atb_py.ops.base.op import Op
from atb_py.ops.base.param import Binding, Param
from atb_py.tiling.base.spec import DType, TensorSpec
from atb_py.tiling.base.view import View
from atb_py.tiling.movement.nonzero_indices import NonzeroIndicesTiling


class NonzeroParam(Param):
    """x, of integers -> int64 [x's rank, x's size], the indices as columns and then zeros; and their count [1].

    >>> atb.Operation(atb.NonzeroParam()).forward([tensor([0, 7, 7])])
    [tensor([[1, 2, 0]]), tensor([2])]
    """

    def _bind(self) -> Binding:
        return Binding(Nonzero(), Nonzero.inputs)


@dataclass(frozen=True)
class Nonzero(Op):
    inputs = ("x",)
    kernel = NonzeroIndicesTiling

    @property
    def output_count(self) -> int:
        return 2

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        check.dtypes([DType.INT64, DType.INT32, DType.INT8, DType.BOOL], x=x)
        check.min_rank("x", x, 1)
        return [TensorSpec((x.rank, x.numel), DType.INT64), TensorSpec((1,), DType.INT64)]

    def reference(self, x: Tensor) -> list[Tensor]:
        found = x.nonzero()
        return [torch.nn.functional.pad(found.T, (0, x.numel() - len(found))), found.new_tensor([len(found)])]

    def lower(self, emit: Lowering, x: View, indices: View, count: View) -> None:
        emit.launch(NonzeroIndicesTiling(x=emit.rows(x), indices=indices, count=count))
