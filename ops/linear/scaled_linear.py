"""Linear over an int8 weight in plain rows, as vendors' libraries take it. Only the planner makes it."""

import math
from dataclasses import dataclass
from typing import Any

from atb_py.kernels.lowering import Lowering
from atb_py.ops.base.op import Op
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.linear.linear import LinearTiling


@dataclass(frozen=True)
class ScaledLinear(Op):
    inputs = ("x", "weight", "scales", "bias")
    optional = ("bias",)
    kernel = LinearTiling

    swiglu: bool

    @property
    def name(self) -> str:
        return "Linear"

    def infer(self, x: TensorSpec, weight: TensorSpec, *_: object) -> list[TensorSpec]:
        return [TensorSpec((*x.shape[:-1], weight.shape[0] // (1 + self.swiglu)), x.dtype)]

    def lower(self, emit: Lowering, *views: Any) -> None:
        x, weight, scales, bias, out = views
        rows, depth, columns = math.prod(x.shape[:-1]), x.shape[-1], out.shape[-1]
        emit.launch(
            LinearTiling(
                x=emit.rows(x, 1, rows, depth),
                weight=emit.rows(weight, 1, *weight.shape),
                scales=scales,
                bias=bias and emit.rows(bias, 1, bias.numel),
                residual=None,
                out=emit.rows(out, 1, rows, columns),
                columns=columns,
                depth=depth,
                packed=False,
                swiglu=self.swiglu,
            )
        )
