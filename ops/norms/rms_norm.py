"""RmsNorm, with an optional residual sum before it."""

import math
from dataclasses import dataclass
from typing import Any

from pydantic import Field
from torch import Tensor

from atb_py.kernels.lowering import Lowering
from atb_py.ops.base import checks as check
from atb_py.ops.base.call import Call, Operator, unit_call
from atb_py.ops.base.enums import DynamicQuantType, QuantType
from atb_py.ops.base.heads import statistics
from atb_py.ops.base.op import Op, wide
from atb_py.ops.base.param import Binding, Choice, Fields, Param, present, unsupported
from atb_py.ops.norms.int8_norm import Int8Norm, bind_int8_norm, check_dynamic, wants_int8
from atb_py.tiling.base.heads import NormKind
from atb_py.tiling.base.spec import DType, TensorSpec
from atb_py.tiling.base.view import View
from atb_py.tiling.norms.norm import NormTiling

_FLOAT32_EPSILON = 2.0**-23


class RmsNormParam(Param):
    """NORM: x, gamma -> y, {rstd}. PRENORM: x, {bias}, residual, gamma -> y, sum. POSTNORM: the same -> y.

    With QUANT_INT8, q is int8. NORM: x, gamma, beta, scale, offset -> q, or if dynamic x, gamma, beta -> q, scale.
    PRENORM: x, residual, gamma, beta, scale, offset -> q, sum. POSTNORM: the same without beta -> q, y.

    >>> atb.Operation(atb.RmsNormParam("rms_norm_norm")).forward([tensor([[3.0, -3.0]]), tensor([1.0, 2.0])])[0].round()
    tensor([[ 1., -2.]])
    """

    class RmsNormType(Choice):
        RMS_NORM_UNDEFINED = 0
        RMS_NORM_NORM = 1
        RMS_NORM_PRENORM = 2
        RMS_NORM_POSTNORM = 3

    class PrecisionMode(Choice):
        HIGH_PRECISION_MODE = 0
        HIGH_PERFORMANCE_MODE = 1

    class ModelType(Choice):
        LLAMA_MODEL = 0
        GEMMA_MODEL = 1

    class NormParam(Fields):
        quant_type: QuantType = QuantType.QUANT_UNQUANT
        epsilon: float = 1e-5
        layer_norm_eps: float = 1e-5
        rstd: bool = False
        precision_mode: "RmsNormParam.PrecisionMode" = Field(default=0, validate_default=True)
        model_type: "RmsNormParam.ModelType" = Field(default=0, validate_default=True)
        dynamic_quant_type: DynamicQuantType = DynamicQuantType.DYNAMIC_QUANT_UNDEFINED

    class PreNormParam(Fields):
        quant_type: QuantType = QuantType.QUANT_UNQUANT
        epsilon: float = 1e-5
        has_bias: bool = False

    class PostNormParam(PreNormParam):
        pass

    layer_type: RmsNormType = RmsNormType.RMS_NORM_UNDEFINED
    norm_param: NormParam = Field(default_factory=NormParam)
    pre_norm_param: PreNormParam = Field(default_factory=PreNormParam)
    post_norm_param: PostNormParam = Field(default_factory=PostNormParam)

    def _bind(self) -> Binding:
        if self.layer_type == self.RmsNormType.RMS_NORM_UNDEFINED:
            raise unsupported("layer_type", self.layer_type)
        if self.layer_type == self.RmsNormType.RMS_NORM_NORM:
            return self._bind_norm(self.norm_param)
        keep_sum = self.layer_type == self.RmsNormType.RMS_NORM_PRENORM
        name = "pre_norm_param" if keep_sum else "post_norm_param"
        fields = getattr(self, name)
        if wants_int8(name, fields.quant_type):
            self._only_default(f"{name}.has_bias", within="QUANT_INT8")
            op = Int8Norm(NormKind.RMS, fields.epsilon, ("out", "summed" if keep_sum else "normed"))
            return Binding(op, present(x=True, residual=True, gamma=True, beta=keep_sum, scale=True, offset=True))
        inputs = present(x=True, bias=fields.has_bias, residual=True, gamma=True)
        return Binding(RmsNorm(fields.epsilon, keep_sum), inputs)

    def _bind_norm(self, norm: NormParam) -> Binding:
        check_dynamic(norm.dynamic_quant_type)
        if wants_int8("norm_param", norm.quant_type):
            self._only_default("norm_param.rstd", "norm_param.model_type", within="QUANT_INT8")
            return bind_int8_norm(NormKind.RMS, norm.epsilon, norm.dynamic_quant_type)
        return Binding(RmsNorm(norm.epsilon, keep_rstd=norm.rstd, gemma=bool(norm.model_type)), ("x", "gamma"))


