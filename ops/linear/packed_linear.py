"""Linear and embedding over a weight packed ahead of time. Only the planner makes them."""

import math
from dataclasses import dataclass

from atb_py.kernels.lowering import Lowering
from atb_py.ops.base.op import Op
from atb_py.ops.linear.quantize import Quantizing
from atb_py.tiling.base.spec import DType, TensorSpec
from atb_py.tiling.base.view import View
from atb_py.tiling.linear.embedding import EmbeddingTiling
from atb_py.tiling.linear.linear import LinearTiling


@dataclass(frozen=True)
class PackedLinear(Quantizing):
    inputs = ("x", "panels", "scales", "bias", "residual")
    optional = inputs[2:]
    kernel = LinearTiling

    columns: int
    depth: int
    dtype: DType
    swiglu: bool

    @property
    def name(self) -> str:
        return "Linear"

    def infer(self, x: TensorSpec, *_: object) -> list[TensorSpec]:
        return [self.first_output((*x.shape[:-1], self.columns), self.dtype)]

    def lower(
        self,
        emit: Lowering,
        x: View,
        panels: View,
        scales: View | None,
        bias: View | None,
        residual: View | None,
        out: View,
    ) -> None:
        rows = math.prod(x.shape[:-1])
        emit.launch(
            LinearTiling(
                x=emit.rows(x, 1, rows, x.shape[-1]),
                weight=panels,
                scales=scales,
                bias=bias and emit.rows(bias, 1, bias.numel),
                residual=emit.rows(residual, 1, rows, self.columns),
                out=emit.rows(out, 1, rows, out.shape[-1]),
                columns=self.columns,
                depth=self.depth,
                packed=True,
                swiglu=self.swiglu,
            )
        )


@dataclass(frozen=True)
class Embedding(Op):
    """Rows of a packed weight, in fp32."""

    inputs = ("panels", "indices")
    kernel = EmbeddingTiling

    rows: int
    width: int

    def infer(self, _panels: TensorSpec, indices: TensorSpec) -> list[TensorSpec]:
        return [TensorSpec((*indices.shape, self.width), DType.FLOAT32)]

    def lower(self, emit: Lowering, panels: View, indices: View, out: View) -> None:
        count = indices.numel
        indices, out = emit.reshape(indices, count), emit.rows(out, count, self.width)
        emit.launch(EmbeddingTiling(panels=panels, indices=indices, out=out, rows=self.rows))
