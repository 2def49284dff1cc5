"""A router that is spelled out around `topk` becomes Route. Whatever is not known here stays as it is, beside it."""

import math
from collections.abc import Sequence
from dataclasses import replace

from atb_py.graphs.ir.graph import Node, Value
from atb_py.graphs.passes.expert_groups import groups_of
from atb_py.graphs.passes.matching import either_way, factor_of, made_by, op_of, scalar_of, without_widening
from atb_py.graphs.passes.rewriting import Rewrite, rule
from atb_py.ops.elementwise.elementwise import cast, plain
from atb_py.ops.elementwise.reduce import Reduce
from atb_py.ops.experts.route import Route
from atb_py.ops.movement.gather import Gather
from atb_py.ops.norms.softmax import Softmax
from atb_py.ops.sampling.sort import Sort
from atb_py.tiling.base.spec import FLOATS, DType
from atb_py.tiling.elementwise.elementwise import Opcode
from atb_py.tiling.elementwise.reduce import Reduction
from atb_py.tiling.experts.route import Normalizing, Scores

_SCORES = {Softmax((1,)): Scores.SOFTMAX, Softmax((-1,)): Scores.SOFTMAX, plain(Opcode.SIGMOID): Scores.SIGMOID}


@rule("routing", Sort, backwards=True)
def plain_routing(sort: Node, rewrite: Rewrite) -> None:
    [ranked], (values, ids) = sort.given, sort.outputs
    if ranked.spec.rank != 2:
        return
    groups, choice = groups_of(ranked, rewrite)
    op = Route(op_of(sort, Sort).count, Scores.GIVEN, groups=groups, index_dtype=ids.dtype)
    if values.users or values.is_output:
        scores, bias, weights = choice, None, values
    elif found := _gathered(ids, choice, rewrite):
        scores, bias, weights = found
    else:
        return
    op, logits = _with_scores(op, scores, rewrite)
    if weights is values and groups.kept < groups.count:
        if not _stays_in_groups(op, ranked.shape[1]):
            return
        op = replace(op, groups=replace(groups, outside=-math.inf))  # which ties with no score
    op, weights = _with_normalizing(op, weights, bias, rewrite)
    op, weights = _with_scale(op, weights, rewrite)
    if len(rewrite.old) == 1:
        return
    weights, ids = _cast_of(weights, FLOATS, rewrite), _cast_of(ids, (DType.INT32, DType.INT64), rewrite)
    op = replace(op, dtype=weights.dtype, index_dtype=ids.dtype)
    rewrite.replace([weights, ids], rewrite.emit(op, without_widening(logits), bias))


def _gathered(ids: Value, choice: Value, rewrite: Rewrite) -> tuple[Value, Value | None, Value] | None:
    """The scores that the ids pick their weights from, the bias that the choice adds to them, and those weights."""
    add = made_by(choice, plain(Opcode.ADD))
    for gather in (user for user in ids.users if user.op == Gather(1, 1) and user.given[1] is ids):
        scores = gather.given[0]
        bias = dict(either_way(add)).get(scores) if add and scores is not choice else None
        if scores is choice or (bias and bias.shape == choice.shape[1:] and bias.dtype in FLOATS):
            rewrite.take(gather, add if bias else None)
            return scores, bias, gather.outputs[0]
    return None


def _with_scores(op: Route, scores: Value, rewrite: Rewrite) -> tuple[Route, Value]:
    node = scores.producer
    if not node or node.op not in _SCORES or node.given[0].dtype not in FLOATS or not _is_private(scores, rewrite):
        return op, scores
    rewrite.take(node)
    return replace(op, scores=_SCORES[node.op]), node.given[0]


def _stays_in_groups(op: Route, experts: int) -> bool:
    """Otherwise a weight could be the score that hides an expert, and not the expert's own."""
    hidden_below = op.scores != Scores.GIVEN and op.groups.outside <= 0
    return hidden_below and op.k <= op.groups.kept * experts // op.groups.count


def _with_normalizing(op: Route, weights: Value, bias: Value | None, rewrite: Rewrite) -> tuple[Route, Value]:
    """A softmax of the largest logits is the softmax of all, normalized over those."""
    first = weights.only_user
    softmax = first.outputs[0].only_user if first and first.op == cast(DType.FLOAT32) else first
    if softmax and _SCORES.get(softmax.op) == Scores.SOFTMAX:
        if op.scores != Scores.GIVEN or bias or op.groups.kept < op.groups.count:
            return op, weights
        rewrite.take(softmax, first)
        return replace(op, scores=Scores.SOFTMAX, normalizing=Normalizing(True)), softmax.outputs[0]

    nodes = [user for user in weights.users if user.op == Reduce(Reduction.SUM, (1,), keep=True)][:1]
    guards: dict[str, float] = {}
    for opcode, name in ((Opcode.ADD, "added"), (Opcode.MAXIMUM, "least")):
        user = nodes[-1].outputs[0].only_user if nodes else None
        if user and (number := scalar_of(user, opcode)) is not None:
            nodes, guards[name] = [*nodes, user], number
    division = nodes[-1].outputs[0].only_user if nodes else None
    if not division or division.op != plain(Opcode.DIV) or division.given[0] is not weights:
        return op, weights
    if len(weights.users) > 2 or weights.is_output:
        return op, weights
    rewrite.take(*nodes, division)
    return replace(op, normalizing=Normalizing(True, **guards)), division.outputs[0]


def _with_scale(op: Route, weights: Value, rewrite: Rewrite) -> tuple[Route, Value]:
    user = weights.only_user
    if not user or user.given[0] is not weights or (factor := factor_of(user)) is None:
        return op, weights
    rewrite.take(user)
    return replace(op, scale=factor), user.outputs[0]


def _cast_of(value: Value, dtypes: Sequence[DType], rewrite: Rewrite) -> Value:
    """The kernel writes any of these dtypes itself."""
    others = [user for user in value.users if user not in rewrite.old]
    if value.is_output or len(others) != 1 or others[0].op not in [cast(dtype) for dtype in dtypes]:
        return value
    rewrite.take(others[0])
    return others[0].outputs[0]


def _is_private(value: Value, rewrite: Rewrite) -> bool:
    return not value.is_output and all(user in rewrite.old for user in value.users)
