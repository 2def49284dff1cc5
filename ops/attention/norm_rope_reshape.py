"""NormRopeReshape: norms a token's latent, rotates its rotary key, and caches the two side by side."""

from dataclasses import dataclass

from atb_py.errors import expect
from atb_py.ops.attention.reshape_and_cache import ReshapeAndCache
from atb_py.ops.attention.rope import Rope
from atb_py.ops.base import checks as check
from atb_py.ops.base.op import Composed, Emitter, Value
from atb_py.ops.base.param import Binding, Param
from atb_py.ops.movement.views import columns, reshaped
from atb_py.ops.norms.rms_norm import RmsNorm


class NormRopeReshapeParam(Param):
    """x [T, 1, C], gamma [C], key_rope [T, R], cos and sin [T, R], slots [T], cache [blocks, block size, 1, C + R]
    -> the cache, written. A negative slot is skipped.

    >>> inputs = [ones(1, 1, 2), ones(2), tensor([[3.0, 4.0]]), ones(1, 2), zeros(1, 2), tensor([0]), zeros(1, 1, 1, 4)]
    >>> atb.Operation(atb.NormRopeReshapeParam()).forward(inputs)
    [tensor([[[[1.0000, 1.0000, 3.0000, 4.0000]]]])]
    """

    precision_mode: int = 0
    rotary_coeff: int = 2
    epsilon: float = 1e-5

    def _bind(self) -> Binding:
        expect(self.rotary_coeff > 0, "rotary_coeff", "2, 4 or the head size", self.rotary_coeff)
        return Binding(NormRopeReshape(self.rotary_coeff, self.epsilon), NormRopeReshape.inputs)


@dataclass(frozen=True)
class NormRopeReshape(Composed):
    inputs = ("x", "gamma", "key_rope", "cos", "sin", "slots", "cache")

    rotary_coeff: int
    eps: float

    def compose(self, emit: Emitter, *inputs: Value) -> list[Value]:
        x, gamma, key_rope, cos, sin, slots, cache = inputs
        check.shape("x", x.spec, "tokens", 1, "width")
        check.parameter("gamma", gamma.spec, x.shape[2])
        check.shape("key_rope", key_rope.spec, x.shape[0], "width")
        check.shape("cos", cos.spec, *key_rope.shape)
        [rotated] = emit(Rope(self.rotary_coeff, with_k=False), key_rope, None, cos, sin)
        rotated = reshaped(emit, rotated, x.shape[0], 1, key_rope.shape[1])
        cache_side_by_side(emit, "cache", cache, slots, *emit(RmsNorm(self.eps), x, gamma), rotated)
        return [cache]


def cache_side_by_side(emit: Emitter, name: str, cache: Value, slots: Value, *parts: Value) -> None:
    """Each part is [tokens, 1, its width]."""
    widths = [part.shape[2] for part in parts]
    check.shape(name, cache.spec, "blocks", "block size", 1, sum(widths))
    for part, place in zip(parts, columns(emit, cache, *widths), strict=True):
        emit(ReshapeAndCache(), part, None, place, None, slots)
