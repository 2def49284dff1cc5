"""Records the ops that a function applies, as a graph."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

from atb_py.errors import AtbError, expect, naming
from atb_py.graphs.ir.constants import Constant, Snapshots, memory_key, version_of
from atb_py.graphs.ir.graph import Graph, Node, Value, complete_inputs, label
from atb_py.graphs.ir.signature import check_tensor
from atb_py.graphs.tracing.eager import EagerReads
from atb_py.ops.base.op import Composed, Op
from atb_py.tiling.base.spec import TensorSpec

# For ops without inputs, which cannot lead to their graph.
current_tracer: "ContextVar[Tracer]" = ContextVar("current_tracer")

# A loop that never ends is stopped within seconds, and the largest models stay far below this.
MAX_NODES = 100_000


def check_size(nodes: int, limit: int) -> None:
    if nodes > limit:
        raise AtbError(f"the graph exceeds the limit of {limit:,} nodes; raise max_nodes in atb.graph or Builder.build")


class Tracer:
    def __init__(self, device: torch.device, snapshots: Snapshots, max_nodes: int = MAX_NODES) -> None:
        self.device, self._max_nodes = device, max_nodes
        self.eager = EagerReads()
        self.graph = Graph()
        self.constants: list[Constant] = []
        self.state: list[torch.Tensor] = []  # captured tensors that the graph writes: inputs, not constants
        self.written: list[Value] = []  # the memory of each write in place, in order
        self._scopes = [("", snapshots)]
        self._captured: dict[Hashable, tuple[Value, torch.Tensor, Snapshots]] = {}
        self._given: dict[Constant, Value] = {}
        self._finished = False

    def add_input(self, spec: TensorSpec | None) -> Value | None:
        self.graph.inputs.append(Value(spec.dense()) if spec else None)
        return self.graph.inputs[-1]

    def capture(self, tensor: torch.Tensor | Constant) -> Value:
        if isinstance(tensor, Constant):
            return self._given.setdefault(tensor, Value.of(tensor))
        check_tensor("a captured tensor", tensor)
        on_device = tensor.device == self.device or tensor.dim() == 0
        expect(on_device, "a captured tensor", f"device {self.device}", tensor.device)
        key = (tensor.untyped_storage(), memory_key(tensor))
        if key not in self._captured:
            self._captured[key] = (Value(TensorSpec(tensor.shape, tensor.dtype)), tensor, self._scopes[-1][1])
        return self._captured[key][0]

    @contextmanager
    def as_current(self) -> Iterator[None]:
        token = current_tracer.set(self)
        try:
            yield
        finally:
            current_tracer.reset(token)

    @contextmanager
    def scope(self, name: str, snapshots: Snapshots | None = None) -> Iterator[None]:
        """Prefixes the names of the nodes within. A nested graph brings its own snapshots."""
        prefix, outer = self._scopes[-1]
        self._scopes.append((f"{prefix}{name}/", snapshots or outer))
        try:
            yield
        finally:
            self._scopes.pop()

    def emit(self, op: Op, inputs: Sequence[Value | None], name: str | None = None) -> list[Value]:
        """Adds the op's node, or the nodes that it is composed of. Gives the outputs, then the written inputs."""
        if self._finished:
            raise AtbError("a traced tensor was used after its graph's function had returned")
        name = self._scopes[-1][0] + (name or f"{op.name}_{len(self.graph.dag)}")
        with naming(label(op, name)):
            return self._expand(op, inputs, name)

    def _expand(self, op: Op, inputs: Sequence[Value | None], name: str) -> list[Value]:
        if isinstance(op, Composed):

            def emit(op: Op, *inputs: Any) -> list[Any]:
                return self._expand(op, inputs, name)

            return list(op.compose(emit, *complete_inputs(op, inputs)))
        check_size(len(self.graph.dag) + 1, self._max_nodes)
        node = Node(op, inputs, name)
        self.graph.add(node)
        self.written += [value.root for value in node.written]
        return node.outputs + node.written

    def finish(self, outputs: Sequence[Value]) -> Graph:
        self._finished = True
        self.graph.set_outputs(outputs)
        self.graph.order_effects()
        captured = self._captured.values()
        written = {tensor.untyped_storage() for value, tensor, _ in captured if value.is_written}
        if not written.isdisjoint(self.eager.versions):
            raise AtbError(
                "a captured tensor that the graph writes is also read by a step without traced inputs, "
                "which would run only once; pass it as an argument"
            )
        # One count for each storage, as a trace is compared with earlier ones and not with itself.
        at_capture = {tensor.untyped_storage(): version_of(tensor) for _, tensor, _ in captured}
        for storage, version in self.eager.versions.items():
            self._scopes[0][1].note_read(storage, max(version, at_capture.get(storage, 0)))
        for value, tensor, snapshots in captured:
            if tensor.untyped_storage() in written:
                self.graph.inputs.append(value)
                self.state.append(tensor)
            else:
                value.constant = snapshots.of(tensor)
                self.constants.append(value.constant)
        return self.graph
