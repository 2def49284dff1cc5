"""A rope whose keys go only to the cache takes over the write, and the QK-norm before it."""

from atb_py.graphs.ir.graph import Node, Value
from atb_py.graphs.passes.matching import before_regrouping, made_by, op_of
from atb_py.graphs.passes.rewriting import Decline, Rewrite, rule
from atb_py.ops.attention.reshape_and_cache import ReshapeAndCache
from atb_py.ops.attention.rope import Rope, by_heads
from atb_py.ops.attention.rope_and_cache import RopeAndCache
from atb_py.ops.movement.reshape import Reshape
from atb_py.ops.norms.rms_norm import RmsNorm
from atb_py.tiling.base.spec import FLOATS


@rule("QK-norm, rope and cache write", ReshapeAndCache)
def rope_and_cache(node: Node, rewrite: Rewrite) -> None:
    key, value, key_cache, value_cache, slots = node.inputs
    assert key
    rotated, views = before_regrouping(key)
    rope = made_by(rotated, Rope)
    if not rope or rope.outputs[1:] != [rotated] or (value and value.dtype not in FLOATS):
        return
    rewrite.take(rope, *views)
    q, k, cos, sin = rope.given[:4]
    q_shape, k_shape = (by_heads(x.shape, cos.shape[-1]) for x in (q, k))
    if k_shape != key.shape:
        raise Decline("the rope and the cache divide the keys into different heads")

    q_gamma = k_gamma = None
    eps = 0.0
    q_norm, k_norm = _head_norm(q, q_shape[2]), _head_norm(k, k_shape[2])
    if q_norm and k_norm and q_norm[0].op == k_norm[0].op:
        rewrite.take(*q_norm, *k_norm)
        (q, q_gamma), (k, k_gamma), eps = q_norm[0].given, k_norm[0].given, op_of(q_norm[0], RmsNorm).eps

    [q], [k] = rewrite.emit(Reshape(q_shape), q), rewrite.emit(Reshape(k_shape), k)
    op = RopeAndCache(op_of(rope, Rope).chunk(cos.shape[-1]), eps)
    [q] = rewrite.emit(op, q, k, value, cos, sin, q_gamma, k_gamma, key_cache, value_cache, slots)
    rewrite.replace(rope.outputs[:1], rewrite.emit(Reshape(rope.outputs[0].shape), q))


def _head_norm(value: Value, width: int) -> list[Node] | None:
    """A plain RmsNorm of each head that only the rope reads, and then the reshapes after it."""
    normed, views = before_regrouping(value)
    norm = made_by(normed, RmsNorm)
    if not norm or norm.op != RmsNorm(op_of(norm, RmsNorm).eps) or len(norm.given) != 2:
        return None
    gamma = norm.input("gamma")
    private = all(node.outputs[0].only_user for node in (norm, *views))
    return [norm, *views] if private and gamma and gamma.shape == (width,) else None
