"""Trig: sin, cos and tan in one pass."""

from dataclasses import dataclass

import torch
from torch import Tensor

from atb_py.extend.op import Binding, Call, Lowering, Op, Operator, Outputs, Param, View, checks, unit_call, wide
from atb_py.extend.tiling import TensorSpec
from atb_py.tiling.trig import TrigTiling


class TrigParam(Param):
    """x -> sin, cos, tan.

    >>> atb.Operation(atb.TrigParam()).forward([zeros(1)])
    [tensor([0.]), tensor([1.]), tensor([0.])]
    """

    def _bind(self) -> Binding:
        return Binding(Trig(), Trig.inputs)


@dataclass(frozen=True)
class Trig(Op):
    inputs = ("x",)
    kernel = TrigTiling
    only_enqueues = True

    with_tan: bool = True

    @property
    def output_count(self) -> int:
        return 2 + self.with_tan

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        checks.floats(x=x)
        return [x] * self.output_count

    def reference(self, x: Tensor) -> list[Tensor]:
        return [function(wide(x)) for function in (torch.sin, torch.cos, torch.tan)[: self.output_count]]

    def lower(self, emit: Lowering, x: View, sin: View, cos: View, tan: View | None = None) -> None:
        n = x.numel
        emit.launch(TrigTiling(x=emit.rows(x, n), sin=emit.rows(sin, n), cos=emit.rows(cos, n), tan=emit.rows(tan, n)))


@unit_call(Operator("sin_cos_tan"), Operator("trig", into=("out_sin", "out_cos")))
def trig(x: Tensor, *, out: Outputs = None) -> Call[tuple[Tensor, Tensor, Tensor]]:
    """sin, cos and tan of x, in radians and of any shape. In `out`, None stands for a new tensor.

    >>> atb.trig(tensor([0.5]))
    (tensor([0.4794]), tensor([0.8776]), tensor([0.5463]))
    """
    return Call(Trig, x, out=out)
