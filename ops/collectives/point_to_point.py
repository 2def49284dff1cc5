"""Send and Recv: a tensor from one rank to another."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from atb_py.errors import expect
from atb_py.ops.base.enums import CommMode
from atb_py.ops.base.param import Binding
from atb_py.ops.collectives.collective import Collective, CollectiveParam, Communicator, Ranks, as_bytes
from atb_py.tiling.base.spec import DType, TensorSpec


class SendParam(CollectiveParam):
    """x -> nothing. It returns once `dest_rank` has run the matching Recv.

    >>> atb.Operation(atb.SendParam(rank=0, rank_size=2, dest_rank=1)).forward([ones(2)])  # needs 2 processes
    []
    """

    rank: int = 0
    rank_size: int = 0
    rank_root: int = 0
    dest_rank: int = 1
    backend: str = "hccl"
    hccl_comm: Communicator = None
    comm_mode: CommMode = CommMode.COMM_MULTI_PROCESS
    rank_table_file: str = ""
    comm_domain: str = ""

    def _bind(self) -> Binding:
        ranks = self._ranks()
        return Binding(Send(ranks, _peer("dest_rank", self.dest_rank, ranks)), Send.inputs)


class RecvParam(CollectiveParam):
    """x, which gives only the shape and the dtype -> what `src_rank` sent.

    >>> [x] = atb.Operation(atb.RecvParam(rank=1, rank_size=2, src_rank=0)).forward([zeros(2)])  # needs 2 processes
    """

    rank: int = 0
    rank_size: int = 0
    rank_root: int = 0
    src_rank: int = 1
    backend: str = "hccl"
    hccl_comm: Communicator = None
    comm_mode: CommMode = CommMode.COMM_MULTI_PROCESS
    rank_table_file: str = ""
    comm_domain: str = ""

    def _bind(self) -> Binding:
        ranks = self._ranks()
        return Binding(Recv(ranks, _peer("src_rank", self.src_rank, ranks)), Recv.inputs)


def _peer(field: str, peer: int, ranks: Ranks) -> int:
    expect(0 <= peer < ranks.size and peer != ranks.rank, field, f"another rank in [0, {ranks.size})", peer)
    return peer


@dataclass(frozen=True)
class Send(Collective):
    """The size and the dtype go first, as a backend may end the process where the two sides differ."""

    peer: int

    @property
    def output_count(self) -> int:
        return 0

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        super().infer(x)
        return []

    def reference(self, x: Tensor) -> list[Tensor]:
        with self.ranks.meeting():
            for message in (torch.tensor([x.numel(), DType.of(x.dtype)], device=x.device), as_bytes(x)):
                dist.send(message, group=self.ranks.group, group_dst=self.peer)
        return []


@dataclass(frozen=True)
class Recv(Collective):
    peer: int

    def reference(self, x: Tensor) -> list[Tensor]:
        count, dtype = self._receive(x.new_empty(2, dtype=torch.int64)).tolist()
        sent = TensorSpec((count,), DType(dtype))
        data = self._receive(x.new_empty(sent.nbytes, dtype=torch.uint8))
        fits = (count, sent.dtype) == (x.numel(), DType.of(x.dtype))
        expect(fits, "x", f"room for the {sent} that rank {self.peer} sent", TensorSpec(x.shape, x.dtype))
        return [data.view(x.dtype).view(x.shape) if count else x]

    def _receive(self, room: Tensor) -> Tensor:
        with self.ranks.meeting():
            dist.recv(room, group=self.ranks.group, group_src=self.peer)
        return room
