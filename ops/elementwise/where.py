"""Where: chooses between two tensors, element by element."""

from dataclasses import dataclass

from atb_py.ops.base import checks as check
from atb_py.ops.base.op import Composed, Emitter, Value
from atb_py.ops.base.param import Binding, Param
from atb_py.ops.elementwise.elementwise import plain
from atb_py.tiling.base.spec import FLOATS, DType
from atb_py.tiling.elementwise.elementwise import Opcode

FLAGS = (DType.BOOL, DType.INT8, DType.UINT8)
NUMBERS = (*FLOATS, DType.INT8, DType.INT32, DType.INT64)


class WhereParam(Param):
    """cond, x, y, which broadcast -> x where cond is set, else y.

    >>> atb.Operation(atb.WhereParam()).forward([tensor([True, False]), ones(2), zeros(2)])
    [tensor([1., 0.])]
    """

    def _bind(self) -> Binding:
        return Binding(Where(), Where.inputs)


@dataclass(frozen=True)
class Where(Composed):
    inputs = ("cond", "x", "y")

    def compose(self, emit: Emitter, cond: Value, x: Value, y: Value) -> list[Value]:
        check.dtypes(FLAGS, cond=cond.spec)
        check.dtypes(NUMBERS, x=x.spec)
        check.dtypes([x.dtype], y=y.spec)
        check.broadcast(self.inputs, (cond.spec, x.spec, y.spec))
        return emit(plain(Opcode.SELECT, x.dtype), cond, x, y)
