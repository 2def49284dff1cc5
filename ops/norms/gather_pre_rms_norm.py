"""GatherPreRmsNorm: RmsNorm after a residual sum, whose rows are picked by index."""

from dataclasses import dataclass

from atb_py.ops.base import checks as check
from atb_py.ops.base.op import Composed, Emitter, Value
from atb_py.ops.base.param import Binding, Param
from atb_py.ops.movement.gather import Gather
from atb_py.ops.norms.rms_norm import RmsNorm
from atb_py.tiling.base.spec import DType


class GatherPreRmsNormParam(Param):
    """x [T, n], residual [N, n], indices [T], gamma [1, n] -> the norm of s in fp32, and s = x + residual[indices].

    >>> residual, norm = tensor([[0.0, 0.0], [9.0, -11.0]]), atb.Operation(atb.GatherPreRmsNormParam())
    >>> normed, total = norm.forward([ones(1, 2), residual, tensor([1]), ones(1, 2)])
    >>> total
    tensor([[ 10., -10.]])
    """

    epsilon: float = 1e-5

    def _bind(self) -> Binding:
        return Binding(GatherPreRmsNorm(self.epsilon), GatherPreRmsNorm.inputs)


@dataclass(frozen=True)
class GatherPreRmsNorm(Composed):
    inputs = ("x", "residual", "indices", "gamma")

    eps: float

    @property
    def output_count(self) -> int:
        return 2

    def compose(self, emit: Emitter, x: Value, residual: Value, indices: Value, gamma: Value) -> list[Value]:
        check.shape("x", x.spec, "tokens", "width")
        check.shape("indices", indices.spec, x.shape[0])
        check.parameter("gamma", gamma.spec, x.shape[1])
        return emit(RmsNorm(self.eps, keep_sum=True, dtype=DType.FLOAT32), x, gamma, *emit(Gather(), residual, indices))
