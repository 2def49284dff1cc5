"""Sort: the largest values along the last axis. Of equal values the first comes first, and NaN before all."""

import math
from dataclasses import dataclass

import torch
from pydantic import Field

from atb_py.errors import expect
from atb_py.kernels.lowering import Lowering
from atb_py.ops.base import checks as check
from atb_py.ops.base.op import Op
from atb_py.ops.base.param import Binding, Param
from atb_py.tiling.base.spec import DType, TensorSpec
from atb_py.tiling.base.view import View
from atb_py.tiling.sampling.sort import SortTiling


class SortParam(Param):
    """x -> its `num[0]` largest values along the last axis, descending, and their int32 indices.

    >>> atb.Operation(atb.SortParam(num=[2])).forward([tensor([1.0, 3.0, 2.0])])
    [tensor([3., 2.]), tensor([1, 2], dtype=torch.int32)]
    """

    num: list[int] = Field(default_factory=list)

    def _bind(self) -> Binding:
        expect(len(self.num) == 1 and self.num[0] >= 1, "num", "one count of at least 1", self.num)
        return Binding(Sort(self.num[0]), Sort.inputs)


@dataclass(frozen=True)
class Sort(Op):
    inputs = ("x",)
    kernel = SortTiling

    count: int
    index_dtype: DType = DType.INT32

    @property
    def output_count(self) -> int:
        return 2

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        check.floats(x=x)
        check.min_rank("x", x, 1)
        expect(self.count <= x.shape[-1] < 2**31, "x", f"a last axis from num = {self.count} to 2^31 - 1", x)
        shape = (*x.shape[:-1], self.count)
        return [TensorSpec(shape, x.dtype), TensorSpec(shape, self.index_dtype)]

    def reference(self, x: torch.Tensor) -> list[torch.Tensor]:
        return [part[..., : self.count] for part in x.sort(dim=-1, descending=True, stable=True)]

    def lower(self, emit: Lowering, *views: View) -> None:
        x, values, indices = (emit.rows(view, math.prod(view.shape[:-1]), view.shape[-1]) for view in views)
        emit.launch(SortTiling(x=x, values=values, indices=indices))
