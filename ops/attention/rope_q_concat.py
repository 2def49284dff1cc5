"""RopeQConcat: rotates q, and joins it to the rest of each head."""

from dataclasses import dataclass

from atb_py.ops.attention.rope import Rope
from atb_py.ops.base import checks as check
from atb_py.ops.base.op import Composed, Emitter, Value
from atb_py.ops.base.param import Binding, Param
from atb_py.ops.movement.concat import Concat
from atb_py.ops.movement.views import reshaped


class RopeQConcatParam(Param):
    """q [T, H*D], cos and sin [T, D], rest [T, H, n] -> [T, H, D + n]: q, rotated by halves, and then the rest.

    >>> atb.Operation(atb.RopeQConcatParam()).forward([tensor([[1.0, 2.0]]), zeros(1, 2), ones(1, 2), zeros(1, 1, 1)])
    [tensor([[[-2.,  1.,  0.]]])]
    """

    def _bind(self) -> Binding:
        return Binding(RopeQConcat(), RopeQConcat.inputs)


@dataclass(frozen=True)
class RopeQConcat(Composed):
    inputs = ("q", "cos", "sin", "rest")

    def compose(self, emit: Emitter, q: Value, cos: Value, sin: Value, rest: Value) -> list[Value]:
        check.shape("rest", rest.spec, "tokens", "heads", "width")
        check.dtypes([q.dtype], rest=rest.spec)
        tokens, heads, _ = rest.shape
        check.shape("cos", cos.spec, tokens, "width")
        check.shape("q", q.spec, tokens, heads * cos.shape[1])
        [rotated] = emit(Rope(2, with_k=False), q, None, cos, sin)
        return emit(Concat(2, 2), reshaped(emit, rotated, tokens, heads, cos.shape[1]), rest)
