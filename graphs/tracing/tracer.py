"""Records the ops that a function applies, as a graph."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

from atb_py.errors import AtbError, naming
from atb_py.graphs.ir.constants import Snapshots
from atb_py.graphs.ir.graph import Graph, Node, Value, complete_inputs, label
from atb_py.graphs.tracing.aliases import Aliases
from atb_py.graphs.tracing.captures import Captures
from atb_py.ops.base.op import Composed, Op
from atb_py.tiling.base.spec import TensorSpec

# For ops without inputs, which cannot lead to their graph.
current_tracer: "ContextVar[Tracer]" = ContextVar("current_tracer")

# A loop that never ends is stopped within seconds, and the largest models stay far below this.
MAX_NODES = 100_000

AFTER_RETURN = "a traced tensor was used after its graph's function had returned"


def check_size(nodes: int, limit: int) -> None:
    if nodes > limit:
        raise AtbError(f"the graph exceeds the limit of {limit:,} nodes; raise max_nodes in atb.graph or Builder.build")


class Tracer:
    def __init__(self, device: torch.device, snapshots: Snapshots, max_nodes: int = MAX_NODES) -> None:
        self.device, self._max_nodes = device, max_nodes
        self.graph, self.captures, self.aliases = Graph(), Captures(device, snapshots), Aliases()
        self.constants, self.state = self.captures.constants, self.captures.state
        self.written: list[Value] = []  # the memory of each write in place, in order
        self._layouts: dict[Value, TensorSpec] = {}  # of the inputs
        self._nodes: list[Node] = []
        self._prefix = ""
        self._finished = False

    def add_input(self, spec: TensorSpec | None) -> Value | None:
        value = Value(spec.dense()) if spec else None
        self.graph.inputs.append(value)
        if value and spec:
            self._layouts[value] = spec
        return value

    def is_plainly_contiguous(self, value: Value) -> bool:
        """Whether it is no view, and eager torch would have it contiguous."""
        if layout := self._layouts.get(value) or self.captures.layouts.get(value):
            return layout.strides == value.spec.strides
        sources = self.aliases.sources.get(value, ())
        return value.root is value and sources is not None and all(map(self.is_plainly_contiguous, sources))

    @contextmanager
    def scope(self, name: str, snapshots: Snapshots | None = None) -> Iterator[None]:
        """Prefixes the names of the nodes within. A nested graph brings its own snapshots."""
        prefix, outer = self._prefix, self.captures.snapshots
        self._prefix, self.captures.snapshots = f"{prefix}{name}/", snapshots or outer
        try:
            yield
        finally:
            self._prefix, self.captures.snapshots = prefix, outer

    @contextmanager
    def undone_on_error(self) -> Iterator[None]:
        """For one way of tracing an operator, where there are others."""
        count = len(self._nodes)
        try:
            yield
        except Exception:
            while len(self._nodes) > count:
                self.graph.remove(self._nodes.pop())
            raise

    def emit(self, op: Op, inputs: Sequence[Value | None], name: str | None = None) -> list[Value]:
        """Adds the op's node, or the nodes that it is composed of. Gives the outputs, then the written inputs."""
        if self._finished:
            raise AtbError(AFTER_RETURN)
        name = self._prefix + (name or f"{op.name}_{len(self.graph.dag)}")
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
        self._nodes.append(node)
        for value in node.written:
            self.written.append(value.root)
            self.captures.note_write(value.root)
        return node.outputs + node.written

    def finish(self, outputs: Sequence[Value]) -> Graph:
        self._finished = True
        self.graph.set_outputs(outputs)
        self.aliases.settle(self.graph, self._layouts | self.captures.layouts)
        self.captures.settle(self.graph)
        self.graph.order_effects()
        return self.graph
