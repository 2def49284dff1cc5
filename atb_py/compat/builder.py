"""Builder and Node, with what torch_atb adds to them: streams, tensor ids, and replacing a node's operation."""

from collections.abc import Sequence
from typing import cast

from atb_py.errors import expect, naming
from atb_py.graphs import builder as core
from atb_py.graphs.operation import Operation
from atb_py.ops.base.param import Param, ParamError


class Node(core.Node):
    """What `Builder.add_node` gives: one step of the graph, which names its results.

    >>> builder = atb.Builder("waves")
    >>> node = builder.add_node([builder.add_input("x")], atb.TrigParam())
    >>> builder.mark_output(node.get_output(1))  # the cosine
    >>> builder.build().forward([zeros(2)])
    [tensor([1., 1.])]
    """

    _builder: "Builder"
    _stream_id = 0

    def set_stream_id(self, stream_id: int) -> None:
        """A hint, which changes no result: the planner orders the nodes by what they read and write."""
        if not isinstance(stream_id, int):
            raise ParamError(f"{self._name}: stream_id: expected an int, got {stream_id!r}")
        expect(stream_id >= 0, f"{self._name}: stream_id", "at least 0", stream_id)
        self._stream_id = stream_id

    def get_stream_id(self) -> int:
        return self._stream_id

    def set_op(self, operation: Param | Operation) -> None:
        """Replaces the operation in later builds. The new one must take and give as many tensors."""
        with naming(self._name):
            operation = core.as_operation(operation)
            operation._check_count(self._inputs)
            count, expected = core.output_count(operation), core.output_count(self.operation)
            expect(None in (count, expected) or count == expected, operation.name, f"{expected} outputs", count)
        self._operation = operation

    @property
    def inTensorIds(self) -> list[int]:
        return self._builder._ids(self._inputs)

    @property
    def outTensorIds(self) -> list[int]:
        return self._builder._ids(list(self._outputs))


class Builder(core.Builder):
    """Describes a graph, with tensors named by strings. `build` gives an Operation.

    >>> builder = atb.Builder("double")
    >>> x = builder.add_input("x")
    >>> builder.mark_output(builder.add_node([x, x], atb.ElewiseParam("elewise_add")).get_output(0))
    >>> builder.build().forward([ones(2)])
    [tensor([2., 2.])]
    """

    _node_type = Node

    def add_node(self, inputs: Sequence[str | None], operation: Param | Operation) -> Node:
        """An Operation may itself be a graph, and may be used again."""
        return cast(Node, super().add_node(inputs, operation))

    def set_execute_streams(self, streams: Sequence[int]) -> None:
        """A hint, which changes no result: a graph runs on the caller's stream."""
        if not isinstance(streams, list | tuple) or not all(isinstance(stream, int) for stream in streams):
            raise ParamError(f"{self._name}: streams: expected a list of ints, got {streams!r}")
        expect(0 not in streams, f"{self._name}: streams", "handles other than 0", list(streams))

    def _ids(self, names: Sequence[str | None]) -> list[int]:
        """ATB numbers the inputs, then the outputs, then the rest. A view has its source's number."""
        views = {step.name: step.source for step in self._steps if isinstance(step, core.View)}
        tensors = dict.fromkeys(name for name in (*self._inputs, *self._outputs, *self._makers) if name not in views)
        ids = {name: i for i, name in enumerate(tensors)}
        for view, source in views.items():
            ids[view] = ids.get(source, -1)
        return [-1 if name is None else ids.get(name, -1) for name in names]
