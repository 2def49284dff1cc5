"""Repeat: copies of a tensor, side by side along each axis."""

import math
from dataclasses import dataclass

from pydantic import Field

from atb_py.errors import expect
from atb_py.ops.base.op import Composed, Emitter, Value
from atb_py.ops.base.param import Binding, Param
from atb_py.ops.movement.reshape import Expand
from atb_py.ops.movement.views import reshaped


class RepeatParam(Param):
    """x -> x.repeat(multiples), which may add axes at the front.

    >>> atb.Operation(atb.RepeatParam(multiples=[2])).forward([tensor([1.0, 2.0])])
    [tensor([1., 2., 1., 2.])]
    """

    multiples: list[int] = Field(default_factory=list)

    def _bind(self) -> Binding:
        expect(min(self.multiples, default=0) >= 1, "multiples", "counts of at least 1", self.multiples)
        return Binding(Repeat(tuple(self.multiples)), Repeat.inputs)


@dataclass(frozen=True)
class Repeat(Composed):
    inputs = ("x",)

    multiples: tuple[int, ...]

    def compose(self, emit: Emitter, x: Value) -> list[Value]:
        new_axes = len(self.multiples) - x.spec.rank
        expect(new_axes >= 0, "multiples", f"a count for each axis of {x.spec}", list(self.multiples))
        shape = [*[1] * new_axes, *x.shape]
        expect(
            x.spec.numel * math.prod(self.multiples) < 2**56, "multiples", "a result that fits memory", self.multiples
        )
        for axis, count in reversed(list(enumerate(self.multiples))):
            if count > 1:
                outer, inner = math.prod(shape[:axis]), math.prod(shape[axis:])
                [x] = emit(Expand((outer, count, inner)), reshaped(emit, x, outer, 1, inner))
                shape[axis] *= count
        return [reshaped(emit, x, *shape)]
