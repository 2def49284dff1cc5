"""Traces a model before it has weights, to learn what it keeps and needs, or why it cannot be run right."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from atb_py.errors import AtbError
from atb_py.graphs.ir.constants import Constant, Snapshots
from atb_py.graphs.ir.graph import Graph, Value
from atb_py.graphs.passes.cleanup import remove_dead, remove_idle
from atb_py.graphs.tracing.dispatch import tracing
from atb_py.graphs.tracing.torch_step import TorchStep
from atb_py.graphs.tracing.traced import Traced, value_of
from atb_py.graphs.tracing.tracer import Tracer
from atb_py.models.families.step import Batch, LayerSpec, Step
from atb_py.models.families.traced.attention import OWN_ATTENTION
from atb_py.models.families.traced.network import OWN_STATE, Halves, unread
from atb_py.models.families.traced.run import Run
from atb_py.models.families.traced.skeleton import Skeleton
from atb_py.tiling.base.spec import TensorSpec

_TOKENS = 1009  # a prime that is no model's width, so it shows in the size of whatever has a row for each token
_POSITION = 3


class Findings(NamedTuple):
    layer_specs: Sequence[LayerSpec]
    weights: Sequence[str]  # those that reach the logits
    projections: Sequence[str]
    vocab_size: int


def rehearse(skeleton: Skeleton, halves: Halves) -> Findings:
    weights = {name: unread(meta) for name, meta in skeleton.weights.items()}
    graph, run = _trace(halves, weights, _TOKENS)
    if not run.specs or not all(entry.stored for entry in run.cache.entries):
        raise AtbError(OWN_ATTENTION)
    _check_nodes(graph)
    if run.cache.was_measured:
        _check_positions(halves, weights)
    used = {value.constant for node in graph.nodes() for value in node.given}
    names = [name for name, constant in weights.items() if constant in used]
    projections = [name for name in run.projections if weights[f"{name}.weight"] in used]
    return Findings(run.specs, names, projections, graph.outputs[0].shape[1])


def _trace(
    halves: Halves, weights: Mapping[str, Constant], tokens: int, past: int = 0, **inputs: Any
) -> tuple[Graph, Run]:
    tracer = Tracer(torch.device("cpu"), Snapshots())

    def given(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
        value = tracer.add_input(TensorSpec(shape, dtype))
        assert value
        return Traced(tracer, value)

    def memory(spec: LayerSpec) -> list[Tensor]:
        shapes = [*((1, 1, *heads) for heads in spec.paged), *((1, *state) for state in spec.states)]
        return [given(*shape, dtype=torch.float32) for shape in shapes]

    batch = Batch(given(tokens), given(tokens), given(2), given(1), given(1, 1), given(tokens))
    run = Run(Step(batch, (), state_ids=given(1)), memory)
    run.cache.length = past
    with torch.device("cpu"), torch.autocast("cpu", enabled=False), tracing(tracer):
        logits = halves.head(halves.body(run, weights, torch.float32, **inputs), weights, torch.float32)
    graph = tracer.finish([value_of(tracer, logits)])
    if tracer.state:
        raise AtbError(OWN_STATE)
    remove_idle(graph)
    remove_dead(graph)
    return graph, run


def _check_nodes(graph: Graph) -> None:
    """Either fault would make a sequence's bits depend on its batch."""
    for node in graph.nodes():
        if isinstance(node.op, TorchStep):
            raise AtbError(f"it needs {node.op.name}, for which there is no kernel")
        if any(map(_has_tokens, node.given)) and not all(map(_has_tokens, node.outputs)):
            raise AtbError(f"its {node.op.name} joins the tokens of different sequences")


def _has_tokens(value: Value) -> bool:
    return not value.constant and value.spec.numel % _TOKENS == 0


def _check_positions(halves: Halves, weights: Mapping[str, Constant]) -> None:
    """Told a position, the model must do what it does by itself with so many tokens in its cache."""
    told, _ = _trace(halves, weights, 1, position_ids=torch.tensor([[_POSITION]], device="cpu"))
    counted, _ = _trace(halves, weights, 1, _POSITION, position_ids=None)
    names = {constant: name for name, constant in weights.items()}
    if _outline(told, names) != _outline(counted, names):
        raise AtbError("it does not go by the positions that it is given")


def _outline(graph: Graph, names: Mapping[Constant, str]) -> list[object]:
    def described(value: Value) -> object:
        return (names.get(value.constant) or value.constant.read().flatten().tolist()) if value.constant else None

    return [(node.op, *map(described, node.given)) for node in graph.nodes()]
