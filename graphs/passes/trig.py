"""The sin and cos of one value, and its tan if that is taken too, become Trig."""

from atb_py.extend.fusion import Elementwise, Node, Opcode, Rewrite, plain, rule
from atb_py.ops.trig import Trig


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
