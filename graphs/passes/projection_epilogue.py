"""What follows a projection is done while its sums are still in cache: bias, SwiGLU, residual."""

from atb_py.graphs.ir.graph import Node, Value
from atb_py.graphs.passes.matching import either_way, made_by
from atb_py.graphs.passes.rewriting import Rewrite, rule
from atb_py.graphs.passes.stacking import is_plain_linear, stack_projections
from atb_py.ops.elementwise.elementwise import Elementwise, plain
from atb_py.ops.elementwise.swiglu import Swiglu
from atb_py.ops.linear.linear import Linear
from atb_py.tiling.base.spec import FLOATS
from atb_py.tiling.base.view import is_unit
from atb_py.tiling.elementwise.elementwise import Opcode


def _sums_with_linear(node: Node) -> list[tuple[Node, Value]]:
    """If the node adds something to a projection that nobody else reads: the projection, and what is added."""
    pairs = either_way(node) if node.op == plain(Opcode.ADD) else []
    found = [(made_by(y, Linear), other) for y, other in pairs if y is not other and other.dtype in FLOATS]
    usable = [(linear, other) for linear, other in found if linear and not linear.input("residual")]
    return sorted(usable, key=lambda pair: pair[0].outputs[0].only_user is not node)


@rule("bias into the projection", Elementwise)
def bias(node: Node, rewrite: Rewrite) -> None:
    for linear, addend in _sums_with_linear(node):
        # A residual of one row looks like a bias, but must be treated as in any other batch.
        if not all(isinstance(size, int) for size in addend.shape[:-1]):
            continue
        x, weight = linear.given[:2]
        is_vector = addend.shape[-1:] == weight.shape[-2:-1] and all(map(is_unit, addend.shape[:-1]))
        is_bias = is_vector and (addend.constant or addend.shape != node.outputs[0].shape)
        if is_plain_linear(linear) and not linear.input("bias") and is_bias:
            rewrite.take(linear)
            rewrite.replace(node.outputs, rewrite.emit(linear.op, x, weight, addend))
            return


@rule("residual into the projection", Elementwise)
def residual(node: Node, rewrite: Rewrite) -> None:
    for linear, addend in _sums_with_linear(node)[:1]:
        rewrite.take(linear)
        rewrite.replace(node.outputs, rewrite.emit(linear.op, *linear.inputs[:3], addend))


@rule("SwiGLU into the projection", Swiglu)
def swiglu(node: Node, rewrite: Rewrite) -> None:
    linear = node.given[0].producer
    if linear and is_plain_linear(linear):
        rewrite.take(linear)
        rewrite.replace(node.outputs, rewrite.emit(Linear(swiglu=True), *linear.inputs))


@rule("gate, up and SwiGLU into one projection", Elementwise)
def gate_and_up(node: Node, rewrite: Rewrite) -> None:
    for activated, other in either_way(node) if node.op == plain(Opcode.MUL) else ():
        silu = made_by(activated, plain(Opcode.SILU))
        gate, up = silu and silu.given[0].producer, other.producer
        if not (gate and up and is_plain_linear(gate) and is_plain_linear(up)):
            continue
        if gate.given[0] is up.given[0] and gate.outputs[0].spec == up.outputs[0].spec:
            rewrite.take(silu, gate, up)
            weights = stack_projections([gate, up])
            rewrite.replace(node.outputs, rewrite.emit(Linear(swiglu=True), gate.given[0], *weights))
            return
