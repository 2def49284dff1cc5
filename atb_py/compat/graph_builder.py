"""GraphBuilder: torch_atb's older builder, in which the caller names every tensor and may write one twice."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Self

from atb_py.errors import expect, naming
from atb_py.graphs.builder import Builder, ShapeFunction, check_view, output_count
from atb_py.graphs.operation import Operation
from atb_py.ops.base.op import Composed, Emitter, Value
from atb_py.ops.base.param import Binding, Param, ParamError
from atb_py.ops.movement.copy import Assign


class GraphBuilder:
    """Operations run in the order in which they are added. Each method but `build` returns the builder.

    >>> add = atb.Operation(atb.ElewiseParam("elewise_add"))
    >>> builder = atb.GraphBuilder("double").set_input_output(["x"], ["y"]).add_operation(add, ["x", "x"], ["y"])
    >>> builder.build().forward([ones(2)])
    [tensor([2., 2.])]
    """

    def __init__(self, name: str = "") -> None:
        self._name = Builder(name)._name
        self._inputs: tuple[str, ...] = ()
        self._outputs: tuple[str, ...] = ()
        self._steps: list[Callable[[_Renamer], None]] = []

    def set_input_output(self, in_names: Sequence[str], out_names: Sequence[str]) -> Self:
        """Names the graph's inputs and outputs, in the order of `forward`."""
        self._inputs, self._outputs = self._names("in_names", in_names), self._names("out_names", out_names)
        return self

    def add_operation(self, operation: Operation, in_names: Sequence[str], out_names: Sequence[str]) -> Self:
        """A new name makes an internal tensor. The name of one of the graph's inputs writes the caller's tensor."""
        if not isinstance(operation, Operation):
            raise ParamError(f"{self._name}: operation: expected an Operation, got {type(operation).__name__}")
        inputs, outputs = self._names("in_names", in_names), self._names("out_names", out_names)
        with naming(self._name):
            operation._check_count(inputs)
            wanted = output_count(operation)
            expect(wanted in (None, len(outputs)), f"{operation.name}: out_names", f"{wanted} names", list(outputs))
        self._steps.append(partial(_Renamer.add, operation=operation, inputs=inputs, outputs=outputs))
        return self

    def reshape(self, source: str, function: ShapeFunction, name: str) -> Self:
        """Declares `name` as a view of `source`, with the shape that `function` makes of its shape."""
        check_view(self._name, source, function, name)
        self._steps.append(partial(_Renamer.view, source=source, function=function, name=name))
        return self

    def build(self, *, fuse: bool = True) -> Operation:
        """The graph, as one Operation."""
        renamer = _Renamer(Builder(self._name), self._inputs)
        with naming(self._name):
            for step in self._steps:
                step(renamer)
            for name in self._outputs:
                renamer.builder.mark_output(renamer.read(name, "out_names"))
        return renamer.builder.build(fuse=fuse)

    def _names(self, argument: str, names: Sequence[str]) -> tuple[str, ...]:
        if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
            raise ParamError(f"{self._name}: {argument}: expected a list of names, got {names!r}")
        return tuple(names)


class _Renamer:
    """Replays the steps on a Builder, where each name is written once."""

    def __init__(self, builder: Builder, inputs: Sequence[str]) -> None:
        self.builder = builder
        self._latest = {name: builder.add_input(name) for name in inputs}
        self._inputs = set(inputs)
        self._views: dict[str, tuple[str, list[ShapeFunction]]] = {}  # the tensor, and the reshapes that lead from it
        self._serials = count()

    def view(self, source: str, function: ShapeFunction, name: str) -> None:
        expect(name not in self._latest, "reshape: name", "one that no tensor has", repr(name))
        tensor, functions = self._views.get(source, (source, []))
        self._views[name] = (tensor, [*functions, function])

    def read(self, name: str, reader: str) -> str:
        """A view is made anew at each use, so that it shows the latest write."""
        tensor, functions = self._views.get(name, (name, []))
        expect(tensor in self._latest, reader, "an input or an earlier result", f"the unwritten {tensor!r}")
        latest = self._latest[tensor]
        for function in functions:
            source, latest = latest, f"{name}#{next(self._serials)}"
            self.builder.reshape(source, function, latest)
        return latest

    def add(self, operation: Operation, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        node = self.builder.add_node([self.read(name, operation.name) for name in inputs], operation)
        for i, name in enumerate(outputs):
            expect(name not in self._views, f"{operation.name}: out_names", "a tensor", f"the view {name!r}")
            if name in self._inputs:
                self.builder.add_node([name, node.get_output(i)], _WriteBackParam())
            else:
                self._latest[name] = node.get_output(i)


class _WriteBackParam(Param):
    def _bind(self) -> Binding:
        return Binding(WriteBack(), WriteBack.inputs)


@dataclass(frozen=True)
class WriteBack(Composed):
    """Puts a result into an input of the graph, unless the operation has written it there itself."""

    inputs = Assign.inputs

    def compose(self, emit: Emitter, target: Value, source: Value) -> list[Value]:
        return [target] if source is target else emit(Assign(), target, source)
