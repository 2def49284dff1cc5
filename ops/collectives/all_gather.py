"""AllGather: every rank's tensor, stacked."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from atb_py.errors import expect
from atb_py.ops.base.enums import CommMode
from atb_py.ops.base.param import Binding
from atb_py.ops.collectives.collective import Collective, CollectiveParam, Communicator
from atb_py.tiling.base.spec import MAX_RANK, TensorSpec


class AllGatherParam(CollectiveParam):
    """x -> [rank_size, *x.shape].

    >>> atb.Operation(atb.AllGatherParam(rank, rank_size=2)).forward([ones(3)])[0].shape  # needs 2 processes
    torch.Size([2, 3])
    """

    rank: int = 0
    rank_size: int = 0
    rank_root: int = 0
    backend: str = "hccl"
    hccl_comm: Communicator = None
    comm_mode: CommMode = CommMode.COMM_MULTI_PROCESS
    rank_table_file: str = ""
    comm_domain: str = ""

    def _bind(self) -> Binding:
        return Binding(AllGather(self._ranks()), AllGather.inputs)


@dataclass(frozen=True)
class AllGather(Collective):
    has_fixed_shares = True

    def result_shape(self, x: TensorSpec) -> Sequence[int]:
        expect(x.rank < MAX_RANK, "x", f"fewer than {MAX_RANK} axes", x)
        return (self.ranks.size, *x.shape)

    def reference(self, x: torch.Tensor) -> list[torch.Tensor]:
        return [self.ranks.gather(x)]
