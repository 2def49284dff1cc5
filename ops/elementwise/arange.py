"""Arange: integers at equal steps, whose count may be a symbolic size."""

from dataclasses import dataclass

import torch

from atb_py.kernels.lowering import Lowering
from atb_py.ops.base.op import Op
from atb_py.tiling.base.spec import DType, TensorSpec
from atb_py.tiling.base.view import View
from atb_py.tiling.elementwise.arange import ArangeTiling


@dataclass(frozen=True)
class Arange(Op):
    inputs = ()
    kernel = ArangeTiling

    start: int
    count: int
    step: int = 1

    def infer(self) -> list[TensorSpec]:
        return [TensorSpec((self.count,), DType.INT64)]

    def reference(self) -> list[torch.Tensor]:
        return [torch.arange(int(self.count), device="cpu") * int(self.step) + int(self.start)]

    def lower(self, emit: Lowering, out: View) -> None:
        emit.launch(ArangeTiling(out=out, start=self.start, step=self.step))
