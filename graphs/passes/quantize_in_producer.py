"""Activations are quantized by the kernel that makes them, where it can."""

from dataclasses import replace

from atb_py.graphs.ir.graph import Node
from atb_py.graphs.passes.matching import made_by
from atb_py.graphs.passes.rewriting import Rewrite, rule
from atb_py.ops.linear.quantize import Quantize, Quantizing
from atb_py.ops.movement.reshape import Reshape


@rule("quantize in the producer", Quantize)
def quantize_in_producer(node: Node, rewrite: Rewrite) -> None:
    [x] = node.given
    view = made_by(x, Reshape)
    source = view.given[0] if view else x
    producer = source.producer
    if not producer or not isinstance(producer.op, Quantizing) or source is not producer.outputs[0]:
        return
    rewrite.take(view, producer)
    quantized, *rest = rewrite.emit(replace(producer.op, quantized=True), *producer.inputs)
    [quantized] = rewrite.emit(Reshape(node.outputs[0].shape), quantized)
    rewrite.replace([*node.outputs, *producer.outputs[1:]], [quantized, *rest])
