"""GroupTopk: confines each token's routing to its best groups of experts."""

from dataclasses import dataclass

import torch

from atb_py.errors import expect
from atb_py.kernels.lowering import Lowering
from atb_py.ops.base import checks as check
from atb_py.ops.base.op import Op, wide
from atb_py.ops.base.param import Binding, Choice, Param
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.view import View
from atb_py.tiling.experts.group_topk import GroupTopkTiling


class GroupTopkParam(Param):
    """scores [T, E], positions = arange(1024), which is not read -> the scores, written.

    Zeroes all but the best `k` of `group_num` equal groups. A group counts its largest score or, with
    SUM_MULTI_MAX, the sum of its `n` largest. Ties go to the first group.

    >>> atb.Operation(atb.GroupTopkParam(2, k=1)).forward([tensor([[1.0, 5.0, 3.0, 4.0]]), torch.arange(1024)])
    [tensor([[1., 5., 0., 0.]])]
    """

    class GroupMultiFlag(Choice):
        UNDEFINED = 0
        SUM_MULTI_MAX = 1

    group_num: int = 1
    k: int = 0
    group_multi_flag: GroupMultiFlag = GroupMultiFlag.UNDEFINED
    n: int = 1

    def _bind(self) -> Binding:
        counted = self.n if self.group_multi_flag else 1
        expect(1 <= self.k <= self.group_num, "k", f"from 1 to group_num, which is {self.group_num}", self.k)
        expect(counted >= 1, "n", "at least 1", counted)
        return Binding(GroupTopk(self.group_num, self.k, counted), GroupTopk.inputs)


@dataclass(frozen=True)
class GroupTopk(Op):
    inputs = ("scores", "positions")
    writes = ("scores",)
    kernel = GroupTopkTiling

    groups: int
    kept: int
    counted: int

    @property
    def output_count(self) -> int:
        return 0

    def infer(self, scores: TensorSpec, positions: TensorSpec) -> list[TensorSpec]:
        check.floats(scores=scores)
        check.indices(positions=positions)
        check.shape("scores", scores, "tokens", "experts")
        fits = scores.shape[1] % self.groups == 0 and scores.shape[1] >= self.groups * self.counted
        expect(fits, "scores", f"{self.groups} equal groups of {self.counted} or more experts", scores)
        return []

    def reference(self, scores: torch.Tensor, _positions: torch.Tensor) -> list[torch.Tensor]:
        groups = scores.unflatten(1, (self.groups, scores.shape[1] // self.groups))
        groups.masked_fill_(losing_groups(groups, self.kept, self.counted), 0)
        return []

    def lower(self, emit: Lowering, scores: View, _positions: View) -> None:
        (tokens, count), row = scores.shape, scores.strides[0]
        groups = scores.strided((tokens, self.groups, count // self.groups), (row, count // self.groups, 1))
        emit.launch(GroupTopkTiling(scores=groups, kept=self.kept, counted=self.counted))


def losing_groups(groups: torch.Tensor, kept: int, counted: int) -> torch.Tensor:
    """For references: flags [tokens, groups, 1], from scores [tokens, groups, experts in a group]."""
    merits = wide(groups).topk(counted).values.sum(2, keepdim=True)
    return merits.argsort(dim=1, descending=True, stable=True).argsort(dim=1) >= kept
