"""ReduceScatterV: reduces every rank's tensor, and leaves each rank a share of its own size."""

from dataclasses import dataclass

import torch
from pydantic import Field

from atb_py.errors import expect
from atb_py.ops.base import checks as check
from atb_py.ops.base.enums import CommMode
from atb_py.ops.base.param import Binding
from atb_py.ops.collectives.collective import Collective, CollectiveParam, Communicator, check_reduction, combine
from atb_py.tiling.base.spec import TensorSpec


class ReduceScatterVParam(CollectiveParam):
    """x [m, n], counts [ranks], displacements [ranks], recv_count [1], rows [r] -> [r, n].

    Counts and displacements are in elements, as in HCCL, and are read from the tensors, not from the fields.
    Only the length of `rows` matters. The result starts with this rank's share, and zeros follow.

    >>> scatter = atb.Operation(atb.ReduceScatterVParam(rank, rank_size=2))  # needs 2 processes
    >>> counts = tensor([1, 2])
    >>> scatter.forward([ones(3, 1), counts, tensor([0, 1]), counts[[rank]], zeros(2)])[0].flatten()  # on rank 0
    tensor([2., 0.])
    """

    rank: int = 0
    rank_size: int = 0
    rank_root: int = 0
    send_counts: list[int] = Field(default_factory=list)
    sdispls: list[int] = Field(default_factory=list)
    recv_count: int = 0
    reduce_type: str = "sum"
    hccl_comm: Communicator = None
    comm_mode: CommMode = CommMode.COMM_MULTI_PROCESS
    backend: str = "hccl"
    rank_table_file: str = ""
    comm_domain: str = ""

    def _bind(self) -> Binding:
        reduction = check_reduction("reduce_type", self.reduce_type)
        op = ReduceScatterV(self._ranks(), reduction)
        return Binding(op, op.input_names)


@dataclass(frozen=True)
class ReduceScatterV(Collective):
    reduction: str = "sum"

    @property
    def input_names(self) -> tuple[str, ...]:
        return ("x", "counts", "displacements", "recv_count", "rows")

    def infer(self, x: TensorSpec, *others: TensorSpec) -> list[TensorSpec]:
        counts, displacements, recv_count, rows = others
        super().infer(x)
        check.shape("x", x, "rows", "columns")
        check.column("counts", counts, self.ranks.size)
        check.column("displacements", displacements, self.ranks.size)
        check.column("recv_count", recv_count, 1)
        check.shape("rows", rows, "rows")
        return [TensorSpec((rows.shape[0], x.shape[1]), x.dtype)]

    def reference(self, x: torch.Tensor, *others: torch.Tensor) -> list[torch.Tensor]:
        counts, displacements, recv_count, rows = others
        # The exchange comes first, so that a rank with bad counts does not leave its peers waiting.
        parts, room = self.ranks.gather(x).flatten(1), len(rows) * x.shape[1]
        start, count = int(displacements[self.ranks.rank]), int(counts[self.ranks.rank])
        expect(count == int(recv_count), "recv_count", f"this rank's count, {count}", int(recv_count))
        expect(0 <= count <= room, "counts", f"from 0 to the {room} elements of the result", count)
        expect(0 <= start <= x.numel() - count, "displacements", f"a start from 0 to {x.numel() - count}", start)
        share = combine(parts[:, start : start + count], self.reduction)
        return [torch.nn.functional.pad(share, (0, room - count)).view(len(rows), x.shape[1])]
