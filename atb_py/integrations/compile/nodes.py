"""What a node of Dynamo's graph is, and how it is applied to traced tensors."""

from collections.abc import Collection
from itertools import islice
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves, tree_map

from atb_py.calls.operators import stand_in
from atb_py.errors import AtbError
from atb_py.graphs.ir.constants import Snapshots
from atb_py.graphs.tracing.dispatch import tracing
from atb_py.graphs.tracing.torch_step import TorchStep
from atb_py.graphs.tracing.tracer import Tracer
from atb_py.kernels.devices import find_device
from atb_py.ops.movement.as_strided import Strided

# Whatever else Dynamo has put in its graph may do more than call operators.
_MODULES = ("torch", "torch.functional", "torch.nn.functional", "torch._C._nn", "torch._C._linalg", "_operator")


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


def _is_torchs(node: Node) -> bool:
    operator = isinstance(node.target, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
    module = getattr(node.target, "__module__", None)
    return node.op == "call_method" or node.target is getattr or operator or module in _MODULES


def apply(node: Node, values: Any) -> Any:
    """`values` gives the traced tensor or the size that stands for an argument."""
    args, kwargs = map_arg((node.args, node.kwargs), values)
    target: Any = node.target
    return getattr(args[0], target)(*args[1:], **kwargs) if node.op == "call_method" else target(*args, **kwargs)


def objection(node: Node, inside: Collection[Node]) -> str | None:
    """Why torch has to run the node, if it has. It is tried alone, and must give the shapes and dtypes torch gave."""
    # A node without tensors, such as `arange`, cannot begin a region, which takes its device from its inputs.
    results, given = tensors_of(node), tensors_of(*node.all_input_nodes) or tensors_of(*islice(inside, 1))
    if not _is_torchs(node) or not results or not given:
        return "not supported"
    if any(type(tensor) is not FakeTensor or tensor.layout != torch.strided for tensor in results + given):
        return "not plain tensors"
    if any(tensor.requires_grad for tensor in results) and not is_alias(node):
        return GRADIENTS
    if not all(_is_tensor_or_number(argument) or argument in inside for argument in node.all_input_nodes):
        return "picks from the results of a node that torch runs"
    if len({tensor.device for tensor in results + given}) > 1:
        return "tensors on several devices"
    try:
        return _try(node, Tracer(find_device(given[0].device), Snapshots()))
    except (RuntimeError, TypeError, ValueError, LookupError, AttributeError) as error:
        return str(error).partition(";")[0]


def _try(node: Node, tracer: Tracer) -> str | None:
    with tracing(tracer):
        traced = tree_leaves(apply(node, lambda argument: _stand_in(tracer, argument)))
    if tracer.written:
        return "writes in place"
    if any(isinstance(step.op, TorchStep | Strided) for step in tracer.graph.dag):
        return "no kernel serves it"
    ours = [(tuple(x.shape), x.dtype) for x in traced]
    theirs = [(tuple(map(_hint, x.shape)), x.dtype) for x in tensors_of(node)]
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
