"""A gather and a reduce-scatter along axis 0, within the rows or the columns of a grid of ranks."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from atb_py.errors import expect
from atb_py.ops.collectives.collective import Collective, combine
from atb_py.tiling.base.spec import TensorSpec


@dataclass(frozen=True)
class _Among(Collective):
    """Every rank takes part, each with the others of its own subgroup, so no process group need be made for them."""

    members: tuple[int, ...]

    def swap(self, shares: Sequence[Tensor]) -> Tensor:
        """Share i goes to member i. Gives those that came, stacked."""
        to_each, nothing = dict(zip(self.members, shares, strict=True)), shares[0].new_empty(0)
        sent = [to_each.get(rank, nothing) for rank in range(self.ranks.size)]
        received = self.ranks.exchange_unevenly(sent, [share.numel() for share in sent])
        return torch.cat(received).view(len(self.members), *shares[0].shape)


@dataclass(frozen=True)
class GatherAmong(_Among):
    def result_shape(self, x: TensorSpec) -> Sequence[int]:
        return (len(self.members) * x.shape[0], *x.shape[1:])

    def reference(self, x: Tensor) -> list[Tensor]:
        return [self.swap([x] * len(self.members)).flatten(0, 1)]


@dataclass(frozen=True)
class ReduceScatterAmong(_Among):
    def result_shape(self, x: TensorSpec) -> Sequence[int]:
        expect(x.shape[0] % len(self.members) == 0, "x", f"rows that rs_dim, {len(self.members)}, divides", x)
        return (x.shape[0] // len(self.members), *x.shape[1:])

    def reference(self, x: Tensor) -> list[Tensor]:
        return [combine(self.swap(x.tensor_split(len(self.members))), "sum")]
