"""ScatterElementsV2: writes or adds single values at indices along the last axis, in place."""

from dataclasses import dataclass

from atb_py.errors import expect
from atb_py.ops.base import checks as check
from atb_py.ops.base.op import Composed, Emitter, Value
from atb_py.ops.base.param import Binding, Choice, Param
from atb_py.ops.movement.scatter_rows import ScatterRows
from atb_py.ops.movement.slice import Narrow


class ScatterElementsV2Param(Param):
    """x, indices, updates -> nothing. x.scatter_(-1, indices, updates), or scatter_add_; the last write stays.

    >>> x = zeros(3)
    >>> atb.Operation(atb.ScatterElementsV2Param()).forward([x, tensor([2]), tensor([7.0])])
    []
    >>> x
    tensor([0., 0., 7.])
    """

    class ReductionType(Choice):
        NONE = 0
        ADD = 1

    axis: int = -1
    reduction: ReductionType = ReductionType.NONE

    def _bind(self) -> Binding:
        return Binding(ScatterElementsV2(self.axis, bool(self.reduction)), ScatterElementsV2.inputs)


@dataclass(frozen=True)
class ScatterElementsV2(Composed):
    inputs = ("x", "indices", "updates")

    axis: int
    adds: bool

    @property
    def output_count(self) -> int:
        return 0

    def compose(self, emit: Emitter, x: Value, indices: Value, updates: Value) -> list[Value]:
        last = x.spec.rank - 1
        expect(check.axis("axis", self.axis, x.spec.rank) == last, "axis", "the last", self.axis)
        check.shape("indices", indices.spec, *["any"] * x.spec.rank)
        check.shape("updates", updates.spec, *indices.shape)
        for axis, size in enumerate(indices.shape[:-1]):
            expect(size <= x.shape[axis], "indices", f"leading axes within those of {x.spec}", indices.spec)
            [x] = emit(Narrow(axis, 0, size), x)
        emit(ScatterRows(last, self.adds), x, indices, updates)
        return []
