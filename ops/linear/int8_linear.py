"""Linear on int8 operands, as ATB has it: an exact integer product, then scales."""

import math
from dataclasses import dataclass

import torch

from atb_py.errors import expect
from atb_py.kernels.lowering import Lowering
from atb_py.ops.base import checks as check
from atb_py.ops.base.op import Op
from atb_py.tiling.base.spec import DType, Shape, TensorSpec
from atb_py.tiling.base.view import View
from atb_py.tiling.linear.linear import MAX_INT8_DEPTH, LinearTiling

SCALES = (DType.FLOAT32, DType.INT64, DType.UINT64)  # the integers hold the bits of an fp32

_EXACT_IN_FLOAT32 = 1024  # this many products of int8 values sum to at most 2^24


@dataclass(frozen=True)
class Int8Linear(Op):
    """(x @ weight^T + bias) * deq_scale * token_scale. A weight with batch axes shares them with x."""

    inputs = ("x", "weight", "bias", "deq_scale", "token_scale")
    optional = ("bias", "token_scale")
    kernel = LinearTiling

    dtype: DType

    @property
    def name(self) -> str:
        return "Linear"

    def infer(
        self,
        x: TensorSpec,
        weight: TensorSpec,
        bias: TensorSpec | None,
        scale: TensorSpec,
        token_scale: TensorSpec | None,
    ) -> list[TensorSpec]:
        check.dtypes([DType.INT8], x=x, weight=weight)
        check.dtypes([DType.INT32], bias=bias)
        check.dtypes(SCALES, deq_scale=scale)
        check.dtypes([DType.FLOAT32], token_scale=token_scale)
        check.min_rank("x", x, 2)
        batch = x.shape[:-2] if weight.rank > 2 else ()
        check.shape("weight", weight, *batch, "outputs", x.shape[-1])
        expect(x.shape[-1] <= MAX_INT8_DEPTH, "x", f"at most {MAX_INT8_DEPTH} columns, as the sums are int32", x)
        outputs = weight.shape[-2]
        _check_vector("bias", bias, batch, outputs)
        _check_vector("deq_scale", scale, batch, outputs)
        _check_vector("token_scale", token_scale, x.shape[:-2], x.shape[-2])
        return [TensorSpec((*x.shape[:-1], outputs), self.dtype)]

    def reference(
        self,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        scale: torch.Tensor,
        token_scale: torch.Tensor | None,
    ) -> list[torch.Tensor]:
        # Accelerators have no general integer product, but short runs are exact in floats.
        runs = zip(x.split(_EXACT_IN_FLOAT32, -1), weight.split(_EXACT_IN_FLOAT32, -1), strict=True)
        sums = torch.stack([(a.float() @ b.float().mT).long() for a, b in runs]).sum(0)
        if bias is not None:
            sums = sums + _squeezed(bias, weight).unsqueeze(-2)
        y = sums * _squeezed(unpacked(scale), weight).unsqueeze(-2)
        return [y if token_scale is None else y * _squeezed(token_scale, x).unsqueeze(-1)]

    def lower(
        self, emit: Lowering, x: View, weight: View, bias: View | None, scale: View, token_scale: View | None, out: View
    ) -> None:
        batch, (columns, depth) = math.prod(weight.shape[:-2]), weight.shape[-2:]
        rows = x.shape[-2] if weight.rank > 2 else math.prod(x.shape[:-1])

        def by_column(vector: View) -> View:
            return emit.rows(vector, math.prod(vector.shape[:-1]), columns).expand((batch, columns))

        if token_scale:
            token_scale = emit.reshape(token_scale, *check.squeezed(token_scale.shape)).expand(x.shape[:-1])
        emit.launch(
            LinearTiling(
                x=emit.rows(x, batch, rows, depth),
                weight=emit.rows(weight, batch, columns, depth),
                bias=bias and by_column(bias),
                scales=by_column(scale),
                row_scales=token_scale and emit.reshape(token_scale, batch, rows),
                out=emit.rows(out, batch, rows, columns),
                depth=depth,
                matrices=batch,
            )
        )


def unpacked(scale: torch.Tensor) -> torch.Tensor:
    """ATB passes some fp32 scales as their bits, in the low halves of 64-bit integers."""
    return scale if scale.is_floating_point() else scale.view(torch.int64).int().view(torch.float32)


def _check_vector(name: str, spec: TensorSpec | None, batch: Shape, size: int) -> None:
    """One vector for all, or one for each batch entry."""
    fits = not spec or check.squeezed(spec.shape) == (size,) or spec.shape == (*batch, size)
    expect(fits, name, f"shape [{size}]" + (f" or {[*batch, size]}" if batch else ""), spec)


def _squeezed(vector: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    """Without the leading axes of size 1 that the matrix's batch does not have."""
    return vector.reshape(vector.shape[1 - matrix.dim() :])
