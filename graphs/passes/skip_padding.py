"""Where only pooled results leave the graph, projections skip the tokens that reach none of them.

A token matters if pooling takes it, or if attention shows it to some query. Both are known from the masks before the
first layer runs, so the shapes stay as they are: each projection is told which of its rows are live.
The others get zeros, which must stay finite up to the pooling, as a mask's zero would not remove a NaN.
"""

from typing import NamedTuple

import networkx as nx

from atb_py.graphs.ir.graph import Graph, Node, Value
from atb_py.graphs.ir.sizes import are_same
from atb_py.graphs.passes.matching import made_by
from atb_py.graphs.passes.rewriting import Note, Report
from atb_py.ops.attention.dense_attention import Attention
from atb_py.ops.base.op import Op
from atb_py.ops.elementwise.arange import Arange
from atb_py.ops.elementwise.elementwise import Elementwise, cast, constant, plain, with_scalar
from atb_py.ops.elementwise.reduce import Reduce
from atb_py.ops.linear.packed_linear import PackedLinear
from atb_py.ops.movement.copy import Copy
from atb_py.ops.movement.gather import Gather
from atb_py.ops.movement.reshape import Expand, Reshape
from atb_py.ops.movement.slice import Narrow
from atb_py.ops.movement.transpose import Transpose
from atb_py.ops.norms.layer_norm import LayerNorm
from atb_py.ops.norms.rms_norm import RmsNorm
from atb_py.tiling.base.spec import FLOATS, DType
from atb_py.tiling.base.view import is_unit
from atb_py.tiling.elementwise.elementwise import Instruction, Opcode
from atb_py.tiling.elementwise.reduce import Reduction

_CONVERSIONS = (Opcode.COPY, Opcode.ROUND_FLOAT16, Opcode.ROUND_BFLOAT16)
_ZEROS = (constant(0), constant(0.0))
_PARTIAL = (Opcode.DIV, Opcode.SQRT, Opcode.RSQRT, Opcode.EXP, Opcode.LOG, Opcode.LOG1P)  # not finite everywhere


class _Reason(NamedTuple):
    """Why some tokens matter."""

    kind: str  # "kept" or "dropped" where a mask is set, "shown" by an attention mask, "picked" by index, or "first"
    mask: Value | None = None


class _Demand(NamedTuple):
    """Only some tokens of a value are read. Its first axis is the batch."""

    axis: int  # of the tokens
    reasons: frozenset[_Reason]


def skip_padding(graph: Graph, report: Report) -> None:
    demands: dict[Value, _Demand | None] = dict.fromkeys(graph.outputs)  # None where every token is read
    skipping: dict[Node, frozenset[_Reason]] = {}
    for node in reversed(graph.nodes()):
        wanted = None if node.has_effects else _union([demands[v] for v in node.outputs if v in demands])
        if isinstance(node.op, PackedLinear) and _by_token(node, wanted) and wanted and not node.input("experts"):
            skipping[node] = wanted.reasons
        for name, value in zip(node.op.input_names, node.inputs, strict=True):
            if value:
                demand = None if value.root.is_written else _demand(node, name, value, wanted)
                demands[value] = _union([demand, demands.get(value, demand)])

    masks = _LiveRows(graph, skipping)
    skipped = [node.name for node, reasons in reversed(skipping.items()) if masks.give(node, reasons)]
    if skipped:
        report.fused.append(Note("padding skipped", (skipped[0], f"{len(skipped) - 1} more projections")))


def _union(demands: list[_Demand | None]) -> _Demand | None:
    known = [demand for demand in demands if demand]
    if not known or len(known) < len(demands) or len({demand.axis for demand in known}) > 1:
        return None
    return _Demand(known[0].axis, frozenset().union(*(demand.reasons for demand in known)))


def _by_token(node: Node, wanted: _Demand | None) -> bool:
    return bool(wanted and wanted.axis == 1 and node.outputs[0].spec.rank == 3)


def _demand(node: Node, name: str, x: Value, wanted: _Demand | None) -> _Demand | None:
    """What the node reads of its input x, when that much of its result is wanted."""
    op = node.op
    if reason := _pooling(node, x):
        return _Demand(1, frozenset([reason]))
    if isinstance(op, Attention) and name in ("k", "v"):
        mask = node.input("mask")
        return _Demand(2, frozenset([_Reason("shown", mask)])) if mask and mask.dtype == DType.BOOL else None
    if not wanted:
        return None
    if isinstance(op, Transpose):
        return wanted._replace(axis=op.perm[wanted.axis]) if op.perm[0] == 0 else None
    result = node.outputs[0]
    if isinstance(op, Reshape):
        keeps = are_same(x.shape[: wanted.axis + 1], result.shape[: wanted.axis + 1])
    elif isinstance(op, Narrow):
        keeps = op.axis not in (0, wanted.axis)
    elif isinstance(op, Elementwise):
        keeps = are_same(x.shape, result.shape) and _stays_finite(op)
    elif isinstance(op, Attention):
        keeps = name == "q" and wanted.axis == 2
    else:
        keeps = _is_row_wise(node) and _by_token(node, wanted) and name in ("x", "residual")
    return wanted if keeps else None


def _stays_finite(op: Elementwise) -> bool:
    def scales(step: Instruction) -> bool:
        return step.opcode == Opcode.DIV and step.b >= op.arity and bool(op.program[step.b - op.arity].constant)

    return all(step.opcode not in _PARTIAL or scales(step) for step in op.program)


