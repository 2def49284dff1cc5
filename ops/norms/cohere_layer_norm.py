"""CohereLayerNorm: a LayerNorm of each head, with a weight for each head and no bias."""

from dataclasses import dataclass

from atb_py.ops.base import checks as check
from atb_py.ops.base.op import Composed, Emitter, Value
from atb_py.ops.base.param import Binding, Param
from atb_py.ops.elementwise.elementwise import plain
from atb_py.ops.norms.layer_norm import LayerNorm
from atb_py.tiling.base.spec import DType
from atb_py.tiling.elementwise.elementwise import Opcode


class CohereLayerNormParam(Param):
    """x [..., H, D], gamma [H, D] -> like x.

    >>> atb.Operation(atb.CohereLayerNormParam()).forward([ones(5, 2, 8), ones(2, 8)])[0].shape
    torch.Size([5, 2, 8])
    """

    epsilon: float = 1e-5

    def _bind(self) -> Binding:
        return Binding(CohereLayerNorm(self.epsilon), CohereLayerNorm.inputs)


@dataclass(frozen=True)
class CohereLayerNorm(Composed):
    inputs = ("x", "gamma")

    eps: float

    def compose(self, emit: Emitter, x: Value, gamma: Value) -> list[Value]:
        check.min_rank("x", x.spec, 2)
        check.floats(gamma=gamma.spec)
        check.shape("gamma", gamma.spec, *x.shape[-2:])
        return emit(plain(Opcode.MUL, x.dtype), *emit(LayerNorm(self.eps, dtype=DType.FLOAT32), x), gamma)
