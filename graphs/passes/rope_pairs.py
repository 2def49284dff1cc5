"""Torch code rotates the queries and the keys one after the other. Where the keys go to a cache, one rope does both."""

import math
from dataclasses import replace
from itertools import islice

from atb_py.graphs.ir.graph import Node, Value
from atb_py.graphs.passes.matching import before_regrouping, only_regroups, op_of
from atb_py.graphs.passes.rewriting import Rewrite, rule
from atb_py.ops.attention.reshape_and_cache import ReshapeAndCache
from atb_py.ops.attention.rope import Rope
from atb_py.ops.movement.reshape import Reshape


@rule("one rope for queries and keys", Rope)
def rope_pairs(keys: Node, rewrite: Rewrite) -> None:
    op = op_of(keys, Rope)
    if op.with_k or keys.given[0].spec.rank < 3 or not _goes_to_cache(keys.outputs[0]):
        return
    neighbours = sorted(islice(rewrite.nearby(), 1, 3), key=lambda node: node.rank)  # the queries mostly come first
    queries = next((other for other in neighbours if _is_alike(other, keys)), None)
    if not queries:
        return
    rewrite.take(queries)
    (q, cos, sin), k = queries.given, keys.given[0]
    tokens = math.prod(k.shape[:-2])
    [q], [k] = (rewrite.emit(Reshape((tokens, *x.shape[-2:])), x) for x in (q, k))
    [cos], [sin] = (rewrite.emit(Reshape((tokens, table.shape[-1])), table) for table in (cos, sin))
    for node, result in zip((queries, keys), rewrite.emit(replace(op, with_k=True), q, k, cos, sin), strict=True):
        rewrite.replace(node.outputs, rewrite.emit(Reshape(node.outputs[0].shape), result))


def _goes_to_cache(value: Value) -> bool:
    user = value.only_user
    return bool(
        user and (_goes_to_cache(*user.outputs) if only_regroups(user) else isinstance(user.op, ReshapeAndCache))
    )


def _is_alike(other: Node, keys: Node) -> bool:
    if other.op != keys.op or _goes_to_cache(other.outputs[0]):
        return False
    (q, *own), (k, *tables) = other.given, keys.given
    pairs = zip(own, tables, strict=True)
    same = all(before_regrouping(a)[0] is before_regrouping(b)[0] and a.shape == b.shape for a, b in pairs)
    return same and q.shape[:-2] == k.shape[:-2] == tables[0].shape[:-2] and q.shape[-1] == k.shape[-1]
