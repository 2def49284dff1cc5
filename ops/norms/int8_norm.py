"""RmsNorm and LayerNorm that write int8, in one pass."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch

from atb_py.errors import expect
from atb_py.kernels.lowering import Lowering
from atb_py.ops.base import checks as check
from atb_py.ops.base.enums import DynamicQuantType, QuantType
from atb_py.ops.base.heads import statistics
from atb_py.ops.base.op import Op, wide
from atb_py.ops.base.param import Binding, unsupported
from atb_py.ops.norms.to_int8 import by_row_peak, to_int8
from atb_py.tiling.base.heads import NormKind
from atb_py.tiling.base.spec import DType, TensorSpec
from atb_py.tiling.base.view import View
from atb_py.tiling.norms.to_int8 import ToInt8Tiling


def wants_int8(struct: str, quant_type: QuantType) -> bool:
    if quant_type not in (QuantType.QUANT_UNQUANT, QuantType.QUANT_INT8):
        raise unsupported(f"{struct}.quant_type", quant_type)
    return quant_type == QuantType.QUANT_INT8


def check_dynamic(dynamic: DynamicQuantType) -> None:
    """As in ATB, the symmetric type is accepted even where nothing is quantized."""
    if dynamic == DynamicQuantType.DYNAMIC_QUANT_ASYMMETRIC:
        raise unsupported("norm_param.dynamic_quant_type", dynamic)


def bind_int8_norm(kind: NormKind, eps: float, dynamic: DynamicQuantType) -> Binding:
    """The mode without a residual, which is the same for both norms."""
    if dynamic == DynamicQuantType.DYNAMIC_QUANT_SYMMETRIC:
        return Binding(Int8Norm(kind, eps, ("out", "row_scale")), ("x", "gamma", "beta"))
    return Binding(Int8Norm(kind, eps, ("out",)), ("x", "gamma", "beta", "scale", "offset"))


@dataclass(frozen=True)
class Int8Norm(Op):
    """out = normed / scale + offset, where normed = norm(x + residual) * gamma + beta along the last axis.

    Without a scale, each row finds its own, as in DynamicToInt8.
    """

    inputs = ("x", "residual", "gamma", "beta", "scale", "offset")
    optional = ("residual", "beta", "scale", "offset")
    kernel = ToInt8Tiling

    kind: NormKind
    eps: float
    results: tuple[Literal["out", "summed", "normed", "row_scale"], ...]

    @property
    def name(self) -> str:
        return f"{self.kind.name.title()}Norm"

    @property
    def output_count(self) -> int:
        return len(self.results)

    def infer(
        self,
        x: TensorSpec,
        residual: TensorSpec | None,
        gamma: TensorSpec,
        beta: TensorSpec | None,
        scale: TensorSpec | None,
        offset: TensorSpec | None,
    ) -> list[TensorSpec]:
        check.floats(x=x, residual=residual, scale=scale)
        check.dtypes([DType.INT8], offset=offset)
        check.epsilon("eps", self.eps)
        check.min_rank("x", x, 1)
        check.shape("residual", residual, *x.shape)
        check.parameter("gamma", gamma, x.shape[-1])
        check.parameter("beta", beta, x.shape[-1])
        for name, spec in (("scale", scale), ("offset", offset)):
            expect(not spec or spec.numel == 1, name, "one value", spec)
        specs = {"out": TensorSpec(x.shape, DType.INT8), "row_scale": TensorSpec(x.shape[:-1], DType.FLOAT32)}
        return [specs.get(name, x) for name in self.results]

    def reference(self, x: Any, residual: Any, gamma: Any, beta: Any, scale: Any, offset: Any) -> list[torch.Tensor]:
        summed = wide(x) if residual is None else wide(x) + residual
        mean, rstd = statistics(self.kind, summed, self.eps)
        normed = (summed - mean) * rstd * gamma.flatten() + (0 if beta is None else beta.flatten())
        results = {"summed": summed, "normed": normed}
        if scale is None:
            results["out"], results["row_scale"] = by_row_peak(normed)
        else:
            results["out"] = to_int8(normed / scale.flatten() + (0 if offset is None else offset.flatten()))
        return [results[name] for name in self.results]

    def lower(
        self,
        emit: Lowering,
        x: View,
        residual: View | None,
        gamma: View,
        beta: View | None,
        scale: View | None,
        offset: View | None,
        *outputs: View,
    ) -> None:
        rows, width = math.prod(x.shape[:-1]), x.shape[-1]
        results = dict(zip(self.results, outputs, strict=True))
        emit.launch(
            ToInt8Tiling(
                x=emit.rows(x, rows, width),
                residual=emit.rows(residual, rows, width),
                gamma=emit.rows(gamma, width),
                beta=emit.rows(beta, width),
                scale=emit.rows(scale, 1),
                offset=emit.rows(offset, 1),
                out=emit.rows(results["out"], rows, width),
                summed=emit.rows(results.get("summed"), rows, width),
                normed=emit.rows(results.get("normed"), rows, width),
                row_scale=emit.rows(results.get("row_scale"), rows),
                kind=self.kind,
                eps=self.eps,
            )
        )
