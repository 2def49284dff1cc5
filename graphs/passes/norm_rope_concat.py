"""The norms, concatenation, rope and transposes before a joint attention become NormRopeConcat."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from atb_py.graphs.ir.graph import Node, Value
from atb_py.graphs.passes.matching import made_by, op_of
from atb_py.graphs.passes.plain_rope import SWAP_HEADS
from atb_py.graphs.passes.rewriting import Decline, Rewrite, rule
from atb_py.ops.attention.norm_rope_concat_tokens_first import TokensFirstNormRopeConcat
from atb_py.ops.attention.rope import Rope
from atb_py.ops.base.op import Op
from atb_py.ops.movement.concat import Concat
from atb_py.ops.movement.reshape import Reshape
from atb_py.ops.norm_rope_concat import ConcatOrder, NormRopeConcat, NormType, RopeType
from atb_py.ops.norms.layer_norm import LayerNorm
from atb_py.ops.norms.rms_norm import RmsNorm
from atb_py.tiling.base.spec import FLOATS

_NEIGHBOURS = 12  # lanes among which the rest of a block's are sought


class _Stream(NamedTuple):
    """One tensor on its way in, and its norm."""

    x: Value
    heads_first: bool
    norm_type: NormType = NormType.NONE
    weight: Value | None = None
    bias: Value | None = None
    eps: float | None = None

    @property
    def sizes(self) -> tuple[int, ...]:
        batch, first, second, _ = self.x.shape
        return (batch, second, first) if self.heads_first else (batch, first, second)


@dataclass
class _Lane:
    """What leads to one of the query, key and value."""

    end: Value
    heads_first: bool  # of the end: [batch, heads, length, width] rather than [batch, length, heads, width]
    nodes: list[Node] = field(default_factory=list)
    rope: Node | None = None
    streams: list[_Stream] = field(default_factory=list)

    @property
    def norms(self) -> list[NormType]:
        return [stream.norm_type for stream in self.streams]

    @property
    def sizes(self) -> list[tuple[int, ...]]:
        return [stream.sizes for stream in self.streams]

    @property
    def treatment(self) -> Hashable:
        """Equal for a query and its key."""
        tables = [_source(self.rope.input(name)) for name in ("cos", "sin")] if self.rope else []
        rope = self.rope and (self.rope.op, self.rope.given[0].shape[:2], *tables)
        return rope, self.heads_first, *self.norms


@rule("norm, concat, rope and transpose", Op)
def norm_rope_concat(node: Node, rewrite: Rewrite) -> None:
    first = _lane(node.outputs[0]) if _is_step(node) else None
    if not first or not (first.rope or any(first.norms)):
        return
    steps = filter(_is_step, rewrite.nearby())
    ends = (end for step in steps for end in step.outputs if end is not first.end and _is_end(end))
    others = list(filter(None, map(_lane, islice(ends, _NEIGHBOURS))))
    partners = [lane for lane in others if lane.treatment == first.treatment]
    if not partners:
        return
    second = next((lane for lane in partners if lane.rope is first.rope), partners[0])
    untreated = [lane for lane in others if lane.heads_first == first.heads_first and not lane.rope]
    triples = [
        [query, key, value]
        for query, key in ((first, second), (second, first))
        for value in untreated
        if not any(value.norms) and value.sizes == key.sizes and value.end.dtype == key.end.dtype
    ]
    lanes = triples[0] if triples else [first, second]
    rewrite.take(*(node for lane in lanes for node in lane.nodes))
    rewrite.replace([lane.end for lane in lanes], _emit(rewrite, lanes))


def _emit(rewrite: Rewrite, lanes: list[_Lane]) -> list[Value]:
    query, key = lanes[:2]
    epsilons = {stream.eps for stream in query.streams + key.streams if stream.eps is not None}
    if len(epsilons) > 1:
        raise Decline("the norms have different epsilons")
    streams: list[Value | None] = [None] * 6
    for i, lane in enumerate(lanes):
        for j, stream in enumerate(lane.streams):
            streams[i + 3 * j] = rewrite.emit(SWAP_HEADS, stream.x)[0] if stream.heads_first else stream.x
    affine = [p for pair in zip(query.streams, key.streams, strict=True) for s in pair for p in (s.weight, s.bias)]
    rope_type, tables = _rope(rewrite, query.rope) if query.rope else (RopeType.NONE, [])
    main, added = [*query.norms, NormType.NONE][:2]
    eps = epsilons.pop() if epsilons else 0.0
    kind = NormRopeConcat if query.heads_first else TokensFirstNormRopeConcat
    op = kind(main, added, rope_type, ConcatOrder.BEFORE_ENCODER, eps, with_value=len(lanes) == 3)
    return rewrite.emit(op, *streams, *affine, *[None] * (8 - len(affine)), *tables)


def _rope(rewrite: Rewrite, rope: Node) -> tuple[RopeType, list[Value]]:
    q, (cos, sin) = rope.given[0], filter(None, map(rope.input, ("cos", "sin")))
    length, width = q.shape[1], cos.shape[-1]
    chunk = op_of(rope, Rope).chunk(width)
    if chunk not in (1, width // 2):
        raise Decline("only half and interleaved rotations fuse")
    if cos.spec.numel != length * width:
        raise Decline("the batch does not share its tables")
    tables = [rewrite.emit(Reshape((length, width)), table)[0] for table in (sin, cos)]
    return RopeType.INTERLEAVE if chunk == 1 else RopeType.HALF, tables


def _source(table: Value | None) -> Hashable:
    while reshape := made_by(table, Reshape):
        [table] = reshape.given
    return table and (table.constant or table)


def _is_step(node: Node) -> bool:
    joins = isinstance(node.op, Concat) and node.op.count == 2 and node.op.axis in (1, 2, -3, -2)
    return (joins or node.op == SWAP_HEADS or isinstance(node.op, Rope)) and node.outputs[0].spec.rank == 4


def _is_end(value: Value) -> bool:
    user = value.only_user
    return value.dtype in FLOATS and not (user and (_is_step(user) or _is_head_norm(user)))


def _lane(end: Value) -> _Lane | None:
    """A lane that neither moves the heads nor joins streams is no more than a rope, and is left as one."""
    if not _is_end(end):
        return None
    lanes = filter(None, (_walk(end, heads_first) for heads_first in (True, False)))
    return next((lane for lane in lanes if len(lane.streams) > 1 or _moves_heads(lane)), None)


def _moves_heads(lane: _Lane) -> bool:
    return lane.heads_first and not lane.streams[0].heads_first


def _walk(end: Value, heads_first: bool) -> _Lane | None:
    """Back from the end, if the rope and the concatenation agree that it has this layout."""
    lane = _Lane(end, heads_first)
    x, heads_first = _before_swaps(lane, end, heads_first)
    if rope := made_by(x, Rope):
        if heads_first:
            return None
        lane.rope = rope
        lane.nodes.append(rope)
        x, heads_first = _before_swaps(lane, rope.given[rope.outputs.index(x)], heads_first)
    parts = [x]
    if (concat := made_by(x, Concat)) and _is_step(concat) and (x is end or x.only_user):
        if op_of(concat, Concat).axis % 4 != 1 + heads_first:
            return None
        lane.nodes.append(concat)
        parts = concat.given
    lane.streams = [_stream(lane, part, heads_first) for part in parts]
    return lane


def _before_swaps(lane: _Lane, x: Value, heads_first: bool) -> tuple[Value, bool]:
    while (swap := made_by(x, SWAP_HEADS)) and (x is lane.end or x.only_user):
        lane.nodes.append(swap)
        [x], heads_first = swap.given, not heads_first
    return x, heads_first


def _stream(lane: _Lane, x: Value, heads_first: bool) -> _Stream:
    x, heads_first = _before_swaps(lane, x, heads_first)
    norm = x.producer
    if not norm or not _is_head_norm(norm):
        return _Stream(x, heads_first)
    assert isinstance(norm.op, RmsNorm | LayerNorm)
    lane.nodes.append(norm)
    layer = isinstance(norm.op, LayerNorm)
    weight, bias = norm.input("gamma"), norm.input("beta") if layer else None
    name = ("LAYER_NORM" if layer else "RMS_NORM") + ("_AFFINE" if weight else "")
    return _Stream(*_before_swaps(lane, norm.given[0], heads_first), NormType[name], weight, bias, norm.op.eps)


def _is_head_norm(norm: Node) -> bool:
    """A norm of the last axis that NormRopeConcat has a type for."""
    if not isinstance(norm.op, RmsNorm | LayerNorm) or norm.op != type(norm.op)(norm.op.eps):
        return False
    layer = isinstance(norm.op, LayerNorm)
    weight, bias = norm.input("gamma"), norm.input("beta") if layer else None
    per_head = not weight or weight.shape == norm.given[0].shape[-1:]
    return per_head and len(norm.given) == 1 + bool(weight) + bool(bias) and (not layer or bool(weight) == bool(bias))
