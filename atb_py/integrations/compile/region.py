"""A stretch of Dynamo's graph, run as one planned graph."""

import weakref
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from atb_py.graphs.inspection.text import describe_plan
from atb_py.graphs.ir.constants import Constant
from atb_py.graphs.passes import Options
from atb_py.graphs.planning.function import Function
from atb_py.graphs.running.cache import PlanCache
from atb_py.graphs.running.stamps import Stamp
from atb_py.graphs.tracing import nesting
from atb_py.graphs.tracing.traced import Traced, value_of
from atb_py.graphs.tracing.tracer import current_tracer
from atb_py.integrations.compile.nodes import apply, example, tensors_of
from atb_py.integrations.compile.sizes import Formula, expression, is_size
from atb_py.tiling.base.spec import TensorSpec

_CAPACITY = 256  # plans for one region and one set of weights


class _Weights:
    """One set of parameters as constants, and the plans that use them.

    Dynamo hands parameters over with each call, and runs one compiled graph for every module of a class. So the
    constants are found by the parameters, shared by the graphs that it compiles for them, and dropped with them.
    """

    def __init__(self, key: Hashable, parameters: Sequence[torch.Tensor]) -> None:
        self.stamp = Stamp(parameters)
        self.constants = [Constant(TensorSpec(p.shape, p.dtype), p.detach().detach) for p in parameters]
        self.plans: dict[Region, PlanCache] = {}
        self._watchers = [weakref.ref(p, partial(_weights.pop, key)) for p in parameters]


_weights: dict[Hashable, _Weights] = {}


def _is_weight(node: Node) -> bool:
    value = example(node)
    static = isinstance(value, torch.nn.Parameter) and all(type(size) is int for size in value.shape)
    return static and node.op == "placeholder" and value.is_floating_point()


def memory_order(tensor: torch.Tensor) -> list[int]:
    """The axes from the slowest to the fastest."""
    strides = [stride if isinstance(stride, int) else stride.node.hint for stride in tensor.stride()]
    return sorted(range(tensor.dim()), key=lambda axis: -strides[axis])


class Region:
    """Called with the values of `arguments`, it gives the tensors of `results`, laid out as torch would have."""

    def __init__(
        self, name: str, nodes: Sequence[Node], results: Sequence[Node], options: Options, *, pack: bool, loud: bool
    ) -> None:
        self.name, self._options, self._loud = name, options, loud
        inside = set(nodes)
        given = list({argument: None for node in nodes for argument in node.all_input_nodes if argument not in inside})
        self._weights = [node for node in given if pack and _is_weight(node)]
        self._tensors = [node for node in given if tensors_of(node) and node not in self._weights]
        if not self._tensors:  # a plan takes its device from its inputs
            self._weights, self._tensors = [], self._weights

        # Sizes are read off the inputs, and stay symbolic. Any other number is fixed in the plan.
        self._axes = {
            node.name: {
                axis: expression(size) for axis, size in enumerate(example(node).shape) if type(size) is not int
            }
            for node in self._tensors
        }
        known = {size for axes in self._axes.values() for size in axes.values()}
        formulas = {node: Formula(example(node)) for node in given if is_size(example(node))}
        self._formulas = {node: formula for node, formula in formulas.items() if known.issuperset(formula.symbols)}
        self._numbers = [node for node in given if not tensors_of(node) and node not in self._formulas]
        self.arguments = [*self._weights, *self._tensors, *self._numbers]

        self._nodes, self._results = nodes, results
        self._orders = [memory_order(tensor) for tensor in tensors_of(*results)]
        self._inverses = [_inverse(order) for order in self._orders]
        self._unweighted = PlanCache(partial(self._function, []), _CAPACITY)

    def run(self, *arguments: Any) -> list[torch.Tensor]:
        weights, end = len(self._weights), len(self._weights) + len(self._tensors)
        plans, tensors = self._plans(arguments[:weights]), arguments[weights:end]
        numbers = nesting.flatten(arguments[end:], []) if self._numbers else None
        if not (plan := plans.lookup(numbers, tensors)):
            plan = plans.add(numbers, tensors)
            if self._loud:
                self._loud = False
                print(describe_plan(plan))
        results = zip(plan._run(tensors), self._inverses, strict=True)
        return [result if inverse is None else result.permute(inverse) for result, inverse in results]

    def _plans(self, parameters: Sequence[torch.Tensor]) -> PlanCache:
        if not parameters:
            return self._unweighted
        key = tuple(map(id, parameters))
        weights = _weights.get(key)
        if not weights or not weights.stamp.holds(parameters):
            weights = _weights[key] = _Weights(key, parameters)
        if self not in weights.plans:
            weights.plans[self] = PlanCache(partial(self._function, weights.constants), _CAPACITY)
        return weights.plans[self]

    def _function(self, constants: Sequence[Constant], static: nesting.Structure) -> Function:
        numbers = nesting.unflatten(static, iter(())) if self._numbers else ()
        varying = {name: {axis: str(size) for axis, size in axes.items()} for name, axes in self._axes.items()}
        return Function(
            self.name,
            list(self._axes),
            partial(self._trace, constants, numbers),
            options=self._options,
            varying=varying,
        )

    def _trace(self, constants: Sequence[Constant], numbers: Sequence[Any], inputs: Sequence[Traced]) -> Any:
        tracer = current_tracer.get()
        weights = [Traced(tracer, value_of(tracer, constant)) for constant in constants]
        values = dict(zip(self.arguments, [*weights, *inputs, *numbers], strict=True))
        symbols = {
            size: x.shape[axis]
            for x, axes in zip(inputs, self._axes.values(), strict=True)
            for axis, size in axes.items()
        }
        values |= {node: formula.evaluate(symbols) for node, formula in self._formulas.items()}
        for node in self._nodes:
            values[node] = apply(node, values.__getitem__)
        results = zip(tree_leaves([values[node] for node in self._results]), self._orders, self._inverses, strict=True)
        return None, [result if inverse is None else result.permute(order) for result, order, inverse in results]


def _inverse(order: list[int]) -> list[int] | None:
    return None if order == sorted(order) else sorted(range(len(order)), key=order.__getitem__)
