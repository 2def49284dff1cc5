"""Dynamo's symbolic sizes, worked out from the symbols that they are made of."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from atb_py.integrations.compile.nodes import example, tensors_of


def expression(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else size


class Formula:
    """A size or a shape, as a function of the symbols' values: ints, or our own symbolic sizes."""

    def __init__(self, value: Any) -> None:
        self._is_shape = isinstance(value, torch.Size)
        self._sizes = [expression(size) for size in (value if self._is_shape else [value])]
        self.symbols = sorted({s for size in self._sizes for s in getattr(size, "free_symbols", ())}, key=str)

    def evaluate(self, values: Mapping[Any, Any]) -> Any:
        sizes = [_evaluate(size, dict(values)) for size in self._sizes]
        return tuple(sizes) if self._is_shape else sizes[0]

    def size(self, *values: int) -> Any:
        result = self.evaluate(dict(zip(self.symbols, values, strict=True)))
        return torch.Size(result) if self._is_shape else result


def _evaluate(size: Any, values: dict[Any, Any]) -> Any:
    return sympy_interp(PythonReferenceAnalysis, values, size) if getattr(size, "free_symbols", ()) else int(size)


def is_size(value: Any) -> bool:
    return isinstance(value, torch.Size | torch.SymInt) or type(value) is int


def detach_sizes(graph: Graph) -> None:
    """Computes sizes from the graph's inputs, so that asking for a tensor's size does not need the tensor."""
    inputs: Sequence[Any] = graph.find_nodes(op="placeholder")
    sources = {expression(example(node)): node for node in inputs if isinstance(example(node), torch.SymInt)}
    for node in list(graph.nodes):
        if not node.op.startswith("call") or not is_size(example(node)) or not tensors_of(*node.all_input_nodes):
            continue
        formula = Formula(example(node))
        if node.target in ("size", "numel", getattr) and sources.keys() >= set(formula.symbols):
            node.op, node.target = "call_function", formula.size
            node.args, node.kwargs = tuple(sources[symbol] for symbol in formula.symbols), {}
