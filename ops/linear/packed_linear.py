"""Projections and embedding over a weight packed ahead of time. Only the planner makes them."""

import math
from dataclasses import dataclass
from typing import Any

from atb_py.kernels.lowering import Lowering
from atb_py.ops.base.op import Op
from atb_py.ops.experts.grouped_linear import for_each_choice
from atb_py.tiling.base.spec import DType, Shape, TensorSpec
from atb_py.tiling.base.view import View
from atb_py.tiling.elementwise.elementwise import Instruction
from atb_py.tiling.factors import Decoding
from atb_py.tiling.formats import Format
from atb_py.tiling.linear.embedding import EmbeddingTiling
from atb_py.tiling.linear.linear import LinearTiling


@dataclass(frozen=True)
class PackedLinear(Op):
    """Linear or, given experts, GroupedLinear.

    Without a format the weight is rows as a library takes them, with a scale for each row or for each group of it.
    """

    inputs = ("x", "weight", "scales", "bias", "residual", "live", "experts")
    optional = inputs[2:]
    kernel = LinearTiling

    stands_for: str
    shape: Shape  # of the weight before it was packed
    format: Format
    decoding: Decoding
    dtype: DType
    activation: tuple[Instruction, ...]
    gated: bool
    fast: bool
    rounds: bool  # x to bf16

    @property
    def name(self) -> str:
        return self.stands_for

    def infer(self, x: TensorSpec, *others: TensorSpec | None) -> list[TensorSpec]:
        rows = experts.shape if (experts := others[-1]) else x.shape[:-1]
        return [TensorSpec((*rows, self.shape[-2] // (1 + self.gated)), self.dtype)]

    def can_write(self, out: View) -> bool:
        return out.has_even_rows

    def lower(self, emit: Lowering, *views: Any) -> None:
        x, weight, scales, bias, residual, live, experts, out = views
        matrices, (outputs, depth) = math.prod(self.shape[:-2]), self.shape[-2:]
        rows = experts.shape if experts else (1, math.prod(x.shape[:-1]))
        groups = scales.shape[-1:] if scales and not self.format and scales.rank == weight.rank else ()
        emit.launch(
            LinearTiling(
                x=for_each_choice(emit, x, experts) if experts else emit.rows(x, *rows, depth),
                weight=weight if self.format else emit.rows(weight, matrices, outputs, weight.shape[-1]),
                scales=emit.rows(scales, matrices, outputs, *groups),
                bias=emit.rows(bias, matrices, outputs),
                residual=emit.rows(residual, *rows, out.shape[-1]),
                live=live and emit.reshape(live, *rows),
                experts=experts,
                out=emit.rows(out, *rows, out.shape[-1]),
                depth=depth,
                matrices=matrices,
                format=self.format,
                decoding=self.decoding,
                activation=self.activation,
                gated=self.gated,
                fast=self.fast,
            )
        )


@dataclass(frozen=True)
class Embedding(Op):
    """Rows of a packed weight, in fp32."""

    inputs = ("panels", "indices")
    kernel = EmbeddingTiling

    rows: int
    width: int
    format: Format
    decoding: Decoding

    def infer(self, _panels: TensorSpec, indices: TensorSpec) -> list[TensorSpec]:
        return [TensorSpec((*indices.shape, self.width), DType.FLOAT32)]

    def lower(self, emit: Lowering, panels: View, indices: View, out: View) -> None:
        count = indices.numel
        indices, out = emit.reshape(indices, count), emit.rows(out, count, self.width)
        emit.launch(
            EmbeddingTiling(
                panels=panels, indices=indices, out=out, rows=self.rows, format=self.format, decoding=self.decoding
            )
        )
