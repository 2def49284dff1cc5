"""Evaluates a function by its ops' torch references alone, unfused: the truth that kernels are held to."""

from collections.abc import Callable
from typing import Any

import torch

from atb_py.graphs.function_graph import FunctionGraph
from atb_py.graphs.inspection.precision import widened
from atb_py.graphs.ir.constants import settle
from atb_py.graphs.ir.graph import Value
from atb_py.graphs.ir.signature import spec_of
from atb_py.graphs.passes import Options
from atb_py.graphs.tracing import nesting
from atb_py.kernels.schedule import TORCH_DTYPES
from atb_py.tiling.base.spec import TensorSpec


def in_float64(function: Callable[..., Any], *args: Any) -> list[tuple[torch.Tensor, TensorSpec]]:
    """Each result on the CPU, with the spec that a plan gives it.

    Nothing is rounded on the way, but by an explicit cast or by a write in place. The arguments are not changed.
    """
    tensors: list[torch.Tensor] = []
    static = nesting.flatten((args, {}), tensors)
    traced = FunctionGraph(function, Options())._specialize(static)
    tracer, _ = traced.trace(
        [spec_of(tensor) for tensor in tensors], tensors[0].device if tensors else torch.device("cpu")
    )
    settle(tracer.constants)
    graph = tracer.graph
    known = {
        v: widened(v.dtype, t.cpu().clone()) for v, t in zip(graph.inputs, tensors + tracer.state, strict=True) if v
    }

    def read(value: Value) -> torch.Tensor:
        return widened(value.dtype, value.constant.read().cpu()) if value.constant else known[value]

    for node in graph.nodes():
        inputs = [read(value) if value else None for value in node.inputs]
        results = node.op.reference(*inputs)
        known.update({value: widened(value.dtype, result) for value, result in zip(node.outputs, results, strict=True)})
        for value in node.written:
            known[value].copy_(known[value].to(TORCH_DTYPES[value.dtype]))
    return [(read(value), value.spec) for value in graph.outputs]
