"""What follows a projection is done while its sums are still in cache: bias, activation, gating, residual."""

from dataclasses import replace

from atb_py.graphs.ir.graph import Node, Value
from atb_py.graphs.passes.activations import activation_of
from atb_py.graphs.passes.matching import either_way, made_by, op_of
from atb_py.graphs.passes.rewriting import Rewrite, replay, rule
from atb_py.graphs.passes.stacking import is_plain_linear, separate_halves, stack_projections
from atb_py.ops.elementwise.elementwise import Elementwise, plain
from atb_py.ops.elementwise.swiglu import Swiglu
from atb_py.ops.experts.grouped_linear import GroupedLinear
from atb_py.ops.linear.linear import Linear
from atb_py.ops.linear.projection import Projection
from atb_py.ops.movement.reshape import Reshape
from atb_py.ops.movement.slice import Narrow
from atb_py.ops.movement.transpose import Transpose
from atb_py.tiling.base.spec import FLOATS
from atb_py.tiling.base.view import is_unit
from atb_py.tiling.elementwise.elementwise import SWIGLU, Instruction, Opcode


@rule("rows regrouped before the projection", Reshape)
def regroup(node: Node, rewrite: Rewrite) -> None:
    """`addmm` needs its input flattened and its result restored, which would hide what follows it."""
    [y], [result] = node.given, node.outputs
    linear = made_by(y, Linear())
    if not linear or y.only_user is not node or y.spec.rank != 2 or result.shape[-1:] != y.shape[-1:]:
        return
    flattening = made_by(linear.given[0], Reshape)
    if flattening and not linear.input("residual") and flattening.given[0].shape[:-1] == result.shape[:-1]:
        rewrite.take(linear)
        rewrite.replace(node.outputs, rewrite.emit(linear.op, *flattening.given, *linear.inputs[1:]))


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


def _is_plain(node: Node | None) -> bool:
    """Dense or grouped, with nothing fused after its bias."""
    return is_plain_linear(node) or bool(node and node.op == GroupedLinear())


def _with_activation(node: Node, program: tuple[Instruction, ...], *, gated: bool = False) -> Projection:
    return replace(op_of(node, Projection), activation=program, gated=gated)


@rule("SwiGLU into the projection", Swiglu)
def swiglu(node: Node, rewrite: Rewrite) -> None:
    linear = node.given[0].producer
    if linear and _is_plain(linear):
        rewrite.take(linear)
        rewrite.replace(node.outputs, rewrite.emit(_with_activation(linear, SWIGLU, gated=True), *linear.inputs))


@rule("activation into the projection", Projection)
def activation(node: Node, rewrite: Rewrite) -> None:
    """A convolution's result is transposed on its way to the activation, which may as well come first."""
    if not _is_plain(node):
        return
    [y], views = node.outputs, list[Node]()
    while (view := y.only_user) and isinstance(view.op, Transpose | Reshape):
        [y], views = view.outputs, [*views, view]
    if found := activation_of(y):
        rewrite.take(*views, *found.nodes)
        [y] = rewrite.emit(_with_activation(node, found.program), *node.inputs)
        rewrite.replace([found.result], [replay(rewrite, views, y)])


def _other_factor(value: Value) -> Node | None:
    """If a product alone reads the value: the node that the other factor is an element-wise function of."""
    product = value.only_user
    node = dict(either_way(product))[value].producer if product and product.op == plain(Opcode.MUL) else None
    while node and isinstance(node.op, Elementwise):
        node = node.given[0].producer
    return node


@rule("gate, up and activation into one projection", Linear)
def gate_and_up(gate: Node, rewrite: Rewrite) -> None:
    activated = activation_of(gate.outputs[0]) if is_plain_linear(gate) else None
    up = activated and _other_factor(activated.result)
    if not up or not is_plain_linear(up) or gate.given[0] is not up.given[0]:
        return
    if gate.outputs[0].spec == up.outputs[0].spec and (found := activation_of(*gate.outputs, *up.outputs)):
        rewrite.take(*found.nodes, up)
        weights = stack_projections([gate, up])
        rewrite.replace([found.result], rewrite.emit(Linear(found.program, gated=True), gate.given[0], *weights))


@rule("gated halves into the projection", Projection)
def halves(linear: Node, rewrite: Rewrite) -> None:
    """The halves lie one after the other, or alternate."""
    [y] = linear.outputs
    if not _is_plain(linear) or len(y.users) != 2 or not all(isinstance(user.op, Narrow) for user in y.users):
        return
    first, second = sorted(y.users, key=lambda user: op_of(user, Narrow).start)
    axis, size = y.spec.rank - 1, first.outputs[0].shape[-1]
    alternate = (first.op, second.op) == (Narrow(axis, 0, size, 2), Narrow(axis, 1, size, 2))
    if not alternate and (first.op, second.op) != (Narrow(axis, 0, size), Narrow(axis, size, size)):
        return
    if y.shape[-1] == 2 * size and (found := activation_of(*first.outputs, *second.outputs)):
        rewrite.take(first, second, *found.nodes)
        inputs = separate_halves(linear) if alternate else linear.inputs
        rewrite.replace([found.result], rewrite.emit(_with_activation(linear, found.program, gated=True), *inputs))