def _is_row_wise(node: Node) -> bool:
    if not isinstance(node.op, LayerNorm | RmsNorm):
        return isinstance(node.op, PackedLinear) and not node.input("experts")
    gamma = node.input("gamma")
    return node.op.eps > 1e-30 and getattr(node.op, "first_axis", None) is None and (not gamma or gamma.spec.rank == 1)


def _pooling(node: Node, x: Value) -> _Reason | None:
    """For a node that keeps only some tokens of x [batch, tokens, width]."""
    if x.spec.rank != 3 or x.dtype not in FLOATS:
        return None
    if isinstance(op := node.op, Narrow) and are_same((op.axis, op.start, op.size), (1, 0, 1)):
        return _Reason("first")
    if node.op == Gather(1, 1) and node.given[1].spec.rank == 2 and node.given[1].spec.numel:
        return _Reason("picked", node.given[1])
    if not isinstance(node.op, Elementwise) or not are_same(node.outputs[0].shape, x.shape) or node.given.count(x) > 1:
        return None
    # A chain has been fused by now, so x must meet the mask in the one instruction that reads it.
    register = node.given.index(x)
    step, *others = (step for step in node.op.program if register in step.operands)
    if others or step.operands.count(register) > 1 or step.opcode not in (Opcode.MUL, Opcode.SELECT):
        return None
    factor = step.opcode == Opcode.MUL
    source, negated = _origin(node.op, step.b if factor and step.a == register else step.a)
    mask = _token_mask(node.given[source], x) if source < node.op.arity else None
    return _Reason("kept" if (factor or step.b == register) != negated else "dropped", mask) if mask else None


def _origin(op: Elementwise, register: int) -> tuple[int, bool]:
    """The earliest register that is zero just where this one is or, if negated, just where this one is not."""
    if register < op.arity:
        return register, False
    step = op.program[register - op.arity]
    with_zero = step.opcode == Opcode.EQUAL and step.b >= op.arity and op.program[step.b - op.arity] in _ZEROS
    negates = with_zero or step.opcode == Opcode.NOT
    if not negates and step.opcode not in _CONVERSIONS:
        return register, False
    source, negated = _origin(op, step.a)
    return source, negated != negates


def _token_mask(value: Value, x: Value) -> Value | None:
    """The integers [batch, tokens, 1] that the value only converts and repeats."""
    while source := made_by(value, Expand) or made_by(value, cast(value.dtype) if value.dtype in FLOATS else Expand):
        [value] = source.given
    fits = value.spec.rank == 3 and is_unit(value.shape[2]) and are_same(value.shape[:2], x.shape[:2])
    return value if fits and value.dtype not in FLOATS else None


class _LiveRows:
    """Adds the nodes that turn reasons into flags [batch, tokens]."""

    def __init__(self, graph: Graph, skipping: dict[Node, frozenset[_Reason]]) -> None:
        self._graph = graph
        self._made: dict[tuple[Op, tuple[Value, ...]], Value] = {}
        masks = {reason.mask for reasons in skipping.values() for reason in reasons}
        # A mask that comes out of the layers themselves, or that is written, is not known in time.
        self._late = {
            mask
            for mask in filter(None, masks)
            if mask.root.is_written or (mask.producer and _depends_on_effects(graph, mask.producer, skipping))
        }

    def give(self, node: Node, reasons: frozenset[_Reason]) -> bool:
        if any(reason.mask in self._late for reason in reasons):
            return False
        batch, tokens, _ = node.outputs[0].shape
        live, *others = (self._flags(reason, tokens) for reason in sorted(reasons, key=lambda reason: reason.kind))
        for flags in others:
            live = self._emit(plain(Opcode.OR), live, flags)
        if not are_same(live.shape, (batch, tokens)):  # or each projection would copy it
            live = self._emit(Copy(), self._emit(Expand((batch, tokens)), live))
        self._graph.add_input(node, "live", live)
        return True

    def _flags(self, reason: _Reason, tokens: int) -> Value:
        kind, mask = reason
        if not mask:
            return self._emit(with_scalar(Opcode.EQUAL, 0), self._emit(Arange(0, tokens)))
        if kind == "picked":
            indices = self._emit(Reshape((*mask.shape, 1)), mask)
            matches = self._emit(plain(Opcode.EQUAL), indices, self._emit(Arange(0, tokens)))
            return self._emit(Reduce(Reduction.MAX, (1,)), matches)
        if kind == "shown":
            while repeating := made_by(mask, Expand):
                [mask] = repeating.given
            mask = self._emit(Reshape((1,) * (4 - mask.spec.rank) + mask.shape), mask)
            if not mask.spec.numel:  # nothing is shown, so any flags will do
                return self._flags(_Reason("first"), tokens)
            return self._emit(Reduce(Reduction.MAX, (1, 2)), mask)
        zero = self._emit(plain(Opcode.NOT), self._emit(Reshape(mask.shape[:2]), mask))
        return zero if kind == "dropped" else self._emit(plain(Opcode.NOT), zero)

    def _emit(self, op: Op, *inputs: Value) -> Value:
        if (op, inputs) not in self._made:
            node = Node(op, inputs, "live tokens")
            node.rank = max((value.producer.rank for value in inputs if value.producer), default=0)
            self._graph.add(node)
            [self._made[op, inputs]] = node.outputs
        return self._made[op, inputs]


def _depends_on_effects(graph: Graph, node: Node, skipping: dict[Node, frozenset[_Reason]]) -> bool:
    return any(other in skipping or other.has_effects for other in (node, *nx.ancestors(graph.dag, node)))
