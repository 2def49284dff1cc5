"""What rules find their patterns with."""

import math
from typing import TypeVar

from atb_py.graphs.ir.graph import Node, Value
from atb_py.ops.base.op import Op
from atb_py.ops.elementwise.elementwise import Elementwise, cast, plain, with_scalar
from atb_py.ops.movement.concat import Concat
from atb_py.ops.movement.reshape import Reshape
from atb_py.ops.movement.transpose import Transpose
from atb_py.tiling.base.spec import FLOATS, DType
from atb_py.tiling.base.view import is_unit
from atb_py.tiling.elementwise.elementwise import Opcode

_O = TypeVar("_O", bound=Op)


def made_by(value: Value | None, op: Op | type[Op]) -> Node | None:
    """The node that makes the value, if it is that op, or of that class.

    >>> [y] = Node(plain(Opcode.EXP), [Value(TensorSpec([8], "float32"))], "exp").outputs
    >>> made_by(y, plain(Opcode.EXP)).name, made_by(y, Linear)
    ('exp', None)
    """
    node = value and value.producer
    return node if node and (isinstance(node.op, op) if isinstance(op, type) else node.op == op) else None


def op_of(node: Node, kind: type[_O]) -> _O:
    assert isinstance(node.op, kind)
    return node.op


def joins_last_axis(node: Node) -> bool:
    return isinstance(node.op, Concat) and node.op.axis in (-1, node.outputs[0].spec.rank - 1)


def only_regroups(node: Node) -> bool:
    """Whether it is a view that keeps the order of the values: a reshape, or a transpose that moves only unit axes."""
    if not isinstance(node.op, Transpose):
        return isinstance(node.op, Reshape)
    moved = [axis for axis in node.op.perm if not is_unit(node.given[0].shape[axis])]
    return moved == sorted(moved)


def before_regrouping(value: Value) -> tuple[Value, list[Node]]:
    """What such views show, and those views, the last first."""
    views = []
    while (view := value.producer) and only_regroups(view):
        views.append(view)
        [value] = view.given
    return value, views


def either_way(node: Node) -> list[tuple[Value, Value]]:
    """The two inputs of a commutative node, in both orders.

    >>> x, y = Value(TensorSpec([8], "float32")), Value(TensorSpec([1], "float32"))
    >>> [(a.shape, b.shape) for a, b in either_way(Node(plain(Opcode.MUL), [x, y], "product"))]
    [((8,), (1,)), ((1,), (8,))]
    """
    a, b = node.given
    return [(a, b), (b, a)]


def without_widening(value: Value) -> Value:
    """For a kernel that reads any floats."""
    node = made_by(value, cast(DType.FLOAT32))
    return node.given[0] if node and node.given[0].dtype in FLOATS else value


def scalar_of(node: Node, opcode: Opcode) -> float | None:
    """The number, if the node is `x opcode number` on floats, or the reverse where that is the same."""
    if not isinstance(node.op, Elementwise):
        return None
    number = node.op.program[0].constant
    orders = (False, True) if opcode in (Opcode.ADD, Opcode.MUL) else (False,)
    spellings = (number, int(number)) if number.is_integer() else (number,)
    return number if node.op in [with_scalar(opcode, n, scalar_first=o) for n in spellings for o in orders] else None


def number_of(value: Value) -> float | None:
    """What it holds, if it is a constant without axes."""
    return float(value.constant.read()) if value.constant and not value.spec.rank else None


def factor_of(node: Node) -> float | None:
    """What the node scales its first input by, if it multiplies or divides by a number or a scalar constant."""
    for opcode in (Opcode.MUL, Opcode.DIV):
        number = number_of(node.given[1]) if node.op == plain(opcode) else scalar_of(node, opcode)
        if number and math.isfinite(number):
            return number if opcode == Opcode.MUL else 1 / number
    return None
