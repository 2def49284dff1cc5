"""What a fusion rule needs: the graph, the means to match it, and the ops that plain torch is traced to."""

from atb_py.graphs.ir.graph import Node, Value
from atb_py.graphs.passes.matching import either_way, made_by
from atb_py.graphs.passes.rewriting import Decline, Rewrite, rule
from atb_py.ops.elementwise.elementwise import Elementwise, plain
from atb_py.ops.linear.linear import Linear
from atb_py.ops.movement.transpose import Transpose
from atb_py.tiling.elementwise.elementwise import Opcode

__all__ = [
    "Decline",
    "Elementwise",
    "Linear",
    "Node",
    "Opcode",
    "Rewrite",
    "Transpose",
    "Value",
    "either_way",
    "made_by",
    "plain",
    "rule",
]
