"""Reshape and Expand, the views that only tracing makes."""

import math
from dataclasses import dataclass

import torch

from atb_py.errors import expect
from atb_py.ops.base import checks as check
from atb_py.ops.base.op import ViewOp
from atb_py.tiling.base.spec import Shape, TensorSpec
from atb_py.tiling.base.view import View


@dataclass(frozen=True)
class Reshape(ViewOp):
    shape: Shape  # one size may be -1

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        known = [size for size in self.shape if size >= 0]
        product, unknown = math.prod(known), len(self.shape) - len(known)
        shape = [x.numel // product if size == -1 and product else size for size in self.shape]
        fits = unknown <= 1 and all(size >= 0 for size in shape) and math.prod(shape) == x.numel
        expect(fits, "shape", f"sizes that hold the {x.numel} values of {x}", list(self.shape))
        return [TensorSpec(shape, x.dtype)]

    def reference(self, x: torch.Tensor) -> list[torch.Tensor]:
        return [x.reshape([int(size) for size in self.shape])]

    def restride(self, x: View) -> View | None:
        return x.reshaped(self.infer(x)[0].shape)


@dataclass(frozen=True)
class Expand(ViewOp):
    shape: Shape

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        expect(all(size >= 0 for size in self.shape), "shape", "sizes of at least 0", list(self.shape))
        check.broadcasts("x", x, self.shape)
        return [TensorSpec(self.shape, x.dtype)]

    def reference(self, x: torch.Tensor) -> list[torch.Tensor]:
        return [x.expand([int(size) for size in self.shape])]

    def restride(self, x: View) -> View | None:
        return x.expand(self.shape)
