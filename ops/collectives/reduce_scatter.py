"""ReduceScatter: reduces every rank's tensor, and leaves each rank its share of axis 0."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from atb_py.ops.base.enums import CommMode
from atb_py.ops.base.param import Binding
from atb_py.ops.collectives.collective import Collective, CollectiveParam, Communicator, check_reduction, combine
from atb_py.tiling.base.spec import TensorSpec


class ReduceScatterParam(CollectiveParam):
    """x [n, ...] -> [n / rank_size, ...].

    >>> atb.Operation(atb.ReduceScatterParam(rank, rank_size=2)).forward([ones(4)])  # needs 2 processes
    [tensor([2., 2.])]
    """

    rank: int = 0
    rank_size: int = 0
    rank_root: int = 0
    reduce_type: str = "sum"
    hccl_comm: Communicator = None
    comm_mode: CommMode = CommMode.COMM_MULTI_PROCESS
    backend: str = "lccl"
    rank_table_file: str = ""
    comm_domain: str = ""

    def _bind(self) -> Binding:
        reduction = check_reduction("reduce_type", self.reduce_type)
        return Binding(ReduceScatter(self._ranks(), reduction), ReduceScatter.inputs)


@dataclass(frozen=True)
class ReduceScatter(Collective):
    has_fixed_shares = True

    reduction: str = "sum"

    def result_shape(self, x: TensorSpec) -> Sequence[int]:
        return (self.share_of(x, 0), *x.shape[1:])

    def reference(self, x: torch.Tensor) -> list[torch.Tensor]:
        shares = x.unflatten(0, (self.ranks.size, len(x) // self.ranks.size))
        return [combine(self.ranks.exchange(shares), self.reduction)]
