"""Mean, which only tracing makes. It is there to be fused into a norm; left over, it runs in torch."""

from dataclasses import dataclass

import torch

from atb_py.ops.base import checks as check
from atb_py.ops.base.op import Op, wide
from atb_py.tiling.base.spec import TensorSpec


@dataclass(frozen=True)
class Mean(Op):
    """Along one axis, which is kept."""

    inputs = ("x",)

    axis: int

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        check.floats(x=x)
        return [TensorSpec((*x.shape[: self.axis], 1, *x.shape[self.axis + 1 :]), x.dtype)]

    def reference(self, x: torch.Tensor) -> list[torch.Tensor]:
        return [wide(x).mean(self.axis, keepdim=True)]
