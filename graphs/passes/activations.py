"""Finds an activation, however it is spelled: element-wise nodes that read only one value, or the two of a gate."""

from typing import NamedTuple

from atb_py.graphs.ir.graph import Node, Value
from atb_py.graphs.passes.elementwise_chain import gives_flags, joined_program, on_floats
from atb_py.graphs.passes.matching import op_of
from atb_py.ops.elementwise.elementwise import Elementwise
from atb_py.tiling.base.spec import DType
from atb_py.tiling.elementwise.elementwise import Instruction
from atb_py.tiling.linear.linear import MAX_ACTIVATION


class Activation(NamedTuple):
    nodes: list[Node]
    program: tuple[Instruction, ...]
    result: Value


def activation_of(x: Value, *others: Value) -> Activation | None:
    """The longest whose result is all that anyone needs of these values, which have one shape and one dtype."""
    nodes: list[Node] = []
    known, length = [x, *others], 0
    for value in known:
        for user in value.users:
            if user not in nodes and on_floats(user) and all(given in known for given in user.given):
                length += len(op_of(user, Elementwise).program)
                if length <= MAX_ACTIVATION and (
                    user.outputs[0].dtype in (x.dtype, DType.FLOAT32) or gives_flags(user)
                ):
                    nodes.append(user)
                    known += user.outputs
    while nodes:
        *inner, result = known
        private = all(not v.is_output and not v.is_written and set(nodes).issuperset(v.users) for v in inner)
        if private and result.dtype == x.dtype:
            return Activation(nodes, joined_program(nodes, [x, *others]), result)
        nodes.pop()
        known.pop()
    return None
