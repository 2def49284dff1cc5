"""The sin and cos of one value, and its tan if that is taken too, become Trig."""

from atb_py.graphs.ir.graph import Node
from atb_py.graphs.passes.rewriting import Rewrite, rule
from atb_py.ops.elementwise.elementwise import Elementwise, plain
from atb_py.ops.trig import Trig
from atb_py.tiling.elementwise.elementwise import Opcode


@rule("trig", Elementwise)
def trig(node: Node, rewrite: Rewrite) -> None:
    if node.op != plain(Opcode.SIN):
        return
    [x] = node.given
    cos, tan = (next((user for user in x.users if user.op == plain(f)), None) for f in (Opcode.COS, Opcode.TAN))
    if cos:
        rewrite.take(cos, tan)
        results = [found.outputs[0] for found in (node, cos, tan) if found]
        rewrite.replace(results, rewrite.emit(Trig(with_tan=bool(tan)), x))
