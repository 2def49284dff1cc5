"""FaUpdate: merges the results of an attention whose keys were split into parts."""

from dataclasses import dataclass
from typing import Any

from atb_py.errors import expect
from atb_py.ops.base import checks as check
from atb_py.ops.base.op import Composed, Emitter, Value
from atb_py.ops.base.param import Binding, Choice, Param
from atb_py.ops.experts.weighted_sum import WeightedSum
from atb_py.ops.movement.transpose import Transpose
from atb_py.ops.norms.softmax import Softmax
from atb_py.tiling.base.spec import DType


class FaUpdateParam(Param):
    """lse fp32 [sp, N], partial [sp, N, D] -> [N, D]: the parts' sum, weighted by the softmax of lse over them.

    >>> atb.Operation(atb.FaUpdateParam(sp=2)).forward([zeros(2, 1), tensor([[[1.0]], [[3.0]]])])
    [tensor([[2.]])]
    """

    class FaUpdateType(Choice):
        DECODE_UPDATE = 0

    fa_update_type: FaUpdateType = FaUpdateType.DECODE_UPDATE
    sp: int = 1

    def _bind(self) -> Binding:
        expect(self.sp >= 1, "sp", "at least 1", self.sp)
        return Binding(FaUpdate(self.sp), FaUpdate.inputs)


@dataclass(frozen=True)
class FaUpdate(Composed):
    inputs = ("lse", "partial")

    parts: int

    def compose(self, emit: Emitter, lse: Value, partial: Value) -> list[Any]:
        check.dtypes([DType.FLOAT32], lse=lse.spec)
        check.floats(partial=partial.spec)
        check.shape("lse", lse.spec, self.parts, "rows")
        check.shape("partial", partial.spec, *lse.shape, "width")
        [shares] = emit(Softmax((1,)), *emit(Transpose((1, 0)), lse))
        return emit(WeightedSum(partial.dtype), *emit(Transpose((1, 0, 2)), partial), shares)
