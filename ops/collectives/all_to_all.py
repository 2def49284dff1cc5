"""AllToAll: each rank sends an equal share of its tensor to each."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from atb_py.errors import expect
from atb_py.ops.base import checks as check
from atb_py.ops.base.enums import CommMode
from atb_py.ops.base.param import Binding
from atb_py.ops.collectives.collective import Collective, CollectiveParam, Communicator
from atb_py.tiling.base.spec import TensorSpec


class AllToAllParam(CollectiveParam):
    """x -> a tensor of its shape, whose share i, in row-major order, came from rank i.

    With `transpose` the shares are blocks of columns: x [m, n] -> [m * rank_size, n / rank_size].

    >>> atb.Operation(atb.AllToAllParam(rank, rank_size=2)).forward([ones(4) * rank])  # needs 2 processes
    [tensor([0., 0., 1., 1.])]
    """

    rank: int = 0
    rank_size: int = 0
    rank_root: int = 0
    backend: str = "hccl"
    hccl_comm: Communicator = None
    comm_mode: CommMode = CommMode.COMM_MULTI_PROCESS
    rank_table_file: str = ""
    comm_domain: str = ""
    transpose: bool = False

    def _bind(self) -> Binding:
        return Binding(AllToAll(self._ranks(), self.transpose), AllToAll.inputs)


@dataclass(frozen=True)
class AllToAll(Collective):
    has_fixed_shares = True

    transpose: bool = False

    def result_shape(self, x: TensorSpec) -> Sequence[int]:
        size = self.ranks.size
        if self.transpose:
            check.shape("x", x, "m", "n")
            return (x.shape[0] * size, self.share_of(x, 1))
        expect(x.numel % size == 0, "x", f"a number of elements that rank_size, {size}, divides", x)
        return x.shape

    def reference(self, x: torch.Tensor) -> list[torch.Tensor]:
        if self.transpose:
            return [self.ranks.exchange(torch.stack(x.tensor_split(self.ranks.size, 1))).flatten(0, 1)]
        return [self.ranks.exchange(x)]
