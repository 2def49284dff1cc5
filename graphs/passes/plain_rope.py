"""A rope that is spelled out, as x * cos + rotated(x) * sin, becomes Rope.

There are many ways to write the rotation with slices, chunks, cat and stack. So it is known by where its two
parts lie in x, and not by the calls that cut them.
"""

import itertools
import math
from typing import NamedTuple

from atb_py.graphs.ir.graph import Node, Value
from atb_py.graphs.passes.matching import either_way, joins_last_axis, made_by, op_of
from atb_py.graphs.passes.rewriting import Decline, Rewrite, rule
from atb_py.ops.attention.rope import Rope
from atb_py.ops.elementwise.elementwise import Elementwise, cast, plain
from atb_py.ops.movement.concat import Concat
from atb_py.ops.movement.reshape import Reshape
from atb_py.ops.movement.slice import Narrow
from atb_py.ops.movement.transpose import Transpose
from atb_py.tiling.base.spec import FLOATS, DType
from atb_py.tiling.base.view import View, is_unit
from atb_py.tiling.elementwise.elementwise import Opcode

SWAP_HEADS = Transpose((0, 2, 1, 3))
_WIDEN = cast(DType.FLOAT32)
_NEEDS_HEADS = "only tensors of heads fuse, with two tables as wide as what they turn"


class _Rotation(NamedTuple):
    chunk: int  # each pair of chunks (a, b) turns to (-b, a)
    nodes: list[Node]


@rule("rope from its formula", Elementwise)
def plain_rope(node: Node, rewrite: Rewrite) -> None:
    products = [made_by(value, plain(Opcode.MUL)) for value in node.given] if node.op == plain(Opcode.ADD) else []
    for straight, turned in itertools.permutations(filter(None, products), 2):
        for factor, cos in either_way(straight):
            widening = made_by(factor, _WIDEN)
            for x in [factor, *(widening.given if widening else ())]:
                for rotated, sin in either_way(turned):
                    if rotation := _rotation(rotated, x):
                        rewrite.take(straight, turned, *rotation.nodes)
                        _replace(node, rewrite, factor, _Tables(cos, sin, rotation.chunk))
                        return


class _Tables(NamedTuple):
    cos: Value
    sin: Value
    chunk: int


@rule("rope from its two halves", Concat)
def halves(node: Node, rewrite: Rewrite) -> None:
    """cat(a * cos - b * sin, b * cos + a * sin), where the tables are as wide as a half."""
    if not joins_last_axis(node) or len(node.given) != 2:
        return
    sums = [made_by(half, plain(opcode)) for half, opcode in zip(node.given, (Opcode.SUB, Opcode.ADD), strict=True)]
    terms = [term for total in sums if total for term in total.given]
    products = [product for term in terms if (product := made_by(term, plain(Opcode.MUL)))]
    if len(products) != 4:
        return
    second = {frozenset(product.given) for product in products[2:]}
    for (a, cos), (b, sin) in itertools.product(either_way(products[0]), either_way(products[1])):
        if second == {frozenset((b, cos)), frozenset((a, sin))} and a.spec == b.spec == node.given[0].spec:
            rewrite.take(*sums, *products)
            [cos], [sin] = (rewrite.emit(Concat(-1, 2), table, table) for table in (cos, sin))
            x = _whole(a, b) or rewrite.emit(node.op, a, b)[0]
            _replace(node, rewrite, x, _Tables(cos, sin, a.shape[-1]))
            return


def _whole(first: Value, rest: Value) -> Value | None:
    """What the two were cut from along its last axis, if they are all of it."""
    a, b = made_by(first, Narrow), made_by(rest, Narrow)
    if not a or not b or a.given != b.given:
        return None
    [x], axis, width = a.given, first.spec.rank - 1, first.shape[-1]
    return x if (a.op, b.op) == (Narrow(axis, 0, width), Narrow(axis, width, x.shape[-1] - width)) else None


