"""AllToAllV, AllToAllVV2 and AllGatherV: exchanges in which each share has a size and a place of its own."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from atb_py.errors import expect
from atb_py.ops.base import checks as check
from atb_py.ops.base.enums import CommMode
from atb_py.ops.base.param import Binding
from atb_py.ops.collectives.collective import Collective, CollectiveParam, Communicator, Ranks
from atb_py.tiling.base.spec import TensorSpec


class AllToAllVParam(CollectiveParam):
    """x -> [1, sum(recv_counts)]. Rank i gets send_counts[i] elements of x from sdispls[i] on, and the recv_counts[i]
    that come from it land at rdispls[i].

    >>> shares = {"send_counts": [1, 1], "sdispls": [0, 1], "recv_counts": [1, 1], "rdispls": [0, 1]}
    >>> atb.Operation(atb.AllToAllVParam(rank, rank_size=2, **shares)).forward([ones(2) * rank])  # needs 2 processes
    [tensor([[0., 1.]])]
    """

    rank: int = 0
    rank_size: int = 0
    rank_root: int = 0
    send_counts: list[int] = Field(default_factory=list)
    sdispls: list[int] = Field(default_factory=list)
    recv_counts: list[int] = Field(default_factory=list)
    rdispls: list[int] = Field(default_factory=list)
    backend: str = "hccl"
    hccl_comm: Communicator = None
    comm_mode: CommMode = CommMode.COMM_MULTI_PROCESS
    rank_table_file: str = ""
    comm_domain: str = ""

    def _bind(self) -> Binding:
        ranks, lists = self._ranks(), [getattr(self, name) for name in _Shares._fields]
        for name, values in zip(_Shares._fields, lists, strict=True):
            expect(len(values) == ranks.size and min(values) >= 0, name, f"{ranks.size} values of at least 0", values)
        return Binding(AllToAllV(ranks, _Shares(*map(tuple, lists))), AllToAllV.inputs)


class _ByTensors(CollectiveParam):
    rank: int = -1
    rank_size: int = 0
    rank_root: int = 0
    backend: str = "hccl"
    hccl_comm: Communicator = None
    comm_mode: CommMode = CommMode.COMM_MULTI_PROCESS
    rank_table_file: str = ""
    comm_domain: str = ""


class AllToAllVV2Param(_ByTensors):
    """x, send_counts, sdispls, recv_counts, rdispls, each [ranks], and room [n] -> [1, n], as in AllToAllV.

    Only the length of `room` matters. What no rank fills is zero.

    >>> exchange = atb.Operation(atb.AllToAllVV2Param(rank, rank_size=2))  # needs 2 processes
    >>> counts, starts = tensor([1, 1]), tensor([0, 1])
    >>> exchange.forward([ones(2) * rank, counts, starts, counts, starts, zeros(2)])
    [tensor([[0., 1.]])]
    """

    def _bind(self) -> Binding:
        op = AllToAllVV2(self._ranks())
        return Binding(op, op.input_names)


class AllGatherVParam(_ByTensors):
    """x [m, ...], send_count [1], recv_counts [ranks], rdispls [ranks], rows [r] -> [r, ...].

    The first send_count elements of rank i's x land at rdispls[i]. Only the length of `rows` matters. What no rank
    fills is zero.

    >>> gather = atb.Operation(atb.AllGatherVParam(rank, rank_size=2))  # needs 2 processes
    >>> counts = tensor([1, 2])
    >>> gather.forward([ones(2) + rank, counts[[rank]], counts, tensor([0, 1]), zeros(3)])
    [tensor([1., 2., 2.])]
    """

    def _bind(self) -> Binding:
        op = AllGatherV(self._ranks())
        return Binding(op, op.input_names)


class _Shares(NamedTuple):
    """In elements, for each rank."""

    send_counts: Sequence[int]
    sdispls: Sequence[int]
    recv_counts: Sequence[int]
    rdispls: Sequence[int]

    def exchange(self, ranks: Ranks, x: Tensor, room: int) -> Tensor:
        self._agree(ranks, x, room)
        flat, out = x.flatten(), x.new_zeros(room)
        shares = [flat[start : start + count] for start, count in zip(self.sdispls, self.send_counts, strict=True)]
        for start, share in zip(self.rdispls, ranks.exchange_unevenly(shares, self.recv_counts), strict=True):
            out[start : start + len(share)] = share
        return out

    def _agree(self, ranks: Ranks, x: Tensor, room: int) -> None:
        """Every rank checks every rank's shares, so that all refuse together, and none is left waiting."""
        own = [*self, [x.numel()] * ranks.size, [room] * ranks.size]
        everyone = ranks.gather(torch.tensor(own, device=x.device)).tolist()
        for rank, (send_counts, sdispls, recv_counts, rdispls, sizes, rooms) in enumerate(everyone):
            _check_within(f"rank {rank}'s send counts and displacements", send_counts, sdispls, sizes[0])
            _check_within(f"rank {rank}'s recv_counts and rdispls", recv_counts, rdispls, rooms[0])
            filled = sorted((start, start + count) for start, count in zip(rdispls, recv_counts, strict=True) if count)
            apart = all(end <= start for (_, end), (start, _) in pairwise(filled))
            expect(apart, f"rank {rank}'s rdispls", "shares that do not overlap", filled)
            sent = [lists[0][rank] for lists in everyone]
            expect(recv_counts == sent, f"rank {rank}'s recv_counts", f"what the ranks send it, {sent}", recv_counts)


