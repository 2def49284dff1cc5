"""x * cos + (x @ y) * sin becomes RopeMatrix."""

from atb_py.extend.fusion import Elementwise, Linear, Node, Opcode, Rewrite, Transpose, either_way, made_by, plain, rule
from atb_py.ops.rope_matrix import RopeMatrix


@rule("rope matrix", Elementwise)
def rope_matrix(node: Node, rewrite: Rewrite) -> None:
    if node.op != plain(Opcode.ADD):
        return
    for first, second in either_way(node):
        straight, turned = made_by(first, plain(Opcode.MUL)), made_by(second, plain(Opcode.MUL))
        for product, sin in either_way(turned) if straight and turned else ():
            linear = made_by(product, Linear())
            if not (straight and linear and len(linear.given) == 2 and linear.given[0] in straight.given):
                continue
            x, weight = linear.given
            cos = dict(either_way(straight))[x]
            rewrite.take(straight, turned, linear)
            [y] = rewrite.emit(Transpose((1, 0)), weight)
            rewrite.replace(node.outputs, rewrite.emit(RopeMatrix(), x, y, sin, cos))
            return
