"""Constant weights are packed ahead of time into the panels that the CPU's matrix product streams through."""

from functools import partial

from atb_py.graphs.ir.constants import Constant
from atb_py.graphs.ir.graph import Node, Value
from atb_py.graphs.passes.matching import op_of
from atb_py.graphs.passes.packing import int8_scales, pack
from atb_py.graphs.passes.rewriting import Rewrite, rule
from atb_py.ops.elementwise.elementwise import cast
from atb_py.ops.linear.linear import Linear
from atb_py.ops.linear.packed_linear import Embedding, PackedLinear
from atb_py.ops.linear.quantize import Quantize
from atb_py.ops.movement.gather import Gather
from atb_py.tiling.base.spec import FLOATS, Q16_GROUP, DType


def _packable(value: Value) -> Constant | None:
    return value.constant if value.spec.rank == 2 and value.dtype in FLOATS and value.spec.numel else None


def _pack(node: Node, rewrite: Rewrite, *, int8: bool) -> None:
    x, weight = node.given[:2]
    if not (constant := _packable(weight)):
        return
    swiglu, depth, [out] = op_of(node, Linear).swiglu, weight.shape[1], node.outputs
    int8 = int8 and depth % Q16_GROUP == 0
    panels = Value.of(pack(constant, swiglu=swiglu, int8=int8))
    scales = Value.of(int8_scales(constant)) if int8 else None
    [x] = rewrite.emit(Quantize(), x) if int8 else [x]
    op = PackedLinear(out.shape[-1], depth, out.dtype, swiglu)
    rewrite.replace([out], rewrite.emit(op, x, panels, scales, *node.inputs[2:]))


packed_weight = rule("packed weight", Linear)(partial(_pack, int8=False))
int8_weight = rule("int8 weight", Linear)(partial(_pack, int8=True))


@rule("embedding from the packed weight", Gather)
def embedding(node: Node, rewrite: Rewrite) -> None:
    """Reading rows out of panels lets an embedding and a tied output head share their memory."""
    table, indices = node.given
    if node.op != Gather() or not (constant := _packable(table)):
        return
    user = node.outputs[0].only_user
    if user and user.op == cast(DType.FLOAT32):
        rewrite.take(user)
    elif table.dtype == DType.FLOAT32 and any(isinstance(other.op, Linear) for other in table.users):
        user = node
    else:
        return
    rewrite.replace(user.outputs, rewrite.emit(Embedding(*table.shape), Value.of(pack(constant)), indices))