def _replace(last: Node, rewrite: Rewrite, x: Value, tables: _Tables) -> None:
    """The kernel anyway casts to fp32 and back, and hands on the values of a head that lie beyond the tables."""
    [result], widening = last.outputs, made_by(x, _WIDEN)
    if tables.cos.shape[-1:] != x.shape[-1:]:
        raise Decline(_NEEDS_HEADS)
    user = result.only_user
    if widening and user and widening.given[0].dtype in FLOATS and user.op == cast(widening.given[0].dtype):
        rewrite.take(user, widening if all(reader in rewrite.old for reader in x.users) else None)
        [result], [x] = user.outputs, widening.given
    user = result.only_user
    joins = user and joins_last_axis(user) and len(user.given) == 2 and user.given[0] is result
    if user and joins and (head := _whole(x, user.given[1])):
        rewrite.take(user)
        [result], x = user.outputs, head
    rewrite.replace([result], _emit(rewrite, x, tables))


def _emit(rewrite: Rewrite, x: Value, tables: _Tables) -> list[Value]:
    cos, sin, chunk = tables
    rank, width = x.spec.rank, cos.shape[-1]
    shape = (1,) * (rank - cos.spec.rank) + cos.shape
    if rank not in (3, 4) or len(shape) != rank or sin.shape != cos.shape:
        raise Decline(_NEEDS_HEADS)
    heads_first = rank == 4 and is_unit(shape[1]) and not (is_unit(shape[2]) and is_unit(x.shape[1]))
    if heads_first:
        [x], shape = rewrite.emit(SWAP_HEADS, x), (shape[0], shape[2], 1, width)
    if not is_unit(shape[-2]):
        raise Decline("the heads do not share their tables")
    [cos], [sin] = (rewrite.emit(Reshape(shape), table) for table in (cos, sin))
    results = rewrite.emit(Rope(None if is_unit(chunk) else width // chunk, with_k=False), x, None, cos, sin)
    return rewrite.emit(SWAP_HEADS, *results) if heads_first else results


def _rotation(rotated: Value, x: Value) -> _Rotation | None:
    if not x.shape or rotated.shape != x.shape:
        return None
    nodes = []
    while node := made_by(rotated, _WIDEN) or made_by(rotated, Reshape):
        nodes.append(node)
        [rotated] = node.given
    concat = made_by(rotated, Concat)
    if not concat or len(concat.given) != 2 or concat.given[0].shape != concat.given[1].shape:
        return None
    chunk, width = math.prod(concat.given[0].shape[op_of(concat, Concat).axis :]), x.shape[-1]
    if not chunk or not x.spec.numel or width % (2 * chunk):
        return None
    for part, start, negations in zip(concat.given, (chunk, 0), (1, 0), strict=True):
        path = _path(part, x)
        if sum(node.op == plain(Opcode.NEG) for node in path) != negations or not _cuts(path, x, start, chunk):
            return None
        nodes += path
    return _Rotation(chunk, [concat, *nodes])


def _path(part: Value, x: Value) -> list[Node]:
    """The reshapes, slices and negations that lead from x to the part, if no other nodes do."""
    path = []
    while part is not x:
        node = made_by(part, Reshape) or made_by(part, Narrow) or made_by(part, plain(Opcode.NEG))
        if not node:
            return []
        path.append(node)
        [part] = node.given
    return path[::-1]


def _cuts(path: list[Node], x: Value, start: int, chunk: int) -> bool:
    """Whether the path picks the chunk at `start` out of each pair of chunks."""
    view: View | None = View(x.spec, buffer=None)
    for node in path:
        if view and isinstance(node.op, Narrow):
            view = view.narrow(node.op.axis, node.op.start, node.op.size, node.op.step)
        elif view:
            view = view.reshaped(node.outputs[0].shape)
    pairs = x.spec.numel // (2 * chunk)
    view = view.reshaped((pairs, chunk)) if view and view.numel == pairs * chunk else None
    if not view or view.offset != start:
        return False
    axes = zip(view.shape, view.strides, (2 * chunk, 1), strict=True)
    return all(is_unit(size) or stride == wanted for size, stride, wanted in axes)
