"""Broadcast: the root's tensor, on every rank."""

from dataclasses import dataclass

import torch
import torch.distributed as dist

from atb_py.ops.base.enums import CommMode
from atb_py.ops.base.param import Binding
from atb_py.ops.collectives.collective import Collective, CollectiveParam, Communicator, as_bytes


class BroadcastParam(CollectiveParam):
    """x -> the x of rank_root. The others' gives only the shape and the dtype.

    >>> atb.Operation(atb.BroadcastParam(rank, rank_size=2, rank_root=1)).forward([ones(2) * rank])  # needs 2 processes
    [tensor([1., 1.])]
    """

    rank: int = 0
    rank_size: int = 0
    rank_root: int = 0
    hccl_comm: Communicator = None
    comm_mode: CommMode = CommMode.COMM_MULTI_PROCESS
    backend: str = "hccl"
    rank_table_file: str = ""
    comm_domain: str = ""

    def _bind(self) -> Binding:
        return Binding(Broadcast(self._ranks(), self.rank_root), Broadcast.inputs)


@dataclass(frozen=True)
class Broadcast(Collective):
    has_fixed_shares = True

    root: int = 0

    def reference(self, x: torch.Tensor) -> list[torch.Tensor]:
        result = x.clone(memory_format=torch.contiguous_format)
        with self.ranks.meeting():
            dist.broadcast(as_bytes(result), group=self.ranks.group, group_src=self.root)
        return [result]
