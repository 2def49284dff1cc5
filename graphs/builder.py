"""Builder: ATB's way to describe a graph, with tensors named by strings."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import networkx as nx

from atb_py.errors import AtbError, expect, naming
from atb_py.graphs.function_graph import FunctionGraph
from atb_py.graphs.operation import Operation
from atb_py.graphs.passes import Options
from atb_py.graphs.planning.function import Function
from atb_py.graphs.tracing.separation import Separation
from atb_py.graphs.tracing.traced import record
from atb_py.graphs.tracing.tracer import MAX_NODES, check_size
from atb_py.ops.base.param import Param, ParamError
from atb_py.ops.movement.reshape import Reshape

ShapeFunction = Callable[[list[int]], Sequence[int]]


class _NoSuchOutputError(AtbError, IndexError):
    pass


def as_operation(operation: Param | Operation) -> Operation:
    return operation if isinstance(operation, Operation) else Operation(operation)


def output_count(operation: Operation) -> int | None:
    """How many results a function has is known only once it is traced."""
    return None if isinstance(operation, FunctionGraph) else operation.output_num


def check_view(owner: str, source: object, function: object, name: object) -> None:
    if not (isinstance(source, str) and callable(function) and isinstance(name, str)):
        raise ParamError(f"{owner}: reshape: expected a name, a function and a name, got {(source, function, name)!r}")


class _Step(NamedTuple):
    """A node or a view, as it was when the graph was built."""

    name: str
    inputs: tuple[str | None, ...]
    outputs: dict[str, int]  # the names given to its results, and their places
    record: Callable[[list[Any], Separation], Sequence[Any]]


class Node:
    def __init__(self, builder: "Builder", inputs: Sequence[str | None], operation: Operation) -> None:
        self._builder, self._inputs, self._operation = builder, tuple(inputs), operation
        self._index, self._place, self._kind = builder._node_count, len(builder._steps), operation.name
        self._name = f"node{self._index}_{self._kind}"
        self._outputs: dict[str, int] = {}
        for output in range(output_count(operation) or 0):
            self.get_output(output)

    @property
    def operation(self) -> Operation:
        """What the node runs."""
        return self._operation

    def get_output(self, index: int) -> str:
        """The name of one of the node's outputs."""
        if not isinstance(index, int):
            raise ParamError(f"{self._name}: index: expected an int, got {index!r}")
        count = output_count(self._operation)
        if index < 0 or (count is not None and index >= count):
            raise _NoSuchOutputError(f"{self._name}: expected an output below {count}, got {index}")
        tensor = f"node{self._index}_outTensor{index}_{self._kind}"
        if tensor not in self._outputs:
            self._builder._declare(tensor, self._place)
            self._outputs[tensor] = index
        return tensor

    def _step(self) -> _Step:
        return _Step(self._name, self._inputs, dict(self._outputs), partial(_record_node, self._operation, self._name))


def _record_node(operation: Operation, name: str, values: list[Any], separation: Separation) -> Sequence[Any]:
    return separation.apart(name, values, lambda: operation._inline(*operation._arguments(values), name)[1])


class View(NamedTuple):
    name: str
    source: str
    function: ShapeFunction

    def _step(self) -> _Step:
        return _Step(self.name, (self.source,), {self.name: 0}, self._record)

    def _record(self, values: list[Any], _: Separation) -> Sequence[Any]:
        return record(Reshape(tuple(self.function(list(values[0].shape)))), values[0], name=self.name)


class Builder:
    """Nodes may name tensors that later nodes make: `build` sorts them, and keeps their order otherwise."""

    _node_type = Node

    def __init__(self, name: str = "") -> None:
        if not isinstance(name, str):
            raise ParamError(f"Builder: name: expected a string, got {name!r}")
        self._name = name or "GraphOperation"
        self._inputs: list[str] = []
        self._outputs: list[str] = []
        self._steps: list[Node | View] = []
        self._node_count = 0
        self._makers: dict[str, int | None] = {}  # the step that makes each tensor; None for an input

    def add_input(self, name: str) -> str:
        """Inputs are passed to `forward` in the order in which they are added."""
        self._declare(name, None)
        self._inputs.append(name)
        return name

    def add_node(self, inputs: Sequence[str | None], operation: Param | Operation) -> Node:
        operation = as_operation(operation)
        with naming(f"{self._name}: node 'node{self._node_count}_{operation.name}'"):
            if not isinstance(inputs, list | tuple) or not all(isinstance(i, str | None) for i in inputs):
                raise ParamError(f"inputs: expected a list of names, got {inputs!r}")
            operation._check_count(inputs)
        node = self._node_type(self, inputs, operation)
        self._steps.append(node)
        self._node_count += 1
        return node

    def reshape(self, source: str, function: ShapeFunction, name: str) -> Self:
        """Declares `name` as a view of `source`, with the shape that `function` makes of its shape."""
        check_view(self._name, source, function, name)
        self._declare(name, len(self._steps))
        self._steps.append(View(name, source, function))
        return self

    def mark_output(self, name: str) -> None:
        """Outputs are returned in the order in which they are marked."""
        self._check_name(name)
        self._outputs.append(name)

    def build(self, *, fuse: bool = True, max_nodes: int = MAX_NODES) -> Operation:
        """The graph, as one Operation whose results are the marked outputs."""
        with naming(self._name):
            check_size(len(self._steps), max_nodes)
            steps, inputs, outputs = self._sorted_steps(), tuple(self._inputs), tuple(self._outputs)

        def body(tensors: Sequence[Any]) -> tuple[None, Sequence[Any]]:
            values: dict[str | None, Any] = {None: None, **dict(zip(inputs, tensors, strict=True))}
            separation = Separation()
            for step in steps:
                results = step.record([values[name] for name in step.inputs], separation)
                for name, place in step.outputs.items():
                    expect(place < len(results), f"node {step.name!r}", f"an output below {len(results)}", place)
                    values[name] = results[place]
            return None, separation.drop_needless_copies([values[name] for name in outputs])

        options = Options(fuse=fuse, max_nodes=max_nodes)
        return Operation._of(Function(self._name, inputs, body, options=options), len(outputs))

    def _check_name(self, name: object) -> None:
        if not isinstance(name, str):
            raise ParamError(f"{self._name}: name: expected a string, got {name!r}")

    def _declare(self, name: str, maker: int | None) -> None:
        self._check_name(name)
        expect(name not in self._makers, f"{self._name}: name", "a new one", f"{name!r} again")
        self._makers[name] = maker

    def _sorted_steps(self) -> list[_Step]:
        expect(self._outputs, "outputs", "at least one", "none")
        for name in self._outputs:
            expect(name in self._makers, "mark_output", "the name of a tensor", f"the unknown {name!r}")
        steps = [step._step() for step in self._steps]
        dag: nx.DiGraph[int] = nx.DiGraph()
        for i, step in enumerate(steps):
            dag.add_node(i)
            for name in (name for name in step.inputs if name is not None):
                expect(name in self._makers, f"node {step.name!r}", "the name of a tensor", f"the unknown {name!r}")
                if (maker := self._makers[name]) is not None:
                    dag.add_edge(maker, i)
        try:
            return [steps[i] for i in nx.lexicographical_topological_sort(dag)]
        except nx.NetworkXUnfeasible:
            names = [repr(steps[edge[0]].name) for edge in nx.find_cycle(dag)]
            raise AtbError(f"these nodes form a cycle: {' -> '.join([*names, names[0]])}") from None
