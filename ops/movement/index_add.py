"""IndexAdd: adds slices to a tensor at indices, in place."""

from dataclasses import dataclass

from atb_py.ops.base import checks as check
from atb_py.ops.base.op import Composed, Emitter, Value
from atb_py.ops.base.param import Binding, Choice, Param, unsupported
from atb_py.ops.movement.scatter_rows import ScatterRows


class IndexAddParam(Param):
    """var, indices [N], updates, then alpha [1] or, with INDEX_ADD_VALID, count [1] -> var, written.

    var.index_add_(axis, indices, updates, alpha=alpha). INDEX_ADD_VALID reads only the first `count` indices.

    >>> atb.Operation(atb.IndexAddParam("index_add")).forward([zeros(3), tensor([2, 2]), ones(2), tensor([5.0])])
    [tensor([ 0.,  0., 10.])]
    """

    class IndexType(Choice):
        INDEX_UNDEFINED = 0
        INDEX_ADD = 1
        INDEX_ADD_VALID = 2

    index_type: IndexType = IndexType.INDEX_UNDEFINED
    axis: int = 0

    def _bind(self) -> Binding:
        if not self.index_type:
            raise unsupported("index_type", self.index_type)
        last = "alpha" if self.index_type == self.IndexType.INDEX_ADD else "count"
        return Binding(IndexAdd(self.axis), (*IndexAdd.inputs[:3], last))


@dataclass(frozen=True)
class IndexAdd(Composed):
    inputs = ("var", "indices", "updates", "alpha", "count")
    optional = ("alpha", "count")

    axis: int

    def compose(self, emit: Emitter, var: Value, indices: Value, *others: Value | None) -> list[Value]:
        check.shape("indices", indices.spec, "count")
        return emit(ScatterRows(check.axis("axis", self.axis, var.spec.rank), adds=True), var, indices, *others)
