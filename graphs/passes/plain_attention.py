"""Attention that is spelled out, as softmax(q @ k^T * scale + mask) @ v, becomes Attention."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from atb_py.graphs.ir.graph import Node, Value
from atb_py.graphs.ir.sizes import are_same
from atb_py.graphs.passes.matching import either_way, factor_of, made_by, number_of, op_of, scalar_of
from atb_py.graphs.passes.rewriting import Decline, Rewrite, rule
from atb_py.graphs.passes.stacking import is_plain_linear
from atb_py.ops.attention.dense_attention import Attention
from atb_py.ops.elementwise.elementwise import Elementwise, constant, plain
from atb_py.ops.movement.reshape import Reshape
from atb_py.ops.movement.transpose import Transpose
from atb_py.ops.norms.softmax import Softmax
from atb_py.tiling.attention.scoring import Scoring
from atb_py.tiling.base.spec import FLOATS, DType, Shape
from atb_py.tiling.base.view import is_unit
from atb_py.tiling.elementwise.elementwise import Instruction, Opcode

_MAX_STEPS = 8  # between the product and the softmax
_SWAMPING = -1e35  # added to a score, so low a number is all that is left of the sum


@dataclass
class _Scores:
    """What is done to q @ k^T, found from the softmax backwards."""

    nodes: list[Node] = field(default_factory=list)
    scale: float = 1.0
    masks: list[tuple[Node, Value, Value]] = field(default_factory=list)  # a node, its scores and its mask


class _Choice(NamedTuple):
    """A `where` or a `masked_fill`, between the scores and a very low number."""

    scores: Value
    hides: bool  # the value of the condition that hides a key
    filler: float


@rule("attention from its formula", Softmax)
def plain_attention(softmax: Node, rewrite: Rewrite) -> None:
    [x], [weights] = softmax.given, softmax.outputs
    if x.spec.rank not in (3, 4) or op_of(softmax, Softmax).axes not in ((-1,), (x.spec.rank - 1,)):
        return
    after = []
    while (user := weights.only_user) and (_is_cast(user) or _regroups_heads(user)):
        after.append(user)
        [weights] = user.outputs
    mixing = next((user for user in weights.users if _is_product(user) and user.given[0] is weights), None)
    if not mixing or not (found := _scores(x, _MAX_STEPS)):
        return
    product, scores = found
    steps = [product, *scores.nodes, *after]
    rewrite.take(mixing, *steps)
    if any(_is_cast(node) and node.outputs[0].dtype != DType.FLOAT32 for node in steps):
        raise Decline("it rounds its scores or its weights, which the kernel would not")
    heads = _batch_and_heads(steps)
    operands = [*product.given, _transposed(rewrite, mixing.given[1])]
    q, k, v = (_with_heads(rewrite, value, heads) for value in operands)
    [out] = rewrite.emit(Attention(Scoring(scores.scale)), q, k, v, _mask(rewrite, scores, heads), None)
    rewrite.replace(mixing.outputs, rewrite.emit(Reshape(mixing.outputs[0].shape), out))


def _is_cast(node: Node) -> bool:
    return isinstance(node.op, Elementwise) and node.op.is_cast and node.outputs[0].dtype in FLOATS


def _is_product(node: Node | None) -> bool:
    return bool(node and is_plain_linear(node) and len(node.given) == 2 and node.given[1].spec.rank in (3, 4))


def _regroups_heads(node: Node) -> bool:
    """`bmm` wants the batch and the heads as one axis, and a mask wants them as two."""
    if not isinstance(node.op, Reshape):
        return False
    before, after = node.given[0].shape, node.outputs[0].shape
    return {len(before), len(after)} == {3, 4} and before[-2:] == after[-2:]


def _batch_and_heads(steps: list[Node]) -> Shape:
    shapes = [node.outputs[0].shape[:-2] for node in steps]
    first, *others = [shape for shape in shapes if len(shape) > 1] or [(1, *shapes[0])]
    if any(other != first for other in others):
        raise Decline("it divides the heads among the batch in several ways")
    return first


def _with_heads(rewrite: Rewrite, x: Value, heads: Shape) -> Value:
    shape = (*heads, *x.shape[-2:])
    return x if are_same(x.shape, shape) else rewrite.emit(Reshape(shape), x)[0]


def _transposed(rewrite: Rewrite, x: Value) -> Value:
    swap = Transpose.swapping(x.spec.rank, -1, -2)
    return earlier.given[0] if (earlier := made_by(x, swap)) else rewrite.emit(swap, x)[0]


def _scores(value: Value, steps: int) -> tuple[Node, _Scores] | None:
    node = value.producer
    if node and _is_product(node):
        return node, _Scores()
    if not node or not steps:
        return None
    for source, factor, mask in _readings(node):
        if (_regroups_heads(node) or source.shape == value.shape) and (found := _scores(source, steps - 1)):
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
    if _is_cast(node) or _regroups_heads(node) or scalar_of(node, Opcode.ADD) == 0:
        return [(node.given[0], 1, None)]
    if factor := factor_of(node):
        return [(node.given[0], factor, None)]
    if node.op == plain(Opcode.ADD):
        return [(scores, 1, mask) for scores, mask in either_way(node) if mask.dtype in FLOATS]
    return [(choice.scores, 1, node.given[0])] if (choice := _choice(node)) else []


def _choice(node: Node) -> _Choice | None:
    if not isinstance(node.op, Elementwise):
        return None
    for hides, order in ((True, (2, 1)), (False, (1, 2))):
        if node.op == plain(Opcode.SELECT):
            scores, filler = node.given[order.index(1) + 1], number_of(node.given[order.index(2) + 1])
        else:
            scores, filler = node.given[-1], node.op.program[0].constant
            if node.op != Elementwise(2, (constant(filler), Instruction(Opcode.SELECT, 0, *order)), floating=True):
                continue
        if filler is not None and filler <= _SWAMPING:
            return _Choice(scores, hides, filler)
    return None


def _mask(rewrite: Rewrite, scores: _Scores, heads: Shape) -> Value | None:
    """One boolean mask stays that, as the kernel then skips keys. Others are applied to zeros, in their order."""
    if not scores.masks:
        return None
    (node, source, mask), *others = scores.masks
    mask, choice = _by_head(rewrite, mask, source, heads), _choice(node)
    if choice and not others and choice.filler == -math.inf:
        return rewrite.emit(plain(Opcode.NOT), mask)[0] if choice.hides else mask
    if choice:
        values = (constant(choice.filler), constant(0.0))[:: 1 if choice.hides else -1]
        [mask] = rewrite.emit(Elementwise(1, (*values, Instruction(Opcode.SELECT, 0, 1, 2)), DType.FLOAT32), mask)
    for node, source, other in others:
        stand_ins = {source: mask, other: _by_head(rewrite, other, source, heads)}
        [mask] = rewrite.emit(node.op, *(stand_ins.get(value, value) for value in node.given))
    return mask


def _by_head(rewrite: Rewrite, mask: Value, scores: Value, heads: Shape) -> Value:
    """A mask for scores whose batch and heads are one axis, as one for those that have two."""
    joined = scores.spec.rank == mask.spec.rank == 3 and not is_unit(mask.shape[0])
    return _with_heads(rewrite, mask, heads) if joined else mask
