"""Linear: matrix products with a weight given at the call. The planner packs those that are constant."""

import math
from dataclasses import dataclass

from torch import Tensor

from atb_py.errors import expect
from atb_py.kernels.lowering import Lowering
from atb_py.ops.base import checks as check
from atb_py.ops.base.call import Call, unit_call
from atb_py.ops.base.enums import AclDataType, dtype_of
from atb_py.ops.base.op import Composed, Emitter, Op, Value, wide
from atb_py.ops.base.param import Binding, Choice, Param, present, unsupported
from atb_py.ops.linear.int8_linear import Int8Linear
from atb_py.ops.linear.projection import Projection
from atb_py.ops.movement.transpose import Transpose
from atb_py.tiling.base.spec import FLOATS, DType, TensorSpec
from atb_py.tiling.base.view import View, is_unit
from atb_py.tiling.linear.linear import LinearTiling


class LinearParam(Param):
    """x [m, k] or [B, m, k], weight [n, k] or [B, n, k], then a bias [n] or an accumulator -> [..., m, n].

    With `out_data_type`, x and the weight are int8 and the bias int32, and deq_scale [n] follows: fp32, or its bits
    in 64-bit integers. PER_TOKEN takes token_scale [m] after that, and no bias.

    >>> atb.Operation(atb.LinearParam()).forward([ones(1, 8), ones(2, 8), tensor([0.0, 1.0])])
    [tensor([[8., 9.]])]
    """

    class MatmulType(Choice):
        MATMUL_UNDEFINED = 0
        MATMUL_EIN_SUM = 1

    class QuantMode(Choice):
        QUANT_UNDEFINED = 0
        PER_CHANNEL = 1
        PER_TOKEN = 2

    transpose_a: bool = False
    transpose_b: bool = True
    has_bias: bool = True
    out_data_type: AclDataType = AclDataType.ACL_DT_UNDEFINED
    en_accum: bool = False
    matmul_type: MatmulType = MatmulType.MATMUL_UNDEFINED
    quant_mode: QuantMode = QuantMode.QUANT_UNDEFINED

    def _bind(self) -> Binding:
        if self.out_data_type != AclDataType.ACL_DT_UNDEFINED:
            return self._bind_int8()
        expect(not self.quant_mode, "out_data_type", f"a float type with {self.quant_mode.name}", "none")
        expect(not (self.en_accum and self.has_bias), "has_bias", "False with en_accum", True)
        ein_sum = self.matmul_type == self.MatmulType.MATMUL_EIN_SUM
        for name in ("has_bias", "en_accum", "transpose_a"):
            expect(not (ein_sum and getattr(self, name)), name, "False with MATMUL_EIN_SUM", True)
        inputs = present(x=True, weight=True, bias=self.has_bias, accum=self.en_accum)
        return Binding(Matmul(self.transpose_a, self.transpose_b, ein_sum), inputs)

    def _bind_int8(self) -> Binding:
        if (dtype := dtype_of("out_data_type", self.out_data_type)) not in FLOATS:
            raise unsupported("out_data_type", self.out_data_type)
        self._only_default("en_accum", "matmul_type", within="int8 operands")
        per_token = self.quant_mode == self.QuantMode.PER_TOKEN
        expect(not (per_token and self.has_bias), "has_bias", "False with PER_TOKEN", True)
        inputs = present(x=True, weight=True, bias=self.has_bias, deq_scale=True, token_scale=per_token)
        return Binding(Matmul(self.transpose_a, self.transpose_b, dequantized=dtype), inputs)


@dataclass(frozen=True)
class Matmul(Composed):
    """ATB's arrangements of the operands, as views around Linear."""

    inputs = ("x", "weight", "bias", "accum", "deq_scale", "token_scale")
    optional = inputs[2:]

    transpose_a: bool
    transpose_b: bool
    ein_sum: bool = False
    dequantized: DType | None = None  # the result's dtype, if the operands are int8

    @property
    def name(self) -> str:
        return "Linear"

    def compose(
        self, emit: Emitter, x: Value, weight: Value, bias: Value | None, accum: Value | None, *scales: Value | None
    ) -> list[Value]:
        check.min_rank("weight", weight.spec, 2)
        if self.transpose_a:
            check.min_rank("x", x.spec, 2)
            [x] = emit(Transpose.swapping(x.spec.rank, -1, -2), x)
        if not self.transpose_b:
            [weight] = emit(Transpose.swapping(weight.spec.rank, -1, -2), weight)
        if self.dequantized:
            return emit(Int8Linear(self.dequantized), x, weight, bias, *scales)
        if self.ein_sum:
            check.shape("x", x.spec, "m", "batch", "k")
            swap = Transpose((1, 0, 2))
            return emit(swap, *emit(Linear(), *emit(swap, x), weight))
        return emit(AccumulateLinear(), x, weight, accum) if accum else emit(Linear(), x, weight, bias)


