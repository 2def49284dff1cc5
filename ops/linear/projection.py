"""What dense and grouped products share: the function that their epilogue applies to the sums."""

from dataclasses import dataclass

import torch
from torch import Tensor

from atb_py.ops.base.op import Op
from atb_py.ops.elementwise.elementwise import Elementwise
from atb_py.tiling.elementwise.elementwise import Instruction
from atb_py.tiling.linear.linear import LinearTiling


@dataclass(frozen=True)
class Projection(Op):
    """Its inputs begin with x and the weight, and one of them is an optional bias."""

    kernel = LinearTiling

    activation: tuple[Instruction, ...] = ()
    gated: bool = False  # the activation reads both halves of the columns, and makes one of them

    @property
    def keeps_zeros(self) -> bool:
        """Whether sums of zero give zeros, as under SwiGLU and not under a sigmoid."""
        return not self._activated(torch.zeros(2, device="cpu")).any()

    def _activated(self, y: Tensor) -> Tensor:
        parts = y.tensor_split(1 + self.gated, -1)
        return Elementwise(len(parts), self.activation).reference(*parts)[0] if self.activation else y
