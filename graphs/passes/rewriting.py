"""Applies a rule to a graph. A rule only proposes; what makes a rewrite safe is checked here, for all of them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import NamedTuple

from atb_py.errors import AtbError
from atb_py.graphs.ir.graph import Graph, Node, Value
from atb_py.graphs.ir.sizes import Symbols
from atb_py.kernels.backend import Backend
from atb_py.ops.base.op import Op, ViewOp


class Decline(AtbError):
    """The pattern is there, but is not to be fused. `explain` shows the message.

    >>> @rule("my product", Linear)
    ... def my_product(node, rewrite):
    ...     if node.outputs[0].shape[-1] % 2:
    ...         raise Decline("the width is odd")
    """


class Rewrite:
    """A rule fills this in: the nodes to take out, those to put in, and which new value stands for which old.

    >>> @rule("relu twice", Elementwise)
    ... def relu_twice(node, rewrite):
    ...     if node.op == plain(Opcode.RELU) and (inner := made_by(node.inputs[0], node.op)):
    ...         rewrite.take(inner)
    ...         rewrite.replace(node.outputs, rewrite.emit(node.op, *inner.inputs))
    """

    def __init__(self, graph: Graph, roots: Sequence[Node], place: int) -> None:
        self.graph, self._roots, self._place = graph, roots, place
        self.old: dict[Node, None] = {roots[place]: None}
        self.new: list[Node] = []
        self.replacements: dict[Value, Value] = {}

    def nearby(self) -> Iterator[Node]:
        """The rule's root, and then its other roots, the nearest first. For a pattern whose parts share no value."""
        before, after = range(self._place, -1, -1), range(self._place + 1, len(self._roots))
        places = (place for pair in zip_longest(before, after) for place in pair if place is not None)
        return (node for place in places if (node := self._roots[place]) in self.graph)

    def take(self, *nodes: Node | None) -> None:
        self.old.update(dict.fromkeys(filter(None, nodes)))

    def emit(self, op: Op, *inputs: Value | None) -> list[Value]:
        """Shapes that the op refuses decline the rewrite."""
        self.new.append(Node(op, inputs, ""))
        return self.new[-1].outputs

    def replace(self, old: Sequence[Value], new: Sequence[Value]) -> None:
        self.replacements.update(zip(old, new, strict=True))


def replay(rewrite: Rewrite, views: Sequence[Node], x: Value) -> Value:
    """Takes the same views, one after another, of another value."""
    for view in views:
        [x] = rewrite.emit(view.op, x)
    return x


class Rule(NamedTuple):
    title: str
    root: type[Op]
    propose: Callable[[Node, Rewrite], None]  # emits nothing where the pattern is absent
    backwards: bool = False  # visits consumers before their producers


def rule(title: str, root: type[Op], *, backwards: bool = False) -> Callable[[Callable[[Node, Rewrite], None]], Rule]:
    """Declares a function as a rule, which is called for each node whose op is a `root`. `explain` shows the title.

    >>> @rule("abs of a negation", Elementwise)
    ... def abs_of_negation(node, rewrite):
    ...     if node.op == plain(Opcode.ABS) and (negation := made_by(node.inputs[0], plain(Opcode.NEG))):
    ...         rewrite.take(negation)
    ...         rewrite.replace(node.outputs, rewrite.emit(node.op, *negation.inputs))
    """
    return lambda propose: Rule(title, root, propose, backwards)


class Target(NamedTuple):
    """The device that a graph is rewritten for."""

    backend: Backend
    has_kernels: Callable[[Node], bool]  # which only lowering, a later stage, can tell


class Note(NamedTuple):
    rule: str
    nodes: tuple[str, ...]
    reason: str = ""


@dataclass
class Report:
    nodes: int  # as written
    fused: list[Note] = field(default_factory=list)
    declined: list[Note] = field(default_factory=list)


def apply_rule(graph: Graph, rule: Rule, target: Target, symbols: Symbols, report: Report) -> None:
    """To leave a graph as it is suits every size, so only a rewrite that is made keeps its guards."""
    roots = [node for node in graph.dag if isinstance(node.op, rule.root)]
    roots.sort(key=lambda node: (node.rank, node.serial), reverse=rule.backwards)
    for place, node in enumerate(roots):
        if node not in graph:
            continue
        rewrite, guards = Rewrite(graph, roots, place), symbols.guard_count
        try:
            rule.propose(node, rewrite)
            if rewrite.new:
                _check(rewrite, target)
        except AtbError as reason:
            report.declined.append(Note(rule.title, _names(rewrite), str(reason)))
            rewrite.new.clear()
        if rewrite.new:
            report.fused.append(Note(rule.title, _names(rewrite)))
            _commit(rewrite)
        else:
            symbols.keep_guards(guards)


def _names(rewrite: Rewrite) -> tuple[str, ...]:
    nodes = sorted(rewrite.old, key=lambda node: (node.rank, node.serial))
    return tuple(dict.fromkeys(node.name for node in nodes if not isinstance(node.op, ViewOp)))


def _check(rewrite: Rewrite, target: Target) -> None:
    for node in rewrite.old:
        for value in node.outputs:
            if new := rewrite.replacements.get(value):
                if new.spec != value.spec:
                    raise Decline(f"it would give {new.spec} where {node.name} gives {value.spec}")
            elif value.is_output or any(user not in rewrite.old for user in value.users):
                raise Decline(f"the result of {node.name} is needed elsewhere")
    for node in rewrite.new:
        if not isinstance(node.op, ViewOp) and not target.has_kernels(node):
            raise Decline(f"{target.backend.description} has no kernel for the result")
        if any(value.producer in rewrite.old for value in node.given):
            raise Decline("one of its own results is among its inputs")
    if between := _node_between(rewrite):
        raise Decline(f"{between.name} must run in between")


def _node_between(rewrite: Rewrite) -> Node | None:
    """A node on a path out of the old nodes and back in. Ranks keep the search near them."""
    dag, old = rewrite.graph.dag, rewrite.old
    last = max(node.rank for node in old)
    waiting = list({after: None for node in old for after in dag.successors(node) if after not in old})
    seen = set(waiting)
    for node in waiting:
        for after in dag.successors(node) if node.rank <= last else ():
            if after in old:
                return node
            if after not in seen:
                seen.add(after)
                waiting.append(after)
    return None


def _commit(rewrite: Rewrite) -> None:
    graph, old = rewrite.graph, rewrite.old
    before = [a for a, _, edge in graph.dag.in_edges(old, data=True) if "ordering" in edge and a not in old]
    after = [b for _, b, edge in graph.dag.out_edges(old, data=True) if "ordering" in edge and b not in old]
    names, rank = _names(rewrite), min(node.rank for node in old)
    for node in rewrite.new:
        node.name, node.rank = (names[0] if len(names) == 1 else f"{names[0]}..{names[-1].rpartition('..')[2]}", rank)
        graph.add(node)
        if not isinstance(node.op, ViewOp):
            for other in before:
                graph.order(other, node)
            for other in after:
                graph.order(node, other)
    for node in old:
        graph.remove(node)
    for value, new in rewrite.replacements.items():
        graph.redirect(value, new)
    graph.raise_ranks(rewrite.new)