def _check_within(name: str, counts: Sequence[int], starts: Sequence[int], size: int) -> None:
    fits = all(count == 0 or 0 <= start < start + count <= size for start, count in zip(starts, counts, strict=True))
    expect(fits, name, f"shares within its {size} elements", f"{counts} from {starts}")


@dataclass(frozen=True)
class AllToAllV(Collective):
    shares: _Shares

    def result_shape(self, x: TensorSpec) -> Sequence[int]:
        return (1, sum(self.shares.recv_counts))

    def reference(self, x: Tensor) -> list[Tensor]:
        return [self.shares.exchange(self.ranks, x, sum(self.shares.recv_counts)).unsqueeze(0)]


@dataclass(frozen=True)
class AllToAllVV2(Collective):
    @property
    def input_names(self) -> tuple[str, ...]:
        return ("x", *_Shares._fields, "room")

    def infer(self, x: TensorSpec, *others: TensorSpec) -> list[TensorSpec]:
        *lists, room = others
        super().infer(x)
        for name, spec in zip(_Shares._fields, lists, strict=True):
            check.column(name, spec, self.ranks.size)
        check.shape("room", room, "elements")
        return [TensorSpec((1, *room.shape), x.dtype)]

    def reference(self, x: Tensor, *others: Tensor) -> list[Tensor]:
        *lists, room = others
        shares = _Shares(*(values.flatten().tolist() for values in lists))
        return [shares.exchange(self.ranks, x, len(room)).unsqueeze(0)]


@dataclass(frozen=True)
class AllGatherV(Collective):
    @property
    def input_names(self) -> tuple[str, ...]:
        return ("x", "send_count", "recv_counts", "rdispls", "rows")

    def infer(self, x: TensorSpec, *others: TensorSpec) -> list[TensorSpec]:
        send_count, recv_counts, rdispls, rows = others
        super().infer(x)
        check.min_rank("x", x, 1)
        check.column("send_count", send_count, 1)
        check.column("recv_counts", recv_counts, self.ranks.size)
        check.column("rdispls", rdispls, self.ranks.size)
        check.shape("rows", rows, "rows")
        return [TensorSpec((*rows.shape, *x.shape[1:]), x.dtype)]

    def reference(self, x: Tensor, *others: Tensor) -> list[Tensor]:
        send_count, recv_counts, rdispls, rows = others
        size, shape = self.ranks.size, (len(rows), *x.shape[1:])
        shares = _Shares(
            [int(send_count)] * size, [0] * size, recv_counts.flatten().tolist(), rdispls.flatten().tolist()
        )
        return [shares.exchange(self.ranks, x, math.prod(shape)).view(shape)]
