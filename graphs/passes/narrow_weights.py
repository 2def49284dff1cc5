"""A model's 16-bit weight is not widened on its way to a product or a lookup, as those kernels do that themselves."""

from atb_py.graphs.ir.graph import Node
from atb_py.graphs.passes.matching import made_by
from atb_py.graphs.passes.rewriting import Rewrite, replay, rule
from atb_py.ops.base.op import Op
from atb_py.ops.elementwise.elementwise import cast
from atb_py.ops.experts.grouped_linear import GroupedLinear
from atb_py.ops.linear.linear import Linear
from atb_py.ops.movement.gather import Gather
from atb_py.ops.movement.reshape import Reshape
from atb_py.ops.movement.transpose import Transpose
from atb_py.tiling.base.spec import FLOATS, DType

_WIDEN = cast(DType.FLOAT32)
_WEIGHT_PLACES: dict[type[Op], int] = {Linear: 1, GroupedLinear: 1, Gather: 0}


@rule("weight left in 16 bits", Op)
def narrow_weights(node: Node, rewrite: Rewrite) -> None:
    if (place := _WEIGHT_PLACES.get(type(node.op))) is None:
        return
    weight, views = node.given[place], list[Node]()
    while view := made_by(weight, Transpose) or made_by(weight, Reshape):
        [weight], views = view.given, [view, *views]
    widening = made_by(weight, _WIDEN)
    if not widening or not widening.given[0].constant or widening.given[0].dtype not in FLOATS:
        return
    inputs = list(node.inputs)
    inputs[place] = replay(rewrite, views, widening.given[0])
    [y] = rewrite.emit(node.op, *inputs)
    rewrite.replace(node.outputs, [y] if y.dtype == node.outputs[0].dtype else rewrite.emit(_WIDEN, y))
