"""GroupedLinear: each token's product with the weights of the experts that it chose."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from atb_py.errors import AtbError, expect
from atb_py.kernels.lowering import Lowering
from atb_py.ops.base import checks as check
from atb_py.ops.base.call import Call, Operator, unit_call
from atb_py.ops.base.op import Composed, Emitter, Value, wide
from atb_py.ops.elementwise.activation import activation_of_type
from atb_py.ops.elementwise.elementwise import Elementwise, ProgramWriter, plain, with_scalar
from atb_py.ops.experts.weighted_sum import WeightedSum
from atb_py.ops.linear.projection import Projection
from atb_py.tiling.base.spec import DType, TensorSpec
from atb_py.tiling.base.view import View
from atb_py.tiling.elementwise.elementwise import Instruction, Opcode
from atb_py.tiling.linear.linear import LinearTiling


@dataclass(frozen=True)
class GroupedLinear(Projection):
    inputs = ("x", "weight", "experts", "bias")
    optional = inputs[3:]

    dtype: DType | None = None  # by default x's

    def infer(
        self, x: TensorSpec, weight: TensorSpec, experts: TensorSpec, bias: TensorSpec | None
    ) -> list[TensorSpec]:
        check.floats(x=x, weight=weight, bias=bias)
        check.indices(experts=experts)
        check.shape("experts", experts, "tokens", "choices")
        check.shape("weight", weight, "experts", "columns", "depth")
        count, rows, depth = weight.shape
        check.shape("bias", bias, count, rows)
        check.shape("x", x, *experts.shape[: 2 if x.rank == 3 else 1], depth)
        expect(not self.gated or rows % 2 == 0, "weight", "as many rows for up as for the gate", weight)
        return [TensorSpec((*experts.shape, rows // (1 + self.gated)), self.dtype or x.dtype)]

    def reference(self, x: Tensor, weight: Tensor, experts: Tensor, bias: Tensor | None) -> list[Tensor]:
        x, experts = wide(x if x.dim() == 3 else x.unsqueeze(1)).expand(*experts.shape, -1), experts.long()
        y = x.new_zeros(*experts.shape, weight.shape[1])
        for expert in experts.unique().tolist():
            if 0 <= expert < len(weight):
                chose = experts == expert
                y[chose] = x[chose] @ wide(weight[expert]).T + (0 if bias is None else bias[expert])
        return [self._activated(y)]

    def lower(self, emit: Lowering, x: View, weight: View, experts: View, bias: View | None, out: View) -> None:
        emit.launch(
            LinearTiling(
                x=for_each_choice(emit, x, experts),
                weight=emit.rows(weight),
                bias=emit.rows(bias),
                experts=experts,
                out=out,
                depth=weight.shape[2],
                matrices=weight.shape[0],
                activation=self.activation,
                gated=self.gated,
            )
        )


@dataclass(frozen=True)
class MixedLinear(Composed):
    """GroupedLinear, then the weighted sum over each token's choices. The terms stay in fp32."""

    inputs = ("x", "weight", "experts", "weights", "bias")
    optional = inputs[4:]

    product: GroupedLinear

    def compose(
        self, emit: Emitter, x: Value, weight: Value, experts: Value, weights: Value, bias: Value | None
    ) -> list[Any]:
        [parts] = emit(replace(self.product, dtype=DType.FLOAT32), x, weight, experts, bias)
        return emit(WeightedSum(x.dtype), parts, weights)


def for_each_choice(emit: Lowering, x: View, experts: View) -> View:
    """A token's one row serves all of its choices, by a stride of zero."""
    x = emit.rows(x)
    return x if x.rank == 3 else x.strided((*experts.shape, x.shape[1]), (x.strides[0], 0, 1))


@unit_call(
    Operator("grouped_linear", fixed={"bias": None, "activation": None, "limit": None, "up_offset": 0.0}),
    Operator("grouped_linear_with_epilogue"),
)
def grouped_linear(
    x: Tensor,
    weight: Tensor,
    experts: Tensor,
    weights: Tensor | None = None,
    *,
    swiglu: bool = False,
    bias: Tensor | None = None,
    activation: str | None = None,
    limit: float | None = None,
    up_offset: float = 0.0,
    out: Tensor | None = None,
) -> Call[Tensor]:
    """y[t, c] = x[t] @ weight[e]^T + bias[e], where e = experts[t, c], for weight [E, N, D]. Gives [T, k, N].

    x is [T, D], or [T, k, D] with a row for each choice. `activation` is a name that `atb.activation` takes.
    With `swiglu` an expert's rows are its gate and then its up, and N halves: y = f(gate) * (up + up_offset), where
    f is the activation, or SiLU. First, `limit` clamps the gate from above, and up on both sides.
    Given `weights` [T, k], gives the weighted sum over the choices, [T, N].

    >>> weight = tensor([[[1.0, 1.0]], [[10.0, 10.0]]])  # two experts, with one output each
    >>> atb.grouped_linear(ones(1, 2), weight, tensor([[1, 0]])).tolist()
    [[[20.0], [2.0]]]
    """
    epilogue = {"swiglu": swiglu, "activation": activation, "limit": limit, "up_offset": up_offset}
    if weights is None:
        return Call(_grouped, x, weight, experts, bias, out=out, **epilogue)
    return Call(_mixed, x, weight, experts, weights, bias, out=out, **epilogue)


def _mixed(**epilogue: Any) -> MixedLinear:
    return MixedLinear(_grouped(**epilogue))


def _grouped(swiglu: bool, activation: str | None, limit: float | None, up_offset: float) -> GroupedLinear:
    expect(isinstance(swiglu, bool), "swiglu", "True or False", repr(swiglu))
    expect(limit is None or (isinstance(limit, int | float) and limit > 0), "limit", "a positive number", repr(limit))
    expect(isinstance(up_offset, int | float), "up_offset", "a number", repr(up_offset))
    function = plain(Opcode.SILU) if activation is None else activation_of_type(activation)
    if not isinstance(function, Elementwise):
        raise AtbError(f"activation: expected a function of one value, got {activation!r}")
    if swiglu:
        return GroupedLinear(_gate(function, limit, up_offset), gated=True)
    expect(limit is None and not up_offset, "swiglu", "True with a limit or an up_offset", swiglu)
    return GroupedLinear(() if activation is None else function.program)


def _gate(function: Elementwise, limit: float | None, up_offset: float) -> tuple[Instruction, ...]:
    writer, gate, up = ProgramWriter(2), 0, 1
    if limit is not None:
        gate, up = (writer.apply(with_scalar(Opcode.MINIMUM, limit), half) for half in (gate, up))
        up = writer.apply(with_scalar(Opcode.MAXIMUM, -limit), up)
    if up_offset:
        up = writer.apply(with_scalar(Opcode.ADD, up_offset), up)
    writer.apply(plain(Opcode.MUL), writer.apply(function, gate), up)
    return writer.program
