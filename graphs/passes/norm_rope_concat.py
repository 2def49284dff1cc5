"""The norms, concatenation, rope and transposes before a joint attention become NormRopeConcat."""

from typing import NamedTuple

from atb_py.graphs.graph import Node, Value
from atb_py.graphs.passes.rewriting import Decline, Rewrite, made_by, op_of, rule
from atb_py.ops.concat import Concat
from atb_py.ops.layer_norm import LayerNorm
from atb_py.ops.norm_rope_concat import ConcatOrder, NormRopeConcat, NormType, RopeType
from atb_py.ops.reshape import Reshape
from atb_py.ops.rms_norm import RmsNorm
from atb_py.ops.rope import Rope
from atb_py.ops.transpose import Transpose
from atb_py.tiling._spec import FLOATS

_TO_HEADS_FIRST = Transpose((0, 2, 1, 3))


class _Stream(NamedTuple):
    """One tensor [batch, length, heads, width] on its way in, and its norm."""

    x: Value
    norm_type: NormType = NormType.NONE
    weight: Value | None = None
    bias: Value | None = None
    eps: float | None = None
    norm: Node | None = None


class _Lane(NamedTuple):
    """What leads to one of the query, key and value."""

    transpose: Node
    rope: Node | None
    concat: Node | None
    streams: list[_Stream]

    @property
    def norms(self) -> list[NormType]:
        return [stream.norm_type for stream in self.streams]

    @property
    def sizes(self) -> list[tuple[int, ...]]:
        return [stream.x.shape[:3] for stream in self.streams]


@rule("norm, concat, rope and transpose", Transpose)
def norm_rope_concat(node: Node, rewrite: Rewrite) -> None:
    if not (first := _lane(node)) or not (first.rope or any(first.norms)):
        return
    nodes = sorted((n for n in rewrite.graph.dag if n.op == _TO_HEADS_FIRST), key=lambda n: abs(n.rank - node.rank))
    others = [lane for lane in map(_lane, nodes[:_NEIGHBOURS]) if lane and lane.transpose is not node]
    second = next((lane for lane in others if lane.rope is first.rope and lane.norms == first.norms), None)
    if not second:
        return
    swapped = first.rope and node.given[0] is first.rope.outputs[-1]
    query, key = (second, first) if swapped else (first, second)
    value = next((lane for lane in others if not lane.rope and not any(lane.norms) and lane.sizes == key.sizes), None)
    lanes = [query, key, *filter(None, [value])]
    for lane in lanes:
        rewrite.take(lane.transpose, lane.rope, lane.concat, *(stream.norm for stream in lane.streams))
    rewrite.replace([lane.transpose.outputs[0] for lane in lanes], _emit(rewrite, lanes))


_NEIGHBOURS = 8  # transposes among which the rest of a block's are sought


def _emit(rewrite: Rewrite, lanes: list[_Lane]) -> list[Value]:
    query, key = lanes[:2]
    epsilons = {stream.eps for stream in query.streams + key.streams if stream.eps is not None}
    if len(epsilons) > 1:
        raise Decline("the norms have different epsilons")
    streams = [
        lane.streams[i].x if lane and i < len(lane.streams) else None for i in (0, 1) for lane in [*lanes, None][:3]
    ]
    affine = [p for pair in zip(query.streams, key.streams, strict=True) for s in pair for p in (s.weight, s.bias)]
    rope_type, tables = _rope(rewrite, query.rope) if query.rope else (RopeType.NONE, [])
    main, added = [*query.norms, NormType.NONE][:2]
    eps = epsilons.pop() if epsilons else 0.0
    op = NormRopeConcat(main, added, rope_type, ConcatOrder.BEFORE_ENCODER, eps, with_value=len(lanes) == 3)
    return rewrite.emit(op, *streams, *affine, *[None] * (8 - len(affine)), *tables)


def _rope(rewrite: Rewrite, rope: Node) -> tuple[RopeType, list[Value]]:
    q, _, cos, sin = rope.given[:4]
    length, width = q.shape[1], cos.shape[-1]
    chunk = op_of(rope, Rope).chunk(width)
    if chunk not in (1, width // 2):
        raise Decline("only half and interleaved rotations fuse")
    if cos.spec.numel != length * width:
        raise Decline("the batch does not share its tables")
    tables = [rewrite.emit(Reshape((length, width)), table)[0] for table in (sin, cos)]
    return RopeType.INTERLEAVE if chunk == 1 else RopeType.HALF, tables


def _lane(transpose: Node) -> _Lane | None:
    if transpose.op != _TO_HEADS_FIRST or transpose.outputs[0].dtype not in FLOATS:
        return None
    [x] = transpose.given
    if rope := made_by(x, Rope):
        x = rope.given[rope.outputs.index(x)]
    concat = made_by(x, Concat(1, 2)) or made_by(x, Concat(-3, 2))
    return _Lane(transpose, rope, concat, [_stream(part) for part in (concat.given if concat else [x])])


def _stream(value: Value) -> _Stream:
    norm = value.producer
    if not norm or not isinstance(norm.op, RmsNorm | LayerNorm) or norm.op != type(norm.op)(norm.op.eps):
        return _Stream(value)
    layer = isinstance(norm.op, LayerNorm)
    weight, bias = norm.input("gamma"), norm.input("beta") if layer else None
    per_head = not weight or weight.shape == value.shape[-1:]
    if not per_head or len(norm.given) != 1 + bool(weight) + bool(bias) or (layer and bool(weight) != bool(bias)):
        return _Stream(value)
    name = ("LAYER_NORM" if layer else "RMS_NORM") + ("_AFFINE" if weight else "")
    return _Stream(norm.given[0], NormType[name], weight, bias, norm.op.eps, norm)
