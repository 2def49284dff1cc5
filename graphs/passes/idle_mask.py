"""A mask that is true everywhere hides nothing, so the mask that it meets is not spelled out for every query."""

from atb_py.graphs.ir.graph import Node, Value
from atb_py.graphs.passes.matching import either_way
from atb_py.graphs.passes.rewriting import Rewrite, rule
from atb_py.ops.elementwise.elementwise import Elementwise, plain
from atb_py.ops.movement.reshape import Expand
from atb_py.tiling.base.spec import DType
from atb_py.tiling.elementwise.elementwise import Opcode


@rule("mask that hides nothing", Elementwise)
def idle_mask(node: Node, rewrite: Rewrite) -> None:
    [result] = node.outputs
    for idle, mask in either_way(node) if node.op == plain(Opcode.AND) else ():
        if mask.dtype == DType.BOOL and not (mask.root.is_written or result.is_written) and _is_true(idle):
            rewrite.replace([result], rewrite.emit(Expand(result.shape), mask))
            return


def _is_true(mask: Value) -> bool:
    return bool(mask.root.constant and mask.root.constant.read().all())
