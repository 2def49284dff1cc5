"""Cuts Dynamo's graph into regions that we plan, and nodes that torch runs.

Nothing that touches a tensor is reordered, and a region neither writes a tensor nor gives out a view. So torch's
nodes see the same values, layouts and aliases as in eager mode, in-place operations included.
"""

import copy
import operator
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from atb_py.errors import expect, printable
from atb_py.graphs.passes import Options
from atb_py.graphs.torch_graph import wishes_for
from atb_py.integrations.compile.nodes import GRADIENTS, example, is_alias, name_of, objection, tensors_of
from atb_py.integrations.compile.region import Region
from atb_py.integrations.compile.sizes import detach_sizes

_OPTIONS = {"explain": False, "pack_weights": True, "quantize": None, "precision": "exact"}
# These change a tensor's layout in place, after which Dynamo's record no longer says what it was before.
_RESHAPING = {"as_strided_", "resize_", "resize_as_", "set_", "squeeze_", "swapaxes_", "swapdims_", "t_"}
_RESHAPING |= {"transpose_", "unsqueeze_", "setattr"}
_IDLE = {"_log_api_usage_once"}  # it touches no tensor, so it may go before a region, and need not cut it in two


def backend(
    module: GraphModule, _inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Any:
    """`mode` tells Inductor how long to tune, and whether to replay CUDA graphs. It changes nothing here."""
    options = _checked(options or {})
    source = copy.deepcopy(module.graph)
    detach_sizes(source)
    cutter = _Cutter(options)
    reshapes = any(name_of(node) in _RESHAPING for node in source.nodes if node.op.startswith("call"))
    for node in source.nodes:
        if node.op != "output" and (not node.op.startswith("call") or _is_number(node) or name_of(node) in _IDLE):
            cutter.copy(node)
        else:
            cutter.add(node, "the graph reshapes a tensor in place" if reshapes else objection(node, cutter.region))
    if any(reason == GRADIENTS for _, reason in cutter.left):
        warnings.warn("atb-py leaves whatever needs a gradient to torch; use torch.no_grad()", stacklevel=2)
    if options["explain"]:
        print(cutter.report())
    return GraphModule(module, cutter.finish()).forward


def _checked(given: Mapping[str, Any]) -> dict[str, Any]:
    unknown, options = [name for name in given if name not in _OPTIONS], _OPTIONS | dict(given)
    expect(not unknown, "torch.compile: options", " or ".join(_OPTIONS), unknown)
    expect(options["pack_weights"] or not options["quantize"], "torch.compile: pack_weights", "True to quantize", False)
    return options


def _is_number(node: Node) -> bool:
    """Arithmetic on sizes, or the reading of a float that Dynamo passes as a tensor. Either may go before a region."""
    if not isinstance(example(node), int | float | torch.SymInt | torch.SymFloat | torch.SymBool | torch.Size):
        return False
    if node.target == "item":
        return node.all_input_nodes[0].op == "placeholder"
    return not tensors_of(*node.all_input_nodes)


class _Cutter:
    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options, self._graph = options, Graph()
        self._planning = Options(weights=wishes_for(options["quantize"], options["precision"]))
        self._copies: dict[Node, Any] = {}
        self.region: dict[Node, None] = {}  # the region being gathered
        self._taken: list[tuple[str, list[Node]]] = []
        self.left: list[tuple[str, str]] = []

    def copy(self, node: Node) -> None:
        self._copies[node] = self._graph.node_copy(node, self._outside)

    def add(self, node: Node, objection: str | None) -> None:
        if objection is None:
            self.region[node] = None
            return
        self._close()
        self.copy(node)
        if node.op != "output":
            self.left.append((name_of(node), objection))

    def _outside(self, node: Node) -> Any:
        """A view that was taken within a region is taken again by torch, where torch needs it."""
        if node not in self._copies:
            self.copy(node)
        return self._copies[node]

    def _close(self) -> None:
        inside, self.region = self.region, {}
        views = set(filter(is_alias, inside))
        needed: set[Node] = set()
        for node in reversed(inside):
            if any(user not in inside or (user in views and user in needed) for user in node.users):
                needed.add(node)
        if results := [node for node in inside if node in needed and node not in views]:
            self._call(list(inside), results)
        for node in inside:
            if node in needed:
                self._outside(node)

    def _call(self, nodes: list[Node], results: list[Node]) -> None:
        name = f"region {len(self._taken) + 1}"
        region = Region(
            name, nodes, results, self._planning, pack=self._options["pack_weights"], loud=self._options["explain"]
        )
        self._taken.append((name, nodes))
        call = self._graph.call_function(region.run, tuple(map(self._outside, region.arguments)))
        places = iter(range(len(tensors_of(*results))))
        for node in results:
            parts = [self._graph.call_function(operator.getitem, (call, next(places))) for _ in tensors_of(node)]
            self._copies[node] = parts[0] if isinstance(example(node), torch.Tensor) else tuple(parts)

    def finish(self) -> Graph:
        """Drops the sizes that only regions used."""
        sizes = {copied for node, copied in self._copies.items() if node.op.startswith("call") and _is_number(node)}
        for node in reversed(self._graph.nodes):
            if node in sizes and not node.users:
                self._graph.erase_node(node)
        return self._graph

    def report(self) -> str:
        lines = [f"taken, as {name}: {_tally(map(name_of, nodes))}" for name, nodes in self._taken]
        lines += [f"left to torch: {_times(name, n)}: {reason}" for (name, reason), n in Counter(self.left).items()]
        return printable("\n".join(lines))


def _tally(names: Any) -> str:
    return ", ".join(_times(name, count) for name, count in Counter(names).items())


def _times(name: str, count: int) -> str:
    return name if count == 1 else f"{name} x{count}"
