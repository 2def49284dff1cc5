"""LayerNorm, with an optional residual sum before or after it."""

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
from atb_py.ops.base.param import Binding, Choice, Fields, Param, unsupported
from atb_py.ops.norms.int8_norm import Int8Norm, bind_int8_norm, check_dynamic, wants_int8
from atb_py.ops.norms.rms_norm import normed_axes
from atb_py.tiling.base.heads import NormKind
from atb_py.tiling.base.spec import DType, TensorSpec
from atb_py.tiling.base.view import View
from atb_py.tiling.norms.norm import NormTiling


class LayerNormParam(Param):
    """NORM: x, gamma, beta -> y. PRENORM: x, residual, gamma, beta -> y, sum. POSTNORM: the same -> y.

    With QUANT_INT8, q is int8. NORM: x, gamma, beta, scale, offset -> q, or if dynamic x, gamma, beta -> q, scale.
    POSTNORM: x, residual, gamma, beta, scale, offset -> y, q; as in ATB, it has no zoom.

    >>> param = atb.LayerNormParam("layer_norm_norm", {"begin_norm_axis": 1})
    >>> atb.Operation(param).forward([tensor([[10.0, 30.0]]), ones(2), zeros(2)])[0].round()
    tensor([[-1.,  1.]])
    """

    class LayerNormType(Choice):
        LAYER_NORM_UNDEFINED = 0
        LAYER_NORM_NORM = 1
        LAYER_NORM_PRENORM = 2
        LAYER_NORM_POSTNORM = 3
        LAYER_NORM_MAX = 4

    class NormParam(Fields):
        quant_type: QuantType = QuantType.QUANT_UNQUANT
        epsilon: float = 1e-5
        begin_norm_axis: int = 0
        begin_params_axis: int = 0
        dynamic_quant_type: DynamicQuantType = DynamicQuantType.DYNAMIC_QUANT_UNDEFINED

    class PreNormParam(Fields):
        quant_type: QuantType = QuantType.QUANT_UNQUANT
        epsilon: float = 1e-5
        op_mode: int = 0
        zoom_scale_value: float = 1.0

    class PostNormParam(PreNormParam):
        pass

    layer_type: LayerNormType = LayerNormType.LAYER_NORM_UNDEFINED
    norm_param: NormParam = Field(default_factory=NormParam)
    pre_norm_param: PreNormParam = Field(default_factory=PreNormParam)
    post_norm_param: PostNormParam = Field(default_factory=PostNormParam)

    def _bind(self) -> Binding:
        kinds = self.LayerNormType
        if self.layer_type == kinds.LAYER_NORM_NORM:
            return self._bind_norm(self.norm_param)
        if self.layer_type not in (kinds.LAYER_NORM_PRENORM, kinds.LAYER_NORM_POSTNORM):
            raise unsupported("layer_type", self.layer_type)
        keep_sum = self.layer_type == kinds.LAYER_NORM_PRENORM
        name = "pre_norm_param" if keep_sum else "post_norm_param"
        self._only_default(f"{name}.op_mode", *[f"{name}.quant_type"] * keep_sum)
        fields = getattr(self, name)
        if wants_int8(name, fields.quant_type):
            return Binding(Int8Norm(NormKind.LAYER, fields.epsilon, ("normed", "out")), Int8Norm.inputs)
        op = LayerNorm(fields.epsilon, keep_sum, zoom=fields.zoom_scale_value)
        return Binding(op, ("x", "residual", "gamma", "beta"))

    def _bind_norm(self, norm: NormParam) -> Binding:
        check_dynamic(norm.dynamic_quant_type)
        if wants_int8("norm_param", norm.quant_type):
            return bind_int8_norm(NormKind.LAYER, norm.epsilon, norm.dynamic_quant_type)
        return Binding(LayerNorm(norm.epsilon, first_axis=norm.begin_norm_axis), ("x", "gamma", "beta"))


@dataclass(frozen=True)
class LayerNorm(Op):
    inputs = ("x", "gamma", "beta", "residual")
    optional = inputs[1:]
    kernel = NormTiling
    only_enqueues = True

    eps: float
    keep_sum: bool = False
    first_axis: int | None = None  # by default the axes that gamma covers, or the last
    zoom: float = 1.0  # scales the residual
    dtype: DType | None = None  # of the norm; by default x's
    residual_after: bool = False  # it is added to the norm, and not to x

    @property
    def output_count(self) -> int:
        return 1 + self.keep_sum

    def _first_axis(self, rank: int, gamma: TensorSpec | Tensor | None) -> int:
        if self.first_axis is None:
            return max(rank - normed_axes(gamma), 0)
        return check.axis("begin_norm_axis", self.first_axis, rank)

    def infer(
        self, x: TensorSpec, gamma: TensorSpec | None, beta: TensorSpec | None, residual: TensorSpec | None
    ) -> list[TensorSpec]:
        check.floats(x=x, residual=residual)
        check.epsilon("eps", self.eps)
        check.min_rank("x", x, 1)
        check.shape("residual", residual, *x.shape)
        normed = x.shape[self._first_axis(x.rank, gamma) :]
        check.parameter("gamma", gamma, *normed)
        check.parameter("beta", beta, *normed)
        return [TensorSpec(x.shape, self.dtype or x.dtype), x][: self.output_count]

    def reference(
        self,
        x: Tensor,
        gamma: Tensor | None,
        beta: Tensor | None,
        residual: Tensor | None,
    ) -> list[Tensor]:
        residual, later = (None, residual) if self.residual_after else (residual, None)
        total = wide(x) if residual is None else wide(x) + self.zoom * wide(residual)
        rows = total.flatten(self._first_axis(x.dim(), gamma))
        mean, rstd = statistics(NormKind.LAYER, rows, self.eps)
        y = (rows - mean) * rstd
        y = y if gamma is None else y * gamma.flatten()
        y = y if beta is None else y + beta.flatten()
        y = y.reshape(x.shape)
        return [y if later is None else y + later, total][: self.output_count]

    def lower(
        self,
        emit: Lowering,
        x: View,
        gamma: View | None,
        beta: View | None,
        residual: View | None,
        *outputs: View,
    ) -> None:
        first = self._first_axis(x.rank, gamma)
        rows, width = math.prod(x.shape[:first]), math.prod(x.shape[first:])
        emit.launch(
            NormTiling(
                x=emit.rows(x, rows, width),
                residual=emit.rows(residual, rows, width),
                gamma=emit.rows(gamma, width),
                beta=emit.rows(beta, width),
                out=emit.rows(outputs[0], rows, width),
                summed=emit.rows(outputs[1], rows, width) if self.keep_sum else None,
                kind=NormKind.LAYER,
                eps=self.eps,
                zoom=self.zoom,
                residual_after=self.residual_after,
            )
        )


@unit_call(
    Operator("layer_norm", returns="Tensor", fixed={"residual": None}),
    Operator("add_layer_norm", "Tensor x, Tensor residual, Tensor? gamma, Tensor? beta, float eps", "(Tensor, Tensor)"),
)
def layer_norm(
    x: Tensor,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    out: Any = None,
) -> Call[Any]:
    """Norms x [..., n] over the axes that gamma and beta [n] cover, and keeps its shape.

    Given a residual, gives the norm of x + residual, and that sum.

    >>> atb.layer_norm(tensor([[1.0, 3.0]]), ones(2), zeros(2), eps=0)
    tensor([[-1.,  1.]])
    """
    return Call(LayerNorm, x, gamma, beta, residual, out=out, eps=eps, keep_sum=residual is not None)
