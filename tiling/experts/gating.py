"""Gating: one block sorts the choices by counting, which takes less time than waking a second core."""

from dataclasses import dataclass, replace
from typing import Annotated, Self

from atb_py.tiling.base.platform import Platform
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.struct import Indices, Scratch, Tiling

MAX_EXPERTS = 1024


@dataclass(frozen=True, kw_only=True)
class GatingTiling(Tiling):
    experts: Indices  # [tokens * choices]
    positions: Indices  # the same size, counting from 0
    token_index: TensorSpec  # the same size
    cum_sum: TensorSpec  # one for each kept expert, or for the first alone
    original_index: TensorSpec  # like token_index
    valid_count: TensorSpec | None  # [1]
    choices: int
    expert_count: int
    kept: Annotated[tuple[int, ...], MAX_EXPERTS]  # ascending
    counts: Scratch.Int32 = 0
    next: Scratch.Int32 = 0  # where each expert's next choice goes

    def tile(self, platform: Platform) -> Self:
        return replace(self, blocks=1, counts=self.expert_count, next=self.expert_count)
