"""Onehot: a new axis, on which each index marks its place."""

from dataclasses import dataclass

from atb_py.errors import expect
from atb_py.ops.base import checks as check
from atb_py.ops.base.op import Composed, Emitter, Value
from atb_py.ops.base.param import Binding, Param
from atb_py.ops.elementwise.arange import Arange
from atb_py.ops.elementwise.elementwise import plain
from atb_py.ops.movement.views import reshaped
from atb_py.tiling.base.spec import DType
from atb_py.tiling.elementwise.elementwise import Opcode


class OnehotParam(Param):
    """x, one [1], zero [1], all integers -> x's shape, with an axis of `depth` inserted at `axis`.

    It holds `one` at the place that x names, and `zero` elsewhere. An index out of range marks nothing.

    >>> atb.Operation(atb.OnehotParam(axis=-1, depth=3)).forward([tensor([2]), tensor([1]), tensor([0])])
    [tensor([[0, 0, 1]])]
    """

    axis: int = 0
    depth: int = 0

    def _bind(self) -> Binding:
        expect(0 <= self.depth < 2**31, "depth", "from 0 to 2^31 - 1", self.depth)
        return Binding(Onehot(self.axis, self.depth), Onehot.inputs)


@dataclass(frozen=True)
class Onehot(Composed):
    inputs = ("x", "one", "zero")

    axis: int
    depth: int

    def compose(self, emit: Emitter, x: Value, one: Value, zero: Value) -> list[Value]:
        check.dtypes([DType.INT32, DType.INT64], x=x.spec, one=one.spec, zero=zero.spec)
        check.shape("one", one.spec, 1)
        check.shape("zero", zero.spec, 1)
        axis = check.axis("axis", self.axis, x.spec.rank + 1)
        places = reshaped(emit, emit(Arange(0, self.depth))[0], self.depth, *[1] * (x.spec.rank - axis))
        [marked] = emit(plain(Opcode.EQUAL), reshaped(emit, x, *x.shape[:axis], 1, *x.shape[axis:]), places)
        return emit(plain(Opcode.SELECT, x.dtype), marked, one, zero)
