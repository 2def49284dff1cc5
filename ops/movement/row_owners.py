"""RowOwners: for rows that come in runs, such as the tokens of sequences, each row's run and its place there."""

from dataclasses import dataclass

import torch
from torch import Tensor

from atb_py.errors import expect
from atb_py.kernels.lowering import Lowering
from atb_py.ops.base import checks as check
from atb_py.ops.base.op import Op
from atb_py.tiling.base.spec import DType, TensorSpec
from atb_py.tiling.base.view import View
from atb_py.tiling.movement.row_owners import RowOwnersTiling


@dataclass(frozen=True)
class RowOwners(Op):
    """The runs are given by their lengths, which cover the rows; or by their ends, past which the last one goes on."""

    inputs = ("runs",)
    kernel = RowOwnersTiling

    rows: int
    by_ends: bool = False
    longest: int = 2**62  # the rows of a table that the places index

    @property
    def output_count(self) -> int:
        return 2

    def infer(self, runs: TensorSpec) -> list[TensorSpec]:
        name = "group ends" if self.by_ends else "lengths"
        expect(check.column(name, runs) or not self.rows, name, f"some for the {self.rows} rows", runs)
        return [TensorSpec((self.rows,), DType.INT64)] * 2

    def reference(self, runs: Tensor) -> list[Tensor]:
        runs, rows = runs.flatten().long(), torch.arange(int(self.rows), device=runs.device)
        ends = runs.contiguous() if self.by_ends else runs.cumsum(0)
        owners = torch.searchsorted(ends[:-1], rows, right=True)
        return [owners, rows - torch.nn.functional.pad(ends, (1, 0))[owners]]

    def lower(self, emit: Lowering, runs: View, owners: View, places: View) -> None:
        runs = emit.reshape(runs, runs.numel)
        lengths, ends = (None, runs) if self.by_ends else (runs, None)
        emit.launch(RowOwnersTiling(lengths=lengths, ends=ends, owners=owners, places=places, longest=self.longest))
