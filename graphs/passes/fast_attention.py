"""With `precision="fast"`, attention may round its queries and its weights to the bf16 of its cache."""

from dataclasses import replace

from atb_py.graphs.ir.graph import Node
from atb_py.graphs.passes.matching import op_of
from atb_py.graphs.passes.rewriting import Rewrite, rule
from atb_py.ops.attention.attending import Attending
from atb_py.tiling.base.spec import DType


@rule("fast attention", Attending)
def fast_attention(node: Node, rewrite: Rewrite) -> None:
    if node.given[1].dtype == DType.BFLOAT16:
        rewrite.replace(node.outputs, rewrite.emit(replace(op_of(node, Attending), fast=True), *node.inputs))
