"""silu(gate) * up, where gate and up are the halves of one tensor, becomes Swiglu."""

from atb_py.graphs.ir.graph import Node
from atb_py.graphs.passes.matching import either_way, made_by
from atb_py.graphs.passes.rewriting import Rewrite, rule
from atb_py.ops.elementwise.elementwise import Elementwise, plain
from atb_py.ops.elementwise.swiglu import Swiglu
from atb_py.ops.movement.slice import Narrow
from atb_py.tiling.elementwise.elementwise import Opcode


@rule("SwiGLU of two halves", Elementwise)
def plain_swiglu(node: Node, rewrite: Rewrite) -> None:
    for activated, up in either_way(node) if node.op == plain(Opcode.MUL) else ():
        silu = made_by(activated, plain(Opcode.SILU))
        if not silu or not up.shape:
            continue
        axis, width = len(up.shape) - 1, up.shape[-1]
        first, second = made_by(silu.given[0], Narrow(axis, 0, width)), made_by(up, Narrow(axis, width, width))
        if first and second and first.given[0] is second.given[0]:
            rewrite.take(silu, first, second)
            rewrite.replace(node.outputs, rewrite.emit(Swiglu(), first.given[0]))
            return
