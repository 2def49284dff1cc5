"""A number that scales the queries or the keys joins attention's own scale."""

from atb_py.graphs.ir.graph import Node, Value
from atb_py.graphs.passes.matching import factor_of, op_of
from atb_py.graphs.passes.rewriting import Rewrite, replay, rule
from atb_py.ops.attention.dense_attention import Attention
from atb_py.ops.base.op import ViewOp


@rule("scale into the attention", Attention)
def attention_scale(node: Node, rewrite: Rewrite) -> None:
    op, (q, k, *others) = op_of(node, Attention), node.inputs
    assert q
    assert k
    (q, q_factor), (k, k_factor) = _unscaled(rewrite, q), _unscaled(rewrite, k)
    if len(rewrite.old) > 1:
        scale = op.scale(q.shape[-1]) * q_factor * k_factor
        rewrite.replace(node.outputs, rewrite.emit(op.rescored(scale=scale), q, k, *others))


def _unscaled(rewrite: Rewrite, x: Value) -> tuple[Value, float]:
    """The value without the scaling that comes before its views, and that factor."""
    views, source = list[Node](), x
    while source.only_user and source.producer and isinstance(source.producer.op, ViewOp):
        views.insert(0, source.producer)
        [source] = source.producer.given
    scaling = source.producer if source.only_user and not source.is_written else None
    factor = scaling and factor_of(scaling)
    if not scaling or not factor or scaling.given[0].dtype != x.dtype:
        return x, 1
    rewrite.take(scaling, *views)
    return replay(rewrite, views, scaling.given[0]), factor
