"""A sum that feeds a norm is done by the norm, which hands it on if others need it."""

from dataclasses import replace

from atb_py.graphs.ir.graph import Node
from atb_py.graphs.passes.matching import made_by
from atb_py.graphs.passes.rewriting import Rewrite, rule
from atb_py.ops.base.op import Op
from atb_py.ops.elementwise.elementwise import plain
from atb_py.ops.norms.layer_norm import LayerNorm
from atb_py.ops.norms.rms_norm import RmsNorm
from atb_py.tiling.elementwise.elementwise import Opcode


@rule("residual add with the norm", Op)
def residual_norm(node: Node, rewrite: Rewrite) -> None:
    if not isinstance(node.op, RmsNorm | LayerNorm) or node.input("residual"):
        return
    total = node.given[0]
    if not (add := made_by(total, plain(Opcode.ADD))):
        return
    rewrite.take(add)
    # The norm's result takes the dtype of its first operand.
    x, residual = sorted(add.given, key=lambda value: value.dtype != total.dtype)
    inputs = {**dict(zip(node.op.input_names, node.inputs, strict=True)), "x": x, "residual": residual}
    shared = total.only_user is not node
    y, *rest = rewrite.emit(replace(node.op, keep_sum=shared), *inputs.values())
    rewrite.replace([node.outputs[0], *[total] * shared, *node.outputs[1:]], [y, *rest])
