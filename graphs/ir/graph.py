"""The graph: a networkx DAG of nodes, with an edge for each value passed and for each order that must be kept."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import networkx as nx

from atb_py.errors import expect
from atb_py.graphs.ir.constants import Constant
from atb_py.ops.base.op import Op, ViewOp
from atb_py.tiling.base.spec import MAX_RANK, DType, Shape, TensorSpec


@dataclass(eq=False)
class Value:
    """A tensor in a graph: its `shape` and `dtype`, the node that is its `producer`, if any, and its `users`.

    >>> x = Value(TensorSpec([2, 8], "float32"))
    >>> x.shape, x.dtype, x.producer
    ((2, 8), float32, None)
    """

    spec: TensorSpec
    producer: "Node | None" = None
    constant: Constant | None = None
    users: "dict[Node, None]" = field(default_factory=dict)  # an ordered set
    is_output: bool = False
    is_written: bool = False  # in place, by some node; set on the value that views lead back to
    _root: "Value | None" = field(default=None, init=False, repr=False)  # of a view, once it has been asked for
    successor: "Value | None" = None  # what a rewrite put in its place

    @classmethod
    def of(cls, constant: Constant) -> "Value":
        return cls(constant.spec, constant=constant)

    @property
    def shape(self) -> Shape:
        return self.spec.shape

    @property
    def dtype(self) -> DType:
        return self.spec.dtype

    @property
    def root(self) -> "Value":
        """The value whose memory this one is a view of."""
        views, value = [], self
        while not value._root and value.producer and isinstance(value.producer.op, ViewOp):
            views.append(value)
            [value] = value.producer.given
        root = value._root or value
        for view in views:
            view._root = root
        return root

    def forget_roots(self) -> None:
        """For when the views of this value come to show another."""
        stale = [self]
        for value in stale:
            for view in (output for user in value.users for output in user.outputs if output._root):
                view._root = None
                stale.append(view)

    @property
    def only_user(self) -> "Node | None":
        return next(iter(self.users)) if len(self.users) == 1 and not self.is_output else None


_serials = itertools.count()


class Node:
    """An op in a graph, with the Values that it reads (`inputs`, or `given` without the absent ones) and its `outputs`.

    >>> node = Node(Linear(), [Value(TensorSpec([2, 8], "float32")), Value(TensorSpec([4, 8], "float32"))], "head")
    >>> node.outputs[0].shape
    (2, 4)
    """

    def __init__(self, op: Op, inputs: Sequence[Value | None], name: str) -> None:
        self.op, self.name = op, name
        self.inputs = complete_inputs(op, inputs)
        specs = op.infer(*[value and value.spec for value in self.inputs])
        for spec in specs:
            expect(spec.rank <= MAX_RANK, "the result", f"at most {MAX_RANK} axes", spec)
        self.outputs = [Value(spec.dense(), self) for spec in specs]
        self.serial = next(_serials)
        self.rank = self.serial  # never decreases along an edge

    @property
    def label(self) -> str:
        return label(self.op, self.name)

    @property
    def given(self) -> list[Value]:
        return [value for value in self.inputs if value]

    @property
    def written(self) -> list[Value]:
        return [value for name in self.op.writes if (value := self.input(name))]

    @property
    def has_effects(self) -> bool:
        return bool(self.op.writes) or not self.op.pure

    def input(self, name: str) -> Value | None:
        return self.inputs[self.op.input_names.index(name)]


def label(op: Op, name: str) -> str:
    return f"{op.name} (node {name!r})"


def complete_inputs(op: Op, inputs: Sequence[Value | None]) -> list[Value | None]:
    complete = [*inputs, *[None] * (len(op.input_names) - len(inputs))]
    for name, value in zip(op.input_names, complete, strict=True):
        expect(value or name in op.optional, name, "a tensor", None)
    return complete


class Graph:
    def __init__(self) -> None:
        self.dag: nx.DiGraph[Node] = nx.DiGraph()
        self.inputs: list[Value | None] = []
        self.outputs: list[Value] = []

    def __contains__(self, node: Node) -> bool:
        return node in self.dag

    def nodes(self) -> list[Node]:
        """In an order in which they can run, as near as may be to the order in which they were written."""
        return list(nx.lexicographical_topological_sort(self.dag, key=lambda node: (node.rank, node.serial)))

    def add(self, node: Node) -> None:
        self.dag.add_node(node)
        for value in node.given:
            self._use(value, node)

    def _use(self, value: Value, node: Node) -> None:
        value.users[node] = None
        if value.producer:
            self.dag.add_edge(value.producer, node)

    def add_input(self, node: Node, name: str, value: Value) -> None:
        """Gives a node one of its optional inputs, which must not depend on it."""
        node.inputs[node.op.input_names.index(name)] = value
        self._use(value, node)
        self.raise_ranks([node])

    def remove(self, node: Node) -> None:
        self.dag.remove_node(node)
        for value in node.given:
            value.users.pop(node, None)

    def set_outputs(self, values: Iterable[Value]) -> None:
        self.outputs = list(values)
        for value in self.outputs:
            value.is_output = True

    def redirect(self, old: Value, new: Value) -> None:
        """Makes all that read `old` read `new`."""
        old.forget_roots()
        for user in old.users:
            user.inputs = [new if value is old else value for value in user.inputs]
            self._use(new, user)
        old.users, old.successor = {}, new
        if old.is_output:
            self.set_outputs(new if value is old else value for value in self.outputs)
            old.is_output = False
        new.root.is_written |= old.is_written

    def order(self, first: Node, second: Node) -> None:
        self.dag.add_edge(first, second, ordering=True)

    def order_effects(self) -> None:
        """Keeps each in-place write between the reads and writes that were around it when it was added."""
        last_write: dict[Value, Node] = {}
        reads: dict[Value, list[Node]] = {}
        last_impure = None
        for node in self.nodes():
            if not node.op.pure:
                if last_impure:
                    self.order(last_impure, node)
                last_impure = node
            if isinstance(node.op, ViewOp):
                continue
            written = {value.root for value in node.written}
            for root in {value.root for value in node.given}:
                if root in last_write:
                    self.order(last_write[root], node)
                if root in written:
                    for reader in reads.pop(root, ()):
                        self.order(reader, node)
                    last_write[root], root.is_written = node, True
                else:
                    reads.setdefault(root, []).append(node)

    def raise_ranks(self, start: Iterable[Node]) -> None:
        """Restores the rule for ranks, after edges into these nodes were added."""
        waiting = list(start)
        for node in waiting:
            node.rank = max([node.rank, *(before.rank for before in self.dag.predecessors(node))])
            waiting += [after for after in self.dag.successors(node) if after.rank < node.rank]