@dataclass(frozen=True)
class Linear(Projection):
    """activation(x @ weight^T + bias) + residual. A weight with batch axes shares them with x.

    >>> Linear().infer(TensorSpec([2, 8], "float32"), TensorSpec([4, 8], "float32"), None, None)
    [float32[2, 4]]
    """

    inputs = ("x", "weight", "bias", "residual")
    optional = inputs[2:]

    def infer(
        self, x: TensorSpec, weight: TensorSpec, bias: TensorSpec | None, residual: TensorSpec | None
    ) -> list[TensorSpec]:
        check.floats(x=x, weight=weight, bias=bias, residual=residual)
        check.min_rank("x", x, 1)
        batch = x.shape[:-2] if weight.rank > 2 else ()
        check.shape("weight", weight, *batch, "outputs", x.shape[-1])
        outputs = weight.shape[-2]
        if bias and not (batch and bias.shape == (*batch, outputs)):
            check.parameter("bias", bias, outputs)
        shape = (*x.shape[:-1], outputs // 2 if self.gated else outputs)
        check.shape("residual", residual, *shape)
        return [TensorSpec(shape, x.dtype)]

    def reference(self, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None) -> list[Tensor]:
        y = wide(x) @ wide(weight).mT
        if bias is not None:
            y = y + (bias.flatten() if bias.numel() == y.shape[-1] else bias.unsqueeze(-2))
        y = self._activated(y)
        return [y if residual is None else y + residual]

    def can_write(self, out: View) -> bool:
        return out.has_even_rows

    def lower(self, emit: Lowering, x: View, weight: View, bias: View | None, residual: View | None, out: View) -> None:
        batch, (outputs, depth) = math.prod(weight.shape[:-2]), weight.shape[-2:]
        rows, columns = x.shape[-2] if weight.rank > 2 else math.prod(x.shape[:-1]), out.shape[-1]
        weight = emit.reshape(weight, batch, outputs, depth)
        if bias:
            bias = emit.rows(bias, math.prod(bias.shape[:-1]), outputs).expand((batch, outputs))
        emit.launch(
            LinearTiling(
                x=emit.rows(x, batch, rows, depth),
                weight=weight if is_unit(weight.strides[1]) else emit.rows(weight),
                bias=bias,
                residual=emit.rows(residual, batch, rows, columns),
                out=emit.rows(out, batch, rows, columns),
                depth=depth,
                matrices=batch,
                activation=self.activation,
                gated=self.gated,
            )
        )


@dataclass(frozen=True)
class AccumulateLinear(Op):
    """accum += x @ weight^T."""

    inputs = ("x", "weight", "accum")
    writes = ("accum",)
    kernel = LinearTiling

    @property
    def output_count(self) -> int:
        return 0

    def infer(self, x: TensorSpec, weight: TensorSpec, accum: TensorSpec) -> list[TensorSpec]:
        check.floats(accum=accum)
        check.shape("accum", accum, *Linear().infer(x, weight, None, None)[0].shape)
        return []

    def reference(self, x: Tensor, weight: Tensor, accum: Tensor) -> list[Tensor]:
        accum.copy_(Linear().reference(x, weight, None, accum)[0])
        return []

    def lower(self, emit: Lowering, x: View, weight: View, accum: View) -> None:
        out = accum if accum.is_dense else emit.temporary(accum)
        Linear().lower(emit, x, weight, None, accum, out)
        if out is not accum:
            emit.copy(out, accum)


@unit_call()
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, out: Tensor | None = None) -> Call[Tensor]:
    """x [..., k] @ weight [n, k]^T + bias [n]. Gives [..., n], in x's dtype.

    A weight that a graph captures is packed once, and runs faster.

    >>> atb.linear(ones(1, 8), ones(2, 8), tensor([0.0, 1.0]))
    tensor([[8., 9.]])
    """
    return Call(Linear, x, weight, bias, out=out)
