"""GroupedMatmulInplaceAdd: products over stretches of the reduction, each added to a matrix of its own."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from atb_py.errors import expect
from atb_py.kernels.lowering import Lowering
from atb_py.ops.base import checks as check
from atb_py.ops.base.op import Op, wide
from atb_py.ops.base.param import Binding, Param
from atb_py.tiling.base.spec import DType, TensorSpec
from atb_py.tiling.base.view import View
from atb_py.tiling.experts.grouped_accumulate import GroupedAccumulateTiling


class GroupedMatmulInplaceAddParam(Param):
    """x [m, k], weight [k, n], ends [E], accum fp32 [E * m, n] or any shape of that size -> accum, written.

    Block e of accum gains x[:, lo:hi] @ weight[lo:hi], where hi is ends[e] and lo is the end before it.

    >>> add = atb.Operation(atb.GroupedMatmulInplaceAddParam())
    >>> add.forward([ones(1, 5), ones(5, 1), tensor([2, 5]), zeros(2, 1)])[0].flatten()
    tensor([2., 3.])
    """

    transpose_a: bool = False
    transpose_b: bool = False

    def _bind(self) -> Binding:
        op = GroupedMatmulInplaceAdd(self.transpose_a, self.transpose_b)
        return Binding(op, op.inputs)


@dataclass(frozen=True)
class GroupedMatmulInplaceAdd(Op):
    inputs = ("x", "weight", "ends", "accum")
    writes = ("accum",)
    kernel = GroupedAccumulateTiling

    transpose_a: bool
    transpose_b: bool

    @property
    def output_count(self) -> int:
        return 0

    def infer(self, x: TensorSpec, weight: TensorSpec, ends: TensorSpec, accum: TensorSpec) -> list[TensorSpec]:
        check.floats(x=x, weight=weight)
        check.indices(ends=ends)
        check.dtypes([DType.FLOAT32], accum=accum)
        check.shape("x", x, *("km" if self.transpose_a else "mk"))
        rows, depth = x.shape[::-1] if self.transpose_a else x.shape
        check.shape("weight", weight, *(("n", depth) if self.transpose_b else (depth, "n")))
        check.shape("ends", ends, "groups")
        size = ends.shape[0] * rows * weight.shape[not self.transpose_b]
        expect(accum.numel == size, "accum", f"{size} values: an [m, n] for each group", accum)
        return []

    def reference(self, x: Tensor, weight: Tensor, ends: Tensor, accum: Tensor) -> list[Tensor]:
        x, weight = wide(x.T if self.transpose_a else x), wide(weight.T if self.transpose_b else weight)
        if products := [x[:, lo:hi] @ weight[lo:hi] for lo, hi in pairwise([0, *ends.tolist()])]:
            accum += torch.stack(products).view(accum.shape)
        return []

    def lower(self, emit: Lowering, x: View, weight: View, ends: View, accum: View) -> None:
        x = emit.rows(x.permute(1, 0) if self.transpose_a else x)
        weight = emit.rows(weight.permute(1, 0) if self.transpose_b else weight)
        blocks = emit.rows(accum, ends.shape[0], x.shape[0], weight.shape[1])
        emit.launch(GroupedAccumulateTiling(x=x, weight=weight, ends=ends, accum=blocks))
        if blocks.buffer is not accum.buffer:
            emit.copy(emit.reshape(blocks, *accum.shape), accum)
