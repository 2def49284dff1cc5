"""Finds DeepSeek's confinement of a token to its best groups of experts, as plain torch spells it."""

from atb_py.graphs.ir.graph import Node, Value
from atb_py.graphs.passes.matching import made_by, number_of, op_of
from atb_py.graphs.passes.rewriting import Rewrite
from atb_py.ops.base.op import Op
from atb_py.ops.elementwise.elementwise import Elementwise, cast, plain
from atb_py.ops.elementwise.reduce import Reduce
from atb_py.ops.movement.reshape import Expand, Reshape
from atb_py.ops.movement.scatter_rows import Scatter
from atb_py.ops.sampling.sort import Sort
from atb_py.tiling.base.spec import DType
from atb_py.tiling.elementwise.elementwise import Instruction, Opcode
from atb_py.tiling.elementwise.reduce import Reduction
from atb_py.tiling.experts.route import ExpertGroups

_FILL = Instruction(Opcode.SELECT, 0, 2, 1)  # masked_fill(mask, x), with a number in register 2


def groups_of(ranked: Value, rewrite: Rewrite) -> tuple[ExpertGroups, Value]:
    """The groups, and the scores [T, E] before any was hidden. Without the pattern, there is one group."""
    nodes: list[Node] = []
    fill = made_by(ranked, Elementwise)
    program = op_of(fill, Elementwise).program if fill else ()
    if not fill or program[1:] != (_FILL,) or program[0].opcode != Opcode.CONSTANT:
        return ExpertGroups(), ranked
    hidden, scores = fill.given
    best = _best_groups(hidden, nodes) if hidden.shape == scores.shape else None
    counted = best and _counted(best.given[0], scores, nodes)
    if not best or not counted:
        return ExpertGroups(), ranked
    rewrite.take(fill, *nodes)
    return ExpertGroups(best.given[0].shape[1], op_of(best, Sort).count, counted, program[0].constant), scores


def _back(value: Value | None, op: Op | type[Op], nodes: list[Node]) -> Value | None:
    """The first input of the node that makes the value, if it is that op."""
    node = made_by(value, op)
    nodes += [node] if node else []
    return node.given[0] if node else None


def _best_groups(hidden: Value, nodes: list[Node]) -> Node | None:
    """The Sort of the groups, if the flags are set for each expert of the groups that it leaves out."""
    shown = _back(hidden, plain(Opcode.NOT), nodes)
    shown = _back(shown, cast(DType.BOOL), nodes) or shown
    by_group = _back(shown, Reshape, nodes)
    column = _back(by_group, Expand, nodes)
    flags = _back(column, Reshape, nodes)
    scatter = made_by(flags, Scatter(adds=False))
    if not (by_group and column and flags and scatter) or column.shape != (*flags.shape, 1):
        return None
    zeros, ids, ones = scatter.given
    sort = made_by(ids, Sort)
    if not sort or _filling(zeros) != 0 or _filling(ones) != 1 or sort.given[0].shape != flags.shape:
        return None
    nodes += [scatter, sort]
    return sort if by_group.shape[:-1] == flags.shape == (hidden.shape[0], flags.shape[-1]) else None


def _filling(value: Value) -> float | None:
    expand = made_by(value, Expand)
    return number_of(expand.given[0]) if expand else None


def _counted(merits: Value, scores: Value, nodes: list[Node]) -> int | None:
    """How many of its largest scores make a group's merit."""
    by_group, counted = _back(merits, Reduce(Reduction.MAX, (2,)), nodes), 1
    if not by_group and (largest := _back(merits, Reduce(Reduction.SUM, (2,)), nodes)):
        is_values = largest.producer and largest is largest.producer.outputs[0]
        by_group, counted = _back(largest, Sort, nodes) if is_values else None, largest.shape[-1]
    return counted if by_group and by_group.spec.rank == 3 and _back(by_group, Reshape, nodes) is scores else None
