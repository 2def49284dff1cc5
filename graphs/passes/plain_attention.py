"""Attention that is spelled out, as softmax(q @ k^T * scale + mask) @ v, becomes Attention."""

import math
from dataclasses import dataclass, field

from atb_py.graphs.ir.graph import Node, Value
from atb_py.graphs.passes.matching import either_way, made_by, op_of, scalar_of
from atb_py.graphs.passes.rewriting import Decline, Rewrite, rule
from atb_py.graphs.passes.stacking import is_plain_linear
from atb_py.ops.attention.dense_attention import Attention
from atb_py.ops.elementwise.elementwise import Elementwise, constant, plain
from atb_py.ops.movement.reshape import Reshape
from atb_py.ops.movement.transpose import Transpose
from atb_py.ops.norms.softmax import Softmax
from atb_py.tiling.base.spec import FLOATS, DType
from atb_py.tiling.elementwise.elementwise import Instruction, Opcode

_MAX_STEPS = 6  # between the product and the softmax


@dataclass
class _Scores:
    """What is done to q @ k^T, found from the softmax backwards."""

    nodes: list[Node] = field(default_factory=list)
    scale: float = 1.0
    masks: list[tuple[Node, Value, Value]] = field(default_factory=list)  # a node, its scores and its mask


@rule("attention from its formula", Softmax)
def plain_attention(softmax: Node, rewrite: Rewrite) -> None:
    [x], [weights] = softmax.given, softmax.outputs
    if x.spec.rank not in (3, 4) or op_of(softmax, Softmax).axes not in ((-1,), (x.spec.rank - 1,)):
        return
    narrowing = weights.only_user if weights.only_user and _is_cast(weights.only_user) else None
    weights = narrowing.outputs[0] if narrowing else weights
    mixing = next((user for user in weights.users if _is_product(user) and user.given[0] is weights), None)
    if not mixing or not (found := _scores(x, _MAX_STEPS)):
        return
    product, scores = found
    rewrite.take(narrowing, mixing, product, *scores.nodes)
    if any(_is_cast(node) and node.outputs[0].dtype != DType.FLOAT32 for node in [*scores.nodes, narrowing] if node):
        raise Decline("it rounds its scores or its weights, which the kernel would not")
    (q, k), mask = product.given, _mask(rewrite, scores)
    [v] = rewrite.emit(Transpose.swapping(x.spec.rank, -1, -2), mixing.given[1])
    if x.spec.rank == 3:
        q, k, v = (rewrite.emit(Reshape((1, *value.shape)), value)[0] for value in (q, k, v))
    [out] = rewrite.emit(Attention(scores.scale, False, None), q, k, v, mask)
    rewrite.replace(mixing.outputs, rewrite.emit(Reshape(mixing.outputs[0].shape), out))


def _is_cast(node: Node) -> bool:
    return isinstance(node.op, Elementwise) and node.op.is_cast and node.outputs[0].dtype in FLOATS


def _is_product(node: Node | None) -> bool:
    return bool(node and is_plain_linear(node) and len(node.given) == 2 and node.given[1].spec.rank > 2)


def _scores(value: Value, steps: int) -> tuple[Node, _Scores] | None:
    node = value.producer
    if node and _is_product(node):
        return node, _Scores()
    if not node or not steps or not made_by(value, Elementwise):
        return None
    for source, factor, mask in _readings(node):
        if source.shape == value.shape and (found := _scores(source, steps - 1)):
            _, scores = found
            if factor != 1 and scores.masks:
                return None
            scores.nodes.append(node)
            scores.scale *= factor
            scores.masks += [(node, source, mask)] if mask else []
            return found
    return None


def _readings(node: Node) -> list[tuple[Value, float, Value | None]]:
    """The ways to see the node as a step on scores: those scores, its factor, and its mask."""
    if _is_cast(node):
        return [(node.given[0], 1, None)]
    if (factor := scalar_of(node, Opcode.MUL)) is not None:
        return [(node.given[0], factor, None)]
    if divisor := scalar_of(node, Opcode.DIV):
        return [(node.given[0], 1 / divisor, None)]
    if node.op == plain(Opcode.ADD):
        return [(scores, 1, mask) for scores, mask in either_way(node) if mask.dtype in FLOATS]
    return [(node.given[1], 1, node.given[0])] if _hides(node) is not None else []


def _hides(node: Node) -> bool | None:
    """For a choice between the scores and minus infinity: the value of the condition that hides a key."""
    forms = {
        hidden: Elementwise(2, (constant(-math.inf), Instruction(Opcode.SELECT, 0, *order)), floating=True)
        for hidden, order in ((True, (2, 1)), (False, (1, 2)))
    }
    return next((hidden for hidden, op in forms.items() if node.op == op), None)


def _mask(rewrite: Rewrite, scores: _Scores) -> Value | None:
    """One boolean mask stays that, as the kernel then skips keys. Several are applied to zeros, in their order."""
    if not scores.masks:
        return None
    (node, _, mask), *others = scores.masks
    if (hidden := _hides(node)) is not None and not others:
        return rewrite.emit(plain(Opcode.NOT), mask)[0] if hidden else mask
    if hidden is not None:
        values = (constant(-math.inf), constant(0.0))[:: 1 if hidden else -1]
        [mask] = rewrite.emit(Elementwise(1, (*values, Instruction(Opcode.SELECT, 0, 1, 2)), DType.FLOAT32), mask)
    for node, source, _ in others:
        [mask] = rewrite.emit(node.op, *(mask if value is source else value for value in node.given))
    return mask
