"""Copy and Assign, with which the builders give each tensor the memory that it has in ATB."""

from dataclasses import dataclass

import torch

from atb_py.kernels.lowering import Lowering
from atb_py.ops.base import checks as check
from atb_py.ops.base.op import Op
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.view import View
from atb_py.tiling.movement.strided_copy import StridedCopyTiling


@dataclass(frozen=True)
class Copy(Op):
    inputs = ("x",)
    kernel = StridedCopyTiling
    only_enqueues = True

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        return [x]

    def reference(self, x: torch.Tensor) -> list[torch.Tensor]:
        return [x.clone()]

    def lower(self, emit: Lowering, x: View, out: View) -> None:
        emit.copy(x, out)


@dataclass(frozen=True)
class Assign(Op):
    """target[...] = source, which shares no memory with it."""

    inputs = ("target", "source")
    writes = ("target",)
    kernel = StridedCopyTiling
    only_enqueues = True

    @property
    def output_count(self) -> int:
        return 0

    def infer(self, target: TensorSpec, source: TensorSpec) -> list[TensorSpec]:
        check.dtypes([target.dtype], **{"the result written in place": source})
        check.shape("the result written in place", source, *target.shape)
        return []

    def reference(self, target: torch.Tensor, source: torch.Tensor) -> list[torch.Tensor]:
        target.copy_(source)
        return []

    def lower(self, emit: Lowering, target: View, source: View) -> None:
        emit.copy(source, target)
