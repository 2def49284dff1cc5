"""Builder: ATB's way to describe a graph, with tensors named by strings."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import networkx as nx

from atb_py.graphs.compiler import Function
from atb_py.graphs.function_graph import FunctionGraph
from atb_py.graphs.operation import Operation
from atb_py.graphs.passes import Options
from atb_py.graphs.traced import record
from atb_py.ops._param import Param, ParamError
from atb_py.ops.reshape import Reshape
from atb_py.tiling._errors import AtbError, expect, naming


class _NoSuchOutputError(AtbError, IndexError):
    pass


class Node:
    """What `Builder.add_node` gives."""

    def __init__(self, index: int, operation: Operation, declare: Callable[[str], None]) -> None:
        self._index, self.operation, self._declare = index, operation, declare
        # How many results a function has is known only once it is traced.
        self._count = None if isinstance(operation, FunctionGraph) else operation.output_num
        self._outputs: dict[str, int] = {}
        for output in range(self._count or 0):
            self.get_output(output)

    def get_output(self, index: int) -> str:
        """The name of one of the node's outputs."""
        name, count = self.operation.name, self._count
        if index < 0 or (count is not None and index >= count):
            raise _NoSuchOutputError(f"node{self._index}_{name}: expected an output below {count}, got {index}")
        tensor = f"node{self._index}_outTensor{index}_{name}"
        if tensor not in self._outputs:
            self._declare(tensor)
            self._outputs[tensor] = index
        return tensor


class _Step(NamedTuple):
    name: str
    inputs: tuple[str | None, ...]
    outputs: dict[str, int]  # the names given to its results, and their places
    record: Callable[[list[Any]], Sequence[Any]]


class Builder:
    """Nodes may name tensors that later nodes make: `build` sorts them, and keeps their order otherwise."""

    def __init__(self, name: str = "") -> None:
        self._name = name or "GraphOperation"
        self._inputs: list[str] = []
        self._outputs: list[str] = []
        self._steps: list[_Step] = []
        self._node_count = 0
        self._makers: dict[str, int | None] = {}  # the step that makes each tensor; None for an input

    def add_input(self, name: str) -> str:
        """Inputs are passed to `forward` in the order in which they are added."""
        self._declare(name, None)
        self._inputs.append(name)
        return name

    def add_node(self, inputs: Sequence[str | None], operation: Param | Operation) -> Node:
        """An Operation may itself be a graph."""
        operation = operation if isinstance(operation, Operation) else Operation(operation)
        name = f"node{self._node_count}_{operation.name}"
        with naming(f"{self._name}: node {name!r}"):
            if not isinstance(inputs, list | tuple) or not all(isinstance(i, str | None) for i in inputs):
                raise ParamError(f"inputs: expected a list of names, got {inputs!r}")
            operation._check_count(inputs)
        node = Node(self._node_count, operation, partial(self._declare, maker=len(self._steps)))

        def record_node(values: list[Any]) -> Sequence[Any]:
            return operation._inline(*operation._arguments(values), name)[1]

        self._steps.append(_Step(name, tuple(inputs), node._outputs, record_node))
        self._node_count += 1
        return node

    def reshape(self, source: str, function: Callable[[list[int]], Sequence[int]], name: str) -> Self:
        """Declares `name` as a view of `source`, with the shape that `function` makes of its shape."""

        def record_view(values: list[Any]) -> Sequence[Any]:
            return record(Reshape(tuple(function(list(values[0].shape)))), values[0], name=name)

        self._declare(name, len(self._steps))
        self._steps.append(_Step(name, (source,), {name: 0}, record_view))
        return self

    def mark_output(self, name: str) -> None:
        """Outputs are returned in the order in which they are marked."""
        self._outputs.append(name)

    def build(self, *, fuse: bool = True) -> Operation:
        with naming(self._name):
            steps, inputs, outputs = self._sorted_steps(), tuple(self._inputs), tuple(self._outputs)

        def body(tensors: Sequence[Any]) -> tuple[None, Sequence[Any]]:
            values: dict[str | None, Any] = {None: None, **dict(zip(inputs, tensors, strict=True))}
            for step in steps:
                results = step.record([values[name] for name in step.inputs])
                for name, place in step.outputs.items():
                    expect(place < len(results), f"node {step.name!r}", f"an output below {len(results)}", place)
                    values[name] = results[place]
            return None, [values[name] for name in outputs]

        return Operation._of(Function(self._name, inputs, body, options=Options(fuse=fuse)), len(outputs))

    def _declare(self, name: str, maker: int | None) -> None:
        if not isinstance(name, str):
            raise ParamError(f"{self._name}: name: expected a string, got {name!r}")
        expect(name not in self._makers, f"{self._name}: name", "a new one", f"{name!r} again")
        self._makers[name] = maker

    def _sorted_steps(self) -> list[_Step]:
        expect(self._outputs, "outputs", "at least one call of mark_output", "none")
        for name in self._outputs:
            expect(name in self._makers, "mark_output", "the name of a tensor", f"the unknown {name!r}")
        dag: nx.DiGraph[int] = nx.DiGraph()
        for i, step in enumerate(self._steps):
            dag.add_node(i)
            for name in (name for name in step.inputs if name is not None):
                expect(
                    name in self._makers,
                    f"node {step.name!r}",
                    "the name of a tensor",
                    f"the unknown {name!r}",
                )
                if (maker := self._makers[name]) is not None:
                    dag.add_edge(maker, i)
        if not nx.is_directed_acyclic_graph(dag):
            names = [repr(self._steps[edge[0]].name) for edge in nx.find_cycle(dag)]
            raise AtbError(f"these nodes form a cycle: {' -> '.join([*names, names[0]])}")
        return [self._steps[i] for i in nx.lexicographical_topological_sort(dag)]
