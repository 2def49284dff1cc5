"""MmDeqSwigluQuantMmDeq and its grouped twin: a gated MLP in int8, dense or for each expert's rows."""

from dataclasses import dataclass
from typing import Any, ClassVar

from atb_py.errors import expect
from atb_py.ops.base import checks as check
from atb_py.ops.base.op import Composed, Emitter, Value
from atb_py.ops.base.param import Binding, Choice, Param, unsupported
from atb_py.ops.elementwise.swiglu import Swiglu
from atb_py.ops.experts.sorted_linear import SortedLinear, experts_of_rows
from atb_py.ops.linear.int8_linear import Int8Linear
from atb_py.ops.movement.transdata import plain_weight
from atb_py.ops.movement.transpose import Transpose
from atb_py.ops.movement.views import reshaped
from atb_py.ops.norms.to_int8 import DynamicToInt8
from atb_py.tiling.base.spec import DType


class MlpOutputType(Choice):
    OUTPUT_FLOAT16 = 0
    OUTPUT_BFLOAT16 = 1
    OUTPUT_INVALID = 2


class MlpPermuteType(Choice):
    PERMUTE_N256 = 0
    PERMUTE_N128 = 1
    PERMUTE_INVALID = 2


class MmDeqSwigluQuantMmDeqParam(Param):
    """x [m, k], weight_up [k, 2n], scale_up [2n], token_scale [m], weight_down [k, n], scale_down [k] -> [m, k].

    x and the weights are int8, and so is the SwiGLU between the products, with a scale for each row. The columns of
    weight_up and scale_up come in runs of 256 or 128, each of which is half gate and then half up.

    >>> up, down = (ones(8, 256).char(), ones(256)), (ones(8, 128).char(), ones(8))
    >>> atb.Operation(atb.MmDeqSwigluQuantMmDeqParam()).forward([ones(3, 8).char(), *up, ones(3), *down])[0].shape
    torch.Size([3, 8])
    """

    OutputType: ClassVar = MlpOutputType
    WeightUpPermuteType: ClassVar = MlpPermuteType

    output_type: MlpOutputType = MlpOutputType.OUTPUT_FLOAT16
    weight_up_permute_type: MlpPermuteType = MlpPermuteType.PERMUTE_N256
    transpose_weight_up: bool = False
    transpose_weight_down: bool = True

    def _bind(self) -> Binding:
        return Binding(_mlp(self), tuple(name for name in Int8Mlp.inputs if name != "group_list"))


class GmmDeqSwigluQuantGmmDeqParam(Param):
    """x [m, k], weight_up [E, k, 2n], scale_up [E, 2n], token_scale [m], group_list [E], weight_down [E, k, n],
    scale_down [E, k] -> [m, k].

    MmDeqSwigluQuantMmDeq for each expert's rows, which end at its entry of group_list.

    >>> up, down = (ones(2, 8, 256).char(), ones(2, 256)), (ones(2, 8, 128).char(), ones(2, 8))
    >>> mlps = atb.Operation(atb.GmmDeqSwigluQuantGmmDeqParam())
    >>> mlps.forward([ones(3, 8).char(), *up, ones(3), tensor([1, 3]), *down])[0].shape
    torch.Size([3, 8])
    """

    class GroupListType(Choice):
        GROUP_LIST_CUMSUM = 0
        GROUP_LIST_SINGLE = 1
        GROUP_LIST_INVALID = 2

    OutputType: ClassVar = MlpOutputType
    WeightUpPermuteType: ClassVar = MlpPermuteType

    output_type: MlpOutputType = MlpOutputType.OUTPUT_FLOAT16
    group_list_type: GroupListType = GroupListType.GROUP_LIST_CUMSUM
    weight_up_permute_type: MlpPermuteType = MlpPermuteType.PERMUTE_N256
    transpose_weight_up: bool = False
    transpose_weight_down: bool = True

    def _bind(self) -> Binding:
        self._only_default("group_list_type")
        return Binding(_mlp(self), Int8Mlp.inputs)


def _mlp(param: MmDeqSwigluQuantMmDeqParam | GmmDeqSwigluQuantGmmDeqParam) -> "Int8Mlp":
    for name in ("output_type", "weight_up_permute_type"):
        if (value := getattr(param, name)).name.endswith("INVALID"):
            raise unsupported(name, value)
    dtype, run = DType.BFLOAT16 if param.output_type else DType.FLOAT16, 128 if param.weight_up_permute_type else 256
    return Int8Mlp(dtype, run, param.transpose_weight_up, param.transpose_weight_down)


@dataclass(frozen=True)
class Int8Mlp(Composed):
    inputs = ("x", "weight_up", "scale_up", "token_scale", "group_list", "weight_down", "scale_down")
    optional = ("group_list",)

    dtype: DType
    run: int  # columns of the first product, which are half gate and half up
    transpose_up: bool
    transpose_down: bool

    def compose(self, emit: Emitter, *inputs: Any) -> list[Value]:
        x, up, scale_up, token_scale, ends, down, scale_down = inputs
        check.shape("x", x.spec, "rows", "width")
        up, down = (plain_weight(emit, weight, stacked=bool(ends)) for weight in (up, down))
        check.shape("weight_up", up.spec, *(["experts"] if ends else []), "rows", "columns")
        check.shape("weight_down", down.spec, *up.shape[:-2], "rows", "columns")
        turn = Transpose.swapping(up.spec.rank, -1, -2)
        up, down = (
            w if as_is else emit(turn, w)[0] for w, as_is in ((up, self.transpose_up), (down, self.transpose_down))
        )
        rows, width = x.shape[0], up.shape[-2]
        expect(width % self.run == 0, "weight_up", f"outputs in whole runs of {self.run}", width)
        experts = ends and experts_of_rows(emit, "group_list", ends, up, rows)

        def product(dtype: DType, x: Value, row_scales: Value, weight: Value, scales: Value) -> Any:
            if experts:
                return emit(SortedLinear(dtype), x, weight, experts, scales, row_scales)[0]
            return emit(Int8Linear(dtype), x, weight, None, scales, row_scales)[0]

        runs = reshaped(emit, product(DType.FLOAT32, x, token_scale, up, scale_up), rows, width // self.run, self.run)
        hidden, scales = emit(DynamicToInt8(), reshaped(emit, emit(Swiglu(), runs)[0], rows, width // 2))
        return [product(self.dtype, hidden, scales, down, scale_down)]
