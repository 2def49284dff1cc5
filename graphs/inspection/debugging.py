"""The debug mode: runs the fused graph node by node, and holds each result to the graph as it was written.

A reference starts from the kernels' own earlier results, so errors do not add up, and the first to show is a cause.
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from atb_py.errors import AtbError, naming
from atb_py.graphs import passes
from atb_py.graphs.inspection.precision import TOLERANCES, widened
from atb_py.graphs.ir.graph import Graph, Node, Value
from atb_py.graphs.ir.signature import spec_of
from atb_py.graphs.ir.sizes import Symbols
from atb_py.graphs.planning.function import Function
from atb_py.graphs.planning.lowering import target_for
from atb_py.graphs.running import units
from atb_py.kernels.backend import Backend
from atb_py.kernels.packing import Wishes
from atb_py.kernels.schedule import TORCH_DTYPES
from atb_py.ops.base.call import Call
from atb_py.ops.base.op import Op, ViewOp


class _Original(NamedTuple):
    """A node, with the inputs that it had before fusion."""

    node: Node
    inputs: list[Value | None]
    written: list[Value]
    is_alias: bool  # a view of memory that some node writes


class _Result(NamedTuple):
    tensor: torch.Tensor
    node: Node  # of the fused graph


def debug(function: Function, inputs: Sequence[torch.Tensor | None], backend: Backend) -> list[torch.Tensor]:
    tracer, _ = function.trace([None if x is None else spec_of(x) for x in inputs], backend.device)
    graph = tracer.graph
    originals = [
        _Original(node, node.inputs.copy(), node.written, isinstance(node.op, ViewOp) and node.given[0].root.is_written)
        for node in graph.nodes()
    ]
    given = {v: x.detach() for v, x in zip(graph.inputs, [*inputs, *tracer.state], strict=True) if v and x is not None}
    truths = {value: widened(value.dtype, x.cpu().clone()) for value, x in given.items()}
    with torch.no_grad(), naming(function.name):
        # int8 weights, rounded inputs and skipped padding differ from the reference's on purpose.
        options = replace(function.options, weights=Wishes(), every_row=True)
        passes.optimize(graph, target_for(backend), Symbols(), options)
        run = _Run(graph, given, backend.device)
        for original in originals:
            with naming(original.node.label):
                _check(original, truths, run)
    return run.outputs


def _itself(op: Op) -> Op:
    return op


class _Run:
    """What the kernels give, with each node launched on its own."""

    def __init__(self, graph: Graph, given: dict[Value, torch.Tensor], device: torch.device) -> None:
        self.results: dict[Value, _Result] = {}
        self.writes = defaultdict[Value, deque[_Result]](deque)  # a value after each write of it
        live = dict(given)

        def read(value: Value) -> torch.Tensor:
            return value.constant.read().to(device).contiguous() if value.constant else live[value]

        for node in graph.nodes():
            inputs = [read(value) if value else None for value in node.inputs]
            with naming(node.label):
                is_view = isinstance(node.op, ViewOp)
                outputs = node.op.reference(*inputs) if is_view else units.run(Call(_itself, *inputs, op=node.op))
            for value, tensor in zip(node.outputs, outputs, strict=False):
                live[value], self.results[value] = tensor, _Result(tensor.cpu().clone(), node)
            for value in node.written:
                self.writes[value].append(_Result(live[value].cpu().clone(), node))
        self.outputs = list(map(read, graph.outputs))


def _check(original: _Original, truths: dict[Value, torch.Tensor], run: _Run) -> None:
    def read(value: Value) -> torch.Tensor:
        return widened(value.dtype, value.constant.read().cpu()) if value.constant else truths[value]

    node, inputs = original.node, [read(value) if value else None for value in original.inputs]
    found = [None if original.is_alias else run.results.get(_final(value)) for value in node.outputs]
    nans = [truths[value].isnan() for value in original.written]
    # A user's function or a collective has no truth but its own, and must not run twice.
    expected = node.op.reference(*inputs) if node.op.pure else [result.tensor for result in filter(None, found)]

    for value, truth, result in zip(node.outputs, expected, found, strict=True):
        truths[value] = widened(value.dtype, truth if result is None else result.tensor)
        if not isinstance(node.op, ViewOp):
            _refuse_nan(truths[value].isnan(), node.op, inputs, result)
        if result:
            _refuse_divergence(result, widened(value.dtype, truth))
    for value, before in zip(original.written, nans, strict=True):
        writes = run.writes[_final(value)]
        result = writes.popleft() if writes else None
        if result and node.op.pure:
            _refuse_divergence(result, truths[value])
        truths[value].copy_(result.tensor if result else truths[value].to(TORCH_DTYPES[value.dtype]))
        _refuse_nan(truths[value].isnan() & ~before, node.op, inputs, result)


def _final(value: Value) -> Value:
    while value.successor:
        value = value.successor
    return value


def _refuse_nan(nans: torch.Tensor, op: Op, inputs: Sequence[Any], result: _Result | None) -> None:
    if nans.any():
        given = [(name, x) for name, x in zip(op.input_names, inputs, strict=True) if x is not None]
        causes = [
            f"; {name} holds {'NaN' if x.isnan().any() else 'infinity'}" for name, x in given if not x.isfinite().all()
        ]
        raise AtbError(f"gives NaN at {nans.nonzero()[0].tolist()}{_run_as(result)}{''.join(causes)}")


def _refuse_divergence(result: _Result, truth: torch.Tensor) -> None:
    got, rounded = result.tensor, truth.to(result.tensor.dtype)
    wrong = (got != rounded) & ~(got.isnan() & rounded.isnan())
    if got.dtype in TOLERANCES and got.numel():
        # A sum's rounding error follows its terms, which the rest of its row shows better than the sum itself does.
        scale = truth.abs().nan_to_num(0, 0, 0).amax(-1, keepdim=True).clamp(min=1)
        wrong &= ~((got - truth).abs() <= TOLERANCES[got.dtype] * scale)
    if wrong.any():
        place = tuple(wrong.nonzero()[0].tolist())
        raise AtbError(
            f"diverges at {int(wrong.sum())} of {wrong.numel()} elements{_run_as(result)}: "
            f"at {list(place)}, expected {truth[place].item():.7g}, got {got[place].item():.7g}"
        )


def _run_as(result: _Result | None) -> str:
    return f", run as {result.node.label}" if result and ".." in result.node.name else ""
