"""A sum that feeds a norm is done by the norm, which hands it on if others need it. So is a sum that a norm feeds."""

from dataclasses import replace

from atb_py.graphs.ir.graph import Node
from atb_py.graphs.ir.sizes import are_same
from atb_py.graphs.passes.matching import either_way, made_by
from atb_py.graphs.passes.rewriting import Rewrite, rule
from atb_py.ops.base.op import Op
from atb_py.ops.elementwise.elementwise import Elementwise, plain
from atb_py.ops.norms.layer_norm import LayerNorm
from atb_py.ops.norms.rms_norm import RmsNorm
from atb_py.tiling.base.spec import FLOATS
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


@rule("residual add after the norm", Elementwise)
def norm_residual(add: Node, rewrite: Rewrite) -> None:
    for normed, residual in either_way(add) if add.op == plain(Opcode.ADD) else ():
        norm = normed.producer
        if not norm or not isinstance(norm.op, RmsNorm | LayerNorm) or len(norm.outputs) > 1:
            continue
        inputs = dict(zip(norm.op.input_names, norm.inputs, strict=True))
        fits = residual is not normed and residual.dtype in FLOATS and are_same(residual.shape, normed.shape)
        if fits and normed.only_user and not inputs["residual"] and not inputs.get("bias"):
            rewrite.take(norm)
            inputs["residual"] = residual
            rewrite.replace(add.outputs, rewrite.emit(replace(norm.op, residual_after=True), *inputs.values()))
            return
