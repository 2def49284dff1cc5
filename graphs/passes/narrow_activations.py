"""With `precision="fast"`, a result that only products read is written as the bf16 that they would round it to.

That halves its traffic. Attention that stands between such projections becomes bf16 with them.
"""

from collections.abc import Iterator
from dataclasses import replace

from atb_py.graphs.ir.graph import Graph, Node, Value
from atb_py.graphs.passes.rewriting import Note, Report
from atb_py.ops.attention.dense_attention import Attention
from atb_py.ops.base.op import ViewOp
from atb_py.ops.linear.packed_linear import PackedLinear
from atb_py.tiling.base.spec import DType, TensorSpec


def narrow_activations(graph: Graph, report: Report) -> None:
    writers = {node: None for node in graph.nodes() if _can_write(node)}
    while wide := [node for node in writers if not _is_enough(node, writers)]:
        for node in wide:
            del writers[node]

    for node in writers:
        op = node.op
        assert isinstance(op, PackedLinear | Attention)
        node.op = replace(op, fast=True) if isinstance(op, Attention) else replace(op, dtype=DType.BFLOAT16)
        for value in _with_views(node.outputs[0]):
            value.spec = TensorSpec(value.shape, DType.BFLOAT16)
    if writers:
        report.fused.append(Note("results in bf16", (next(iter(writers)).name, f"{len(writers) - 1} more")))


def _can_write(node: Node) -> bool:
    if not isinstance(node.op, PackedLinear | Attention):
        return False
    return node.outputs[0].dtype == DType.FLOAT32 and not node.outputs[0].is_written


def _is_enough(node: Node, writers: dict[Node, None]) -> bool:
    """Whether the node may write bf16, if all the writers do. Attention writes the type that it reads."""
    if isinstance(node.op, Attention) and any(value.root.producer not in writers for value in node.given[:3]):
        return False
    values = list(_with_views(node.outputs[0]))
    return all(not value.is_output and all(_rounds(user, value, writers) for user in value.users) for value in values)


def _rounds(user: Node, value: Value, writers: dict[Node, None]) -> bool:
    if isinstance(user.op, PackedLinear):
        return user.op.rounds and value not in user.inputs[1:]
    if isinstance(user.op, Attention):
        return user in writers and value not in user.inputs[3:]
    return isinstance(user.op, ViewOp) and user.outputs[0].dtype == value.dtype


def _with_views(value: Value) -> Iterator[Value]:
    yield value
    for user in value.users:
        if isinstance(user.op, ViewOp):
            for view in user.outputs:
                yield from _with_views(view)
