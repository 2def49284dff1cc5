"""What an op, its Param and its unit call need."""

from atb_py.errors import AtbError, expect
from atb_py.kernels.lowering import Lowering
from atb_py.ops.base import checks
from atb_py.ops.base.call import Call, Operator, Outputs, unit_call
from atb_py.ops.base.heads import rotate, statistics
from atb_py.ops.base.op import Op, wide
from atb_py.ops.base.param import Binding, Choice, Param
from atb_py.tiling.base.view import View

__all__ = [
    "AtbError",
    "Binding",
    "Call",
    "Choice",
    "Lowering",
    "Op",
    "Operator",
    "Outputs",
    "Param",
    "View",
    "checks",
    "expect",
    "rotate",
    "statistics",
    "unit_call",
    "wide",
]
