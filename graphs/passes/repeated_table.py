"""A table that is joined to itself, as a rope's angles are, is computed at its full width from a repeated constant."""

from functools import cache

from atb_py.graphs.ir.graph import Node, Value
from atb_py.graphs.passes.matching import joins_last_axis, made_by, op_of
from atb_py.graphs.passes.rewriting import Rewrite, rule
from atb_py.ops.elementwise.elementwise import Elementwise
from atb_py.ops.movement.concat import Concat
from atb_py.ops.movement.reshape import Reshape
from atb_py.tiling.base.view import is_unit

_MAX_DEPTH = 6


@rule("repeated table from its constant", Concat)
def repeated_table(node: Node, rewrite: Rewrite) -> None:
    table, op = node.given[0], op_of(node, Concat)
    if len(set(node.given)) > 1 or not joins_last_axis(node) or _is_broadcast(table) or table.constant:
        return

    @cache
    def repeated(value: Value) -> Value:
        if _is_broadcast(value):
            return value
        if value.constant:
            return rewrite.emit(Concat(-1, op.count), *[value] * op.count)[0]
        step = value.producer
        assert step
        wide = Reshape((*value.shape[:-1], value.shape[-1] * op.count)) if isinstance(step.op, Reshape) else step.op
        return rewrite.emit(wide, *map(repeated, step.given))[0]

    if _comes_of_constants(table, _MAX_DEPTH):
        rewrite.replace(node.outputs, [repeated(table)])


def _is_broadcast(value: Value) -> bool:
    return not value.shape or is_unit(value.shape[-1])


def _comes_of_constants(value: Value, depth: int) -> bool:
    """Whether it varies along its last axis only as constants do."""
    if value.root.is_written or not depth:
        return False
    if value.constant or _is_broadcast(value):
        return True
    node = made_by(value, Elementwise) or made_by(value, Reshape)
    if not node or (isinstance(node.op, Reshape) and node.given[0].shape[-1:] != value.shape[-1:]):
        return False
    return all(_comes_of_constants(given, depth - 1) for given in node.given)