@dataclass(frozen=True)
class RmsNorm(Op):
    """Over the axes that gamma covers, or the last if there is no gamma."""

    inputs = ("x", "gamma", "residual", "bias")
    optional = inputs[1:]
    kernel = NormTiling
    only_enqueues = True

    eps: float
    keep_sum: bool = False
    keep_rstd: bool = False
    gemma: bool = False  # scales by 1 + gamma
    dtype: DType | None = None  # of the norm; by default x's
    residual_after: bool = False  # it is added to the norm, and not to x

    @property
    def output_count(self) -> int:
        return 1 + self.keep_sum + self.keep_rstd

    def infer(
        self, x: TensorSpec, gamma: TensorSpec | None, residual: TensorSpec | None, bias: TensorSpec | None
    ) -> list[TensorSpec]:
        check.floats(x=x, residual=residual)
        check.epsilon("eps", self.eps)
        check.min_rank("x", x, 1)
        check.shape("residual", residual, *x.shape)
        axes = normed_axes(gamma)
        check.parameter("gamma", gamma, *x.shape[-axes:])
        check.parameter("bias", bias, *x.shape[-axes:])
        rstd = TensorSpec(x.shape[:-axes] + (1,) * axes, DType.FLOAT32)
        return [TensorSpec(x.shape, self.dtype or x.dtype), *[x] * self.keep_sum, *[rstd] * self.keep_rstd]

    def reference(
        self,
        x: Tensor,
        gamma: Tensor | None,
        residual: Tensor | None,
        bias: Tensor | None,
    ) -> list[Tensor]:
        axes, total = normed_axes(gamma), wide(x)
        residual, later = (None, residual) if self.residual_after else (residual, None)
        for addend in (bias, residual):
            total = total if addend is None else (total + addend).reshape(x.shape)
        rows = total.flatten(-axes)
        _, rstd = statistics(NormKind.RMS, rows, self.eps)
        y = rows * rstd if gamma is None else rows * rstd * (wide(gamma).flatten() + self.gemma)
        rstd = rstd.reshape(*x.shape[:-axes], *[1] * axes)
        y = y.reshape(x.shape)
        return [y if later is None else y + later, *[total] * self.keep_sum, *[rstd] * self.keep_rstd]

    def lower(
        self,
        emit: Lowering,
        x: View,
        gamma: View | None,
        residual: View | None,
        bias: View | None,
        *outputs: View,
    ) -> None:
        axes, out = normed_axes(gamma), outputs[0]
        rows, width = math.prod(x.shape[:-axes]), math.prod(x.shape[-axes:])
        emit.launch(
            NormTiling(
                x=emit.rows(x, rows, width),
                bias=emit.rows(bias, width),
                residual=emit.rows(residual, rows, width),
                gamma=emit.rows(gamma, width),
                out=emit.rows(out, rows, width),
                summed=emit.rows(outputs[1], rows, width) if self.keep_sum else None,
                rstd=emit.rows(outputs[-1], rows) if self.keep_rstd else None,
                kind=NormKind.RMS,
                eps=self.eps,
                gamma_offset=float(self.gemma),
                residual_after=self.residual_after,
            )
        )


def normed_axes(gamma: TensorSpec | Tensor | None) -> int:
    return 1 if gamma is None else max(len(check.squeezed(tuple(gamma.shape))), 1)


@unit_call(
    Operator("rms_norm", returns="Tensor", fixed={"residual": None}),
    Operator("add_rms_norm", "Tensor x, Tensor residual, Tensor? gamma, float eps", "(Tensor, Tensor)"),
)
def rms_norm(
    x: Tensor,
    gamma: Tensor | None = None,
    eps: float = _FLOAT32_EPSILON,
    *,
    residual: Tensor | None = None,
    out: Any = None,
) -> Call[Any]:
    """Norms x [..., n] over the axes that gamma [n] covers, and keeps its shape.

    Given a residual, gives the norm of x + residual, and that sum.

    >>> atb.rms_norm(tensor([[3.0, -3.0]]), gamma=tensor([1.0, 2.0]), eps=0)
    tensor([[ 1., -2.]])
    """
    return Call(RmsNorm, x, gamma, residual, out=out, eps=eps, keep_sum=residual is not None)
