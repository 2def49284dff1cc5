"""What a node of Dynamo's graph is, and how it is applied to traced tensors."""

import operator
from collections.abc import Container
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves, tree_map

from atb_py.calls.operators import UNIT_CALLS, stand_in
from atb_py.errors import AtbError
from atb_py.graphs.ir.constants import Snapshots
from atb_py.graphs.tracing.traced import Traced
from atb_py.graphs.tracing.tracer import Tracer
from atb_py.kernels.devices import find_device

_OPERATORS = (
    *(operator.add, operator.sub, operator.mul, operator.truediv, operator.pow, operator.matmul),
    *(operator.neg, operator.getitem),
)
# Functions are traced by name, and only in these modules does a name mean what tracing takes it to.
_MODULES = ("torch", "torch.functional", "torch.nn.functional", "torch._C._nn")


def example(node: Node) -> Any:
    return node.meta.get("example_value")


def tensors_of(*nodes: Node) -> list[torch.Tensor]:
    return [leaf for node in nodes for leaf in tree_leaves(example(node)) if isinstance(leaf, torch.Tensor)]


def name_of(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def is_alias(node: Node) -> bool:
    """Whether its result is an argument, or a view of one."""
    storages = {tensor.untyped_storage() for tensor in tensors_of(*node.all_input_nodes)}
    return any(tensor.untyped_storage() in storages for tensor in tensors_of(node))


def _operator(node: Node) -> Any:
    found = getattr(node.target, "default", node.target)
    return found if isinstance(found, torch._ops.OpOverload) else None


def apply(node: Node, values: Any) -> Any:
    """`values` gives the traced tensor or the size that stands for an argument."""
    args, kwargs = map_arg((node.args, node.kwargs), values)
    target: Any = node.target
    if custom := _operator(node):
        if custom in UNIT_CALLS and not custom._schema.is_mutable:
            return UNIT_CALLS[custom](*args, **kwargs)
    elif node.op == "call_method":
        if not target.startswith("__"):
            return getattr(args[0], target)(*args[1:], **kwargs)
    elif target in _OPERATORS or (target is getattr and args[1] == "T"):
        return target(*args)
    elif getattr(target, "__module__", None) in _MODULES:
        return Traced.__torch_function__(target, (), args, kwargs)
    raise AtbError("not supported")


def objection(node: Node, inside: Container[Node]) -> str | None:
    """Why torch has to run the node, if it has. It is tried alone, and must give the shapes and dtypes torch gave."""
    results, given = tensors_of(node), tensors_of(*node.all_input_nodes)
    if node.op not in ("call_function", "call_method") or not results or not given:
        return "not supported"
    if any(type(tensor) is not FakeTensor or tensor.layout != torch.strided for tensor in results + given):
        return "not plain tensors"
    if any(tensor.requires_grad for tensor in results) and not is_alias(node):
        return GRADIENTS
    if not all(_is_tensor_or_number(argument) or argument in inside for argument in node.all_input_nodes):
        return "picks from the results of a node that torch runs"
    if len({tensor.device for tensor in results + given}) > 1:
        return "tensors on several devices"
    if not (_operator(node) or all(tensor.is_floating_point() for tensor in results) or is_alias(node)):
        return "not on floats"
    try:
        tracer = Tracer(find_device(given[0].device), Snapshots())
        traced = tree_leaves(apply(node, lambda argument: _stand_in(tracer, argument)))
        ours = [(x.shape, x.dtype) for x in traced]
        theirs = [(tuple(map(_hint, x.shape)), x.dtype) for x in results]
    except (AtbError, TypeError, ValueError, LookupError, AttributeError) as error:
        return str(error).partition(";")[0]
    return None if ours == theirs else "torch gives it another dtype or shape"


GRADIENTS = "needs a gradient"


def _is_tensor_or_number(node: Node) -> bool:
    return isinstance(example(node), torch.Tensor) or not tensors_of(node)


def _stand_in(tracer: Tracer, node: Node) -> Any:
    def convert(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return _hint(value)
        return stand_in(tracer, [_hint(size) for size in value.shape], value.dtype)

    return tree_map(convert, example(node))


def _hint(value: Any) -> Any:
    """A symbolic number's value in the call being compiled. Unlike int(), this adds no guard."""
    hint = value.node.hint if isinstance(value, torch.SymInt | torch.SymFloat) else value
    if not isinstance(hint, int | float):
        raise AtbError("depends on a tensor's values")
    return hint
