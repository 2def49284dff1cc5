"""What plain torch does with the results of a token's experts: it adds their biases, and sums them by their weights."""

from dataclasses import replace

from atb_py.graphs.ir.graph import Node, Value
from atb_py.graphs.passes.matching import either_way, made_by, op_of, without_widening
from atb_py.graphs.passes.rewriting import Rewrite, rule
from atb_py.ops.elementwise.elementwise import Elementwise, cast, plain, with_scalar
from atb_py.ops.elementwise.reduce import Reduce
from atb_py.ops.experts.grouped_linear import GroupedLinear
from atb_py.ops.experts.weighted_sum import WeightedSum
from atb_py.ops.movement.gather import Gather
from atb_py.ops.movement.reshape import Reshape
from atb_py.tiling.base.spec import FLOATS, DType
from atb_py.tiling.elementwise.elementwise import Opcode
from atb_py.tiling.elementwise.reduce import Reduction


@rule("bias into the experts", Elementwise)
def bias(node: Node, rewrite: Rewrite) -> None:
    for y, addend in either_way(node) if node.op == plain(Opcode.ADD) else ():
        product, gather = made_by(y, GroupedLinear()), made_by(without_widening(addend), Gather())
        if not product or not gather or product.input("bias"):
            continue
        (x, weight, experts), (table, indices) = product.given, gather.given
        if table.shape == weight.shape[:2] and _as_given(indices) is _as_given(experts):
            rewrite.take(product)
            rewrite.replace(node.outputs, rewrite.emit(product.op, x, weight, experts, table))
            return


def _as_given(ids: Value) -> Value:
    """Before the steps that change no id in range: casts, and torch's counting of negative ones from the end."""
    node = ids.producer
    if node and node.op in (cast(DType.INT32), cast(DType.INT64)):
        return _as_given(node.given[0])
    if node and node.op == plain(Opcode.SELECT) and (test := made_by(node.given[0], with_scalar(Opcode.LESS, 0))):
        return _as_given(node.given[2]) if test.given[0] is node.given[2] else ids
    return ids


@rule("weighted sum", Reduce)
def weighted_sum(node: Node, rewrite: Rewrite) -> None:
    product = made_by(node.given[0], plain(Opcode.MUL)) if node.op == Reduce(Reduction.SUM, (1,)) else None
    for parts, factor in either_way(product) if product and node.given[0].spec.rank == 3 else ():
        column = made_by(factor, Reshape)
        if not column or parts.shape != node.given[0].shape or factor.shape != (*parts.shape[:2], 1):
            continue
        [weights] = column.given
        if weights.shape == parts.shape[:2] and parts.dtype in FLOATS and weights.dtype in FLOATS:
            rewrite.take(product)
            op = WeightedSum(node.outputs[0].dtype)
            rewrite.replace(node.outputs, rewrite.emit(op, _unrounded(parts, rewrite), weights))
            return


def _unrounded(parts: Value, rewrite: Rewrite) -> Value:
    """The terms may cancel, and so stay in fp32 where nobody else reads them."""
    experts = made_by(parts, GroupedLinear)
    if not experts or not parts.only_user or parts.dtype == DType.FLOAT32:
        return parts
    rewrite.take(experts)
    return rewrite.emit(replace(op_of(experts, GroupedLinear), dtype=DType.FLOAT32), *experts.inputs)[0]
